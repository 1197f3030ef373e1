package nft

import (
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// DropReason says why the kernel dropped a packet. It names a chain and a
// counter, and is the label of the metric.
type DropReason string

// The reasons. Where OpenSandbox's egress has the same one, it has the same name.
const (
	DropSpoof      DropReason = "spoof"
	DropIPv6       DropReason = "ipv6"
	DropInvalid    DropReason = "invalid"
	DropInactive   DropReason = "unmarked_failclosed"
	DropSibling    DropReason = "sibling"
	DropPod        DropReason = "pod"
	DropFlowLimit  DropReason = "flow_limit"
	DropDNSBypass  DropReason = "dns_bypass"
	DropDoT        DropReason = "dot"
	DropDoH        DropReason = "doh"
	DropPortCap    DropReason = "port_cap"
	DropDenyAlways DropReason = "deny_always"
	DropPortDeny   DropReason = "port_deny"
	DropDenySet    DropReason = "deny_set"
	DropDefault    DropReason = "default_deny"
)

var (
	// For these reasons the source may be forged or unknown, so samples are limited by reason, not by subject.
	anonymousDrops = []DropReason{DropSpoof, DropIPv6, DropInvalid, DropInactive}
	dropReasons    = append(slices.Clone(anonymousDrops), DropSibling, DropPod, DropFlowLimit, DropDNSBypass,
		DropDoT, DropDoH, DropPortCap, DropDenyAlways, DropPortDeny, DropDenySet, DropDefault)
	bridgeDrops = []DropReason{DropSpoof, DropIPv6, DropSibling}
)

// sampleGroup is the NFLOG group that OpenSandbox's egress uses too.
const sampleGroup = 3085

// sampleBytes covers an IPv6 header or an IPv4 one with options, and the ports.
const sampleBytes = 64

func dropFor(reason DropReason) clause { return goTo("drop_" + string(reason)) }

// noteChain names a chain that counts and samples like a drop chain, but then returns.
func noteChain(reason DropReason) string { return "note_" + string(reason) }

func (l *layout) dropChains() (chains []fixedChain) {
	for _, counter := range l.counters() {
		reason, name := DropReason(counter.Name), "drop_"+counter.Name
		if reason == DropDoH {
			name = noteChain(reason)
		}
		chains = append(chains, regularChain(counter.Table, name, func(w chainWriter) {
			if counter.Table == l.inet && l.SampleRate.Count > 0 && reason != DropIPv6 {
				l.addSampling(w, reason)
			}
			count := clause{&expr.Objref{Type: int(nftables.ObjTypeCounter), Name: counter.Name}}
			if reason == DropDoH {
				w.add("", count)
			} else {
				w.add("", count, drop)
			}
		}))
	}
	return chains
}

func (l *layout) sample(reason DropReason) clause {
	limit := &expr.Limit{Type: expr.LimitTypePkts, Rate: l.SampleRate.Count, Unit: expr.LimitTime(l.SampleRate.Period / time.Second), Burst: uint32(l.SampleRate.Count)}
	within := clause{limit}
	if l.samples != nil && !slices.Contains(anonymousDrops, reason) {
		within = l.samples.meter(limit)
	}
	return append(within, &expr.Log{
		Key:   1<<unix.NFTA_LOG_GROUP | 1<<unix.NFTA_LOG_PREFIX | 1<<unix.NFTA_LOG_SNAPLEN,
		Group: sampleGroup, Data: []byte(reason), Snaplen: sampleBytes,
	})
}

func (l *layout) counters() (counters []*nftables.CounterObj) {
	for _, table := range l.tables() {
		reasons := l.reasons
		if table == l.bridge {
			reasons = bridgeDrops
		}
		for _, reason := range reasons {
			counters = append(counters, &nftables.CounterObj{Table: table, Name: string(reason)})
		}
	}
	return counters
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
	for _, table := range t.tables() {
		err := c.socket.dump(listRequest(unix.NFT_MSG_GETOBJ, table), func(m message) {
			key := counterKey{table.Family, m.attributes().get(unix.NFTA_OBJ_NAME).text()}
			c.last[key] = m.attributes().get(unix.NFTA_OBJ_DATA, unix.NFTA_COUNTER_PACKETS).number()
		})
		if err != nil {
			return nil, fmt.Errorf("reading drop counters: %w", err)
		}
	}
	drops := map[DropReason]uint64{}
	for _, counter := range t.counters() {
		drops[DropReason(counter.Name)] += c.last[counterKey{counter.Table.Family, counter.Name}]
	}
	return drops, nil
}

func (c *dropCounters) lastValue(counter *nftables.CounterObj) uint64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.last[counterKey{counter.Table.Family, counter.Name}]
}
