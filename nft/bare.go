package nft

import (
	"errors"
	"fmt"
	"slices"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"fastlet-egress/internal/policy"
)

// CloseBare closes the sandboxes, or a sidecar's workload, for a process that cannot install its
// ruleset. It needs nothing of the kernel but nf_tables itself. If an earlier process has left
// its rules, they stay as they are, and hadRules says so. The next Rebuild removes what CloseBare has added.
func CloseBare(cfg Config) (hadRules bool, err error) {
	s, err := dial()
	if err != nil {
		return false, err
	}
	defer s.close()
	t := &Table{layout: newLayout(cfg), socket: s}
	if exists, _ := t.exists(); exists {
		return true, nil
	}
	return false, t.closeBare()
}

// closeBare only adds base chains that drop. Whatever the tables hold, that cannot open anything.
func (t *Table) closeBare() error {
	err := t.addBareChains(t.inet, t.bareChains(t.inet))
	if errors.Is(err, unix.EOPNOTSUPP) || errors.Is(err, unix.EAFNOSUPPORT) || errors.Is(err, unix.ENOENT) {
		ip, ip6 := t.bareFallbacks()
		err = t.addBareChains(ip, t.bareChains(ip))
		_ = t.addBareChains(ip6, t.bareChains(ip6)) // a kernel usually lacks inet because it lacks IPv6
	}
	if err != nil {
		return fmt.Errorf("cannot even close the sandboxes: %w", err)
	}
	if t.bridge != nil && t.Scope == ScopePod {
		// Frames between sandboxes may never meet the IP hooks. The kernel need not have this family.
		_ = t.addBareChains(t.bridge, []fixedChain{bareChain(t.bridge, "forward", nftables.ChainHookForward, nil)})
	}
	return nil
}

// bareFallbacks are for a kernel without the inet family.
func (l *layout) bareFallbacks() (ip, ip6 *nftables.Table) {
	name := l.inet.Name + "-closed"
	return &nftables.Table{Family: nftables.TableFamilyIPv4, Name: name}, &nftables.Table{Family: nftables.TableFamilyIPv6, Name: name}
}

// deleteBareFallbacks adds their deletion to a batch, and names those that are there.
func (t *Table) deleteBareFallbacks(b *batch) (deleted []string) {
	ip, ip6 := t.bareFallbacks()
	for family, table := range map[string]*nftables.Table{"ip": ip, "ip6": ip6} {
		if t.socket.ask(listRequest(unix.NFT_MSG_GETTABLE, table), nil) == nil {
			b.DelTable(table)
			deleted = append(deleted, family+" "+table.Name)
		}
	}
	return deleted
}

func (t *Table) addBareChains(table *nftables.Table, chains []fixedChain) error {
	// The kernel does not wake a dormant table and add a base chain to it in one transaction.
	b := newBatch()
	b.AddTable(table)
	if err := t.send(b); err != nil {
		return err
	}
	b = newBatch()
	for _, chain := range chains {
		b.AddChain(chain.Chain)
		b.FlushChain(chain.Chain)
		chain.fill(chainWriter{b, chain.Chain})
	}
	return t.send(b)
}

func (l *layout) bareChains(table *nftables.Table) []fixedChain {
	slot := interfacePattern(l.SlotInterface)
	var input, output []clause
	forward := []clause{nil}
	switch {
	case l.Scope == ScopeNode:
		input = []clause{inInterface.is(slot...)}
		forward = []clause{inInterface.is(slot...), outInterface.is(slot...)}
	case l.Scope == ScopePod:
		// A routed slot may have any name, so all but the pod's own devices are closed.
		foreign := inInterface.isNot(interfaceKey("lo")...)
		for _, own := range l.PodInterfaces {
			foreign = append(foreign, inInterface.isNot(interfacePattern(own)...)...)
		}
		input = []clause{inInterface.is(slot...), foreign}
	case l.NamesOnly: // lookups are all that this mode polices
		for _, transport := range tcpAndUDP {
			output = append(output, slices.Concat(transport, packetPort.is(be16(policy.PortDNS)...)))
		}
		forward = output
	default:
		output = []clause{outInterface.isNot(interfaceKey("lo")...)}
	}
	return []fixedChain{
		bareChain(table, "input", nftables.ChainHookInput, input...),
		bareChain(table, "forward", nftables.ChainHookForward, forward...),
		bareChain(table, "output", nftables.ChainHookOutput, output...),
	}
}

// bareChain drops what any of the clauses matches. A nil clause matches everything.
func bareChain(table *nftables.Table, hookName string, hook *nftables.ChainHook, matches ...clause) fixedChain {
	return baseChain(table, "closed_"+hookName, hook, priorityFilter, func(w chainWriter) {
		for _, match := range matches {
			w.add("egress cannot install its rules; see its log", match, drop)
		}
	})
}
