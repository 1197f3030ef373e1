package nft

import (
	"fmt"
	"slices"
	"sync"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// DropReason says why the kernel dropped a packet. It names a chain and a
// counter, and is the label of the metric.
type DropReason string

// The reasons. Where OpenSandbox's egress has the same one, it has the same name.
const (
	DropSpoof         DropReason = "spoof"
	DropIPv6          DropReason = "ipv6"
	DropInvalid       DropReason = "invalid"
	DropInactive      DropReason = "unmarked_failclosed"
	DropSibling       DropReason = "sibling"
	DropPod           DropReason = "pod"
	DropFlowLimit     DropReason = "flow_limit"
	DropFragmentLimit DropReason = "fragment_limit"
	DropChainedProxy  DropReason = "chained_proxy"
	DropDNSBypass     DropReason = "dns_bypass"
	DropDoT           DropReason = "dot"
	DropDoH           DropReason = "doh"
	DropPortCap       DropReason = "port_cap"
	DropDenyAlways    DropReason = "deny_always"
	DropPortDeny      DropReason = "port_deny"
	DropDenySet       DropReason = "deny_set"
	DropDefault       DropReason = "default_deny"
)

var (
	// For these reasons the source may be forged or unknown, so samples are limited by reason, not by subject.
	anonymousDrops = []DropReason{DropSpoof, DropIPv6, DropInvalid, DropInactive}

	// denials are the reasons that deny.action=reject applies to.
	denials = []DropReason{DropSibling, DropPod, DropDNSBypass, DropDoT, DropDoH, DropPortCap, DropDenyAlways, DropPortDeny, DropDenySet, DropDefault}

	dropReasons = slices.Concat(anonymousDrops, denials, []DropReason{DropFlowLimit, DropFragmentLimit})
	bridgeDrops = []DropReason{DropSpoof, DropIPv6, DropSibling}
)

func dropChain(reason DropReason) string { return "drop_" + string(reason) }

func dropFor(reason DropReason) clause { return goTo(dropChain(reason)) }

// noteChain names a chain that does all that a drop chain does but the drop itself, and then returns.
func noteChain(reason DropReason) string { return "note_" + string(reason) }

// countingChain names the chain whose rules count a reason's packets.
func countingChain(reason DropReason) string {
	if reason == DropDoH || reason == DropInvalid {
		return noteChain(reason)
	}
	return dropChain(reason)
}

func countIn(name string) clause {
	return clause{&expr.Objref{Type: int(nftables.ObjTypeCounter), Name: name}}
}

// dropCounter identifies the counter of one reason in one table.
type dropCounter struct {
	table  *nftables.Table
	reason DropReason
}

func (l *layout) allCounters() (counters []dropCounter) {
	for _, reason := range l.reasons {
		counters = append(counters, dropCounter{l.inet, reason})
	}
	if l.bridge != nil {
		for _, reason := range bridgeDrops {
			counters = append(counters, dropCounter{l.bridge, reason})
		}
	}
	return counters
}

// counters lists the named counter objects, of which a kernel without objref has none.
func (l *layout) counters() (objects []*nftables.CounterObj) {
	if !l.Has(FeatureObjref) {
		return nil
	}
	for _, c := range l.allCounters() {
		objects = append(objects, &nftables.CounterObj{Table: c.table, Name: string(c.reason)})
	}
	return objects
}

func (t *Table) dropChains() []fixedChain {
	if !t.Has(FeatureObjref) {
		// A counter in a rule goes with the rule, so the new one starts from this reading.
		// If the reading fails, the one before it serves.
		_, _ = t.Drops()
	}
	chains := []fixedChain{t.noteRedirectChain(), regularChain(t.inet, dropChain(DropInvalid), func(w chainWriter) {
		w.add("", jumpTo(noteChain(DropInvalid)))
		w.add("", drop)
	})}
	for _, c := range t.allCounters() {
		chains = append(chains, regularChain(c.table, countingChain(c.reason), func(w chainWriter) { t.fillCountingChain(w, c) }))
	}
	return chains
}

func (t *Table) fillCountingChain(w chainWriter, c dropCounter) {
	if c.table == t.inet {
		t.addSampling(w, c.reason)
	}
	switch {
	case t.Has(FeatureObjref):
		w.add("", countIn(string(c.reason)))
	case t.Has(FeatureCounter):
		w.add("", clause{&expr.Counter{Packets: t.drops.lastValue(&nftables.CounterObj{Table: c.table, Name: string(c.reason)})}})
	}
	if c.table == t.inet && t.Has(FeatureReject) && (slices.Contains(denials, c.reason) || c.reason == DropChainedProxy) {
		w.add("", jumpTo(chainRefuse))
	}
	if w.chain.Name == dropChain(c.reason) {
		w.add("", drop)
	}
}

// dropCounters reads the counters on a socket of its own, so that a scrape never
// waits for a transaction.
type dropCounters struct {
	mu     sync.Mutex // guards the socket and last
	socket *socket
	last   map[counterKey]uint64 // the latest readings, from which a deleted table's counters start again
}

type counterKey struct {
	family nftables.TableFamily
	name   string
}

// Drops returns how many packets the kernel has dropped, by reason. Any
// goroutine may call it.
func (t *Table) Drops() (map[DropReason]uint64, error) {
	c := &t.drops
	c.mu.Lock()
	defer c.mu.Unlock()
	read := c.readNamedCounters
	if !t.Has(FeatureObjref) {
		read = c.readRuleCounters
	}
	drops := map[DropReason]uint64{}
	if err := read(t.layout); err != nil {
		return nil, fmt.Errorf("reading drop counters: %w", err)
	}
	for _, counter := range t.allCounters() {
		drops[counter.reason] += c.last[counterKey{counter.table.Family, string(counter.reason)}]
	}
	return drops, nil
}

func (c *dropCounters) readNamedCounters(l *layout) error {
	for _, table := range l.tables() {
		err := c.socket.dump(listRequest(unix.NFT_MSG_GETOBJ, table), func(m message) {
			key := counterKey{table.Family, m.attributes().get(unix.NFTA_OBJ_NAME).text()}
			c.last[key] = m.attributes().get(unix.NFTA_OBJ_DATA, unix.NFTA_COUNTER_PACKETS).number()
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// readRuleCounters never lets a reading fall. A rule that a rebuild has just written
// lacks the packets that were dropped during that rebuild.
func (c *dropCounters) readRuleCounters(l *layout) error {
	for _, counter := range l.allCounters() {
		key := counterKey{counter.table.Family, string(counter.reason)}
		rules := listRequest(unix.NFT_MSG_GETRULE, counter.table, textAttribute(unix.NFTA_RULE_CHAIN, countingChain(counter.reason)))
		err := c.socket.dump(rules, func(m message) {
			for _, expression := range m.attributes().get(unix.NFTA_RULE_EXPRESSIONS).each {
				if expression.get(unix.NFTA_EXPR_NAME).text() == "counter" {
					c.last[key] = max(c.last[key], expression.get(unix.NFTA_EXPR_DATA, unix.NFTA_COUNTER_PACKETS).number())
				}
			}
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (c *dropCounters) lastValue(counter *nftables.CounterObj) uint64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.last[counterKey{counter.Table.Family, counter.Name}]
}
