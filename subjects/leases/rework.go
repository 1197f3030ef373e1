package leases

import (
	"net/netip"
	"slices"
	"time"

	"fastlet-egress/internal/policy"
)

// sweepGrace is how long a grace element lasts: far longer than a sweep of conntrack takes.
const sweepGrace = 10 * time.Second

// Mode is what a change of rules does to leases and open flows.
type Mode uint8

// The modes.
const (
	// Keep keeps the leases whose names are still allowed.
	Keep Mode = iota
	// Rejudge also adds grace elements, for open flows whose names are allowed but have no lease any more.
	Rejudge
	// DropAll retires every lease and alias. Denied addresses stay denied.
	DropAll
)

// Rework returns the book as it is under new rules, worked out anew from the
// names in it, and what the kernel must do to match. A lease with no name goes.
// The edit needs no Apply, and b is unchanged.
func (b *Book) Rework(rules policy.Evaluator, mode Mode, now time.Time) (*Book, Edit) {
	next := NewBook(b.grace)
	next.version.Store(b.Version() + 1)
	var edit Edit

	// New rules can multiply the elements of every address, as by listing ports.
	for _, addr := range slices.Backward(b.addresses.stalestFirst()) {
		old := b.addresses.get(addr)
		e := &entry{used: old.used, busy: old.busy}
		var wanted map[policy.LeaseKey]time.Time
		if overQuota(next.addresses.len(), next.addresses.items) {
			edit.EvictedLeases++
		} else {
			e.mappings, wanted = b.reworkMappings(rules, mode, addr, old, now)
		}
		for key, until := range wanted {
			at := old.findElement(key)
			if at < 0 || old.elements[at].Until.Sub(until).Abs() > b.slack(rules) {
				edit.Grant = append(edit.Grant, Element{key, until, at >= 0})
			} else {
				until = old.elements[at].Until
			}
			e.elements = append(e.elements, Element{key, until, true})
		}
		for _, held := range old.elements {
			if _, kept := wanted[held.LeaseKey]; !kept {
				edit.Revoke = append(edit.Revoke, held)
			}
		}
		next.addresses.put(addr, e)
	}
	if mode == DropAll {
		return next, edit
	}
	for _, e := range b.aliases.all {
		for _, alias := range e.mappings {
			if b.live(rules, alias, now) && mayLookUp(rules, alias.chain) {
				next.addAlias(alias)
			}
		}
	}
	return next, edit
}

// mayLookUp reports whether a lookup along this chain would be allowed, and would go to our own resolvers.
func mayLookUp(rules policy.Evaluator, c chain) bool {
	lookup := rules.Lookup(c.name)
	return len(lookup.Servers) == 0 && lookup.Fault == nil && rules.Through(lookup.Verdict, c.via).Allowed
}

func (b *Book) reworkMappings(rules policy.Evaluator, mode Mode, addr netip.Addr, old *entry, now time.Time) ([]mapping, map[policy.LeaseKey]time.Time) {
	mappings := slices.DeleteFunc(slices.Clone(old.mappings), func(m mapping) bool { return m.blocks && !rules.Blocks(m.name) })
	wanted := map[policy.LeaseKey]time.Time{}
	for i, m := range mappings {
		if !m.blocks && (mode == DropAll || !mayLookUp(rules, m.chain)) {
			mappings[i].retired = true
		} else if b.live(rules, m, now) {
			b.want(wanted, rules, m, addr)
		}
	}
	if mode != Rejudge {
		return mappings, wanted
	}
	for _, key := range rules.LeaseKeys(addr, old.remembered(rules, addr)) {
		if wanted[key].IsZero() {
			key.Kind = key.Kind.Grace()
			wanted[key] = now.Add(sweepGrace)
		}
	}
	return mappings, wanted
}
