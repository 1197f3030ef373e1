package nft

import (
	"errors"
	"fmt"
	"slices"

	"github.com/google/nftables"

	"fastlet-egress/internal/policy"
)

// CloseBare closes the sandboxes, or a sidecar's workload, for a process that cannot install its
// ruleset. It needs nothing of the kernel but nf_tables itself. If an earlier process has left
// its rules, they stay as they are. The next Rebuild removes what CloseBare has added.
func CloseBare(cfg Config) error {
	s, err := dial()
	if err != nil {
		return err
	}
	defer s.close()
	t := &Table{layout: newLayout(cfg), socket: s}
	if exists, _ := t.exists(); exists {
		return nil
	}
	return t.closeBare()
}

// closeBare only adds base chains that drop. Whatever the tables hold, that cannot open anything.
func (t *Table) closeBare() error {
	err := t.addBareChains(t.inet, t.bareChains(t.inet))
	if err != nil {
		var fallbackErrs []error
		for _, table := range t.bareFallbacks() {
			fallbackErrs = append(fallbackErrs, t.addBareChains(table, t.bareChains(table)))
		}
		if fallbackErrs[0] != nil {
			return fmt.Errorf("cannot even close the sandboxes: %w", errors.Join(err, fallbackErrs[0]))
		}
	}
	if t.bridge != nil && t.Scope == ScopePod {
		// Frames between sandboxes may never meet the IP hooks. The kernel need not have this family.
		_ = t.addBareChains(t.bridge, []fixedChain{bareChain(t.bridge, "forward", nftables.ChainHookForward, nil)})
	}
	return nil
}

// bareFallbacks are for a kernel without the inet family, on which no Rebuild can ever succeed.
func (l *layout) bareFallbacks() []*nftables.Table {
	return []*nftables.Table{{Family: nftables.TableFamilyIPv4, Name: l.inet.Name}, {Family: nftables.TableFamilyIPv6, Name: l.inet.Name}}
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
	input := bareChain(table, "input", nftables.ChainHookInput, inInterface.is(slot...))
	var output, forward []clause
	switch {
	case l.Scope == ScopeNode:
		return []fixedChain{input, bareChain(table, "forward", nftables.ChainHookForward, inInterface.is(slot...), outInterface.is(slot...))}
	case l.Scope == ScopePod:
		return []fixedChain{input, bareChain(table, "forward", nftables.ChainHookForward, nil)}
	case l.NamesOnly: // lookups are all that this mode polices
		for _, transport := range tcpAndUDP {
			output = append(output, slices.Concat(transport, packetPort.is(be16(policy.PortDNS)...)))
		}
		forward = output
	default:
		output, forward = []clause{outInterface.isNot(interfaceKey("lo")...)}, []clause{nil}
	}
	return []fixedChain{bareChain(table, "output", nftables.ChainHookOutput, output...), bareChain(table, "forward", nftables.ChainHookForward, forward...)}
}

// bareChain drops what any of the clauses matches. A nil clause matches everything.
func bareChain(table *nftables.Table, hookName string, hook *nftables.ChainHook, matches ...clause) fixedChain {
	return baseChain(table, "closed_"+hookName, hook, priorityFilter, func(w chainWriter) {
		for _, match := range matches {
			w.add("egress cannot install its rules; see its log", match, drop)
		}
	})
}
