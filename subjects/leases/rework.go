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
	// Keep keeps the leases whose names, CNAME targets and addresses are still allowed.
	Keep Mode = iota
	// Rejudge also adds grace elements, for open flows whose names are allowed but have no lease any more.
	Rejudge
	// DropAll retires every lease and alias, for a reload. Denied addresses stay denied.
	DropAll
)

// Rework returns the book as it is under new rules, worked out anew from the
// names in it, and what the kernel must do to match. A lease with no name goes.
// b is unchanged, and the new book is complete before the edit is applied. It is b itself if nothing changes.
func (b *Book) Rework(rules policy.Evaluator, mode Mode, now time.Time) (*Book, Edit) {
	t := b.termsForMany(rules, now)
	if b.holdsUnder(t, mode) {
		return b, Edit{apply: func() {
			b.version.Add(1) // its file names the rules that it was earned under
			b.settle()
		}}
	}
	next := b.quota.NewBook(b.uid, b.grace)
	d := next.draft()
	edit := Edit{apply: next.settle}

	// New rules can multiply the elements of every address, as by listing ports.
	// So the most valuable entries go in first, and the rest is evicted once the quota is used up.
	full := false
	for _, c := range slices.Backward(b.stalestFirst()) {
		if !full {
			if c.addr.IsValid() {
				d.addresses.put(c.addr, t.reworkAddress(b.addresses.get(c.addr), c.addr, mode))
			} else if mode != DropAll {
				d.aliases.put(c.alias, t.reworkAlias(b.aliases.get(c.alias)))
			}
			full = !d.keepIfFits()
		}
		switch {
		case full && c.addr.IsValid():
			edit.EvictedLeases++
		case full:
			edit.EvictedAliases++
		}
	}
	d.commit()
	next.version.Store(b.Version() + 1)

	for addr, old := range b.addresses.all {
		edit.addDifference(old, next.addresses.get(addr), now)
	}
	return next, edit
}

// holdsUnder reports whether new rules change nothing in the book, as is usual when a feed changes.
func (b *Book) holdsUnder(t terms, mode Mode) bool {
	for addr, e := range b.addresses.all {
		if t.reworkAddress(e, addr, mode) != e {
			return false
		}
	}
	for _, e := range b.aliases.all {
		if mode == DropAll || t.reworkAlias(e) != e {
			return false
		}
	}
	return true
}

func (t terms) reworkAlias(old *entry) *entry {
	e := old.clone()
	e.mappings = slices.DeleteFunc(e.mappings, func(alias mapping) bool { return !t.aliasLive(alias) || !t.verdict(alias.chain).Allowed })
	return e.orSame(old)
}

// orSame lets the old and the new book share the entries that a change leaves alone.
func (e *entry) orSame(old *entry) *entry {
	if e.equal(old) {
		return old
	}
	return e.clone() // without the room of what was deleted
}

func (t terms) reworkAddress(old *entry, addr netip.Addr, mode Mode) *entry {
	e, w := old.clone(), wanted{}
	e.mappings = slices.DeleteFunc(e.mappings, func(m mapping) bool { return m.blocks && !t.rules.DeniesAddressesOf(m.name) })
	_, deniedAddress := t.rules.Overlay.Deny.MatchAddr(addr)
	for i := range e.mappings {
		switch m := &e.mappings[i]; {
		case m.blocks:
		case deniedAddress || !t.verdict(m.chain).Allowed:
			m.retired, m.droppedByReload = true, false
		case mode == DropAll && !m.retired:
			m.retired, m.droppedByReload = true, t.live(*m)
		}
		t.want(w, e.mappings[i], addr)
	}
	if mode == Rejudge && !deniedAddress {
		t.wantGrace(w, t.remembered(old, addr), addr)
	}

	e.elements = slices.DeleteFunc(e.elements, func(held Element) bool { return w[held.LeaseKey].IsZero() })
	for i, held := range e.elements {
		if until := w[held.LeaseKey]; t.endsWithTTL(held.Kind) || held.Until.Sub(until).Abs() > t.slack() {
			e.elements[i].Until = until
		}
		delete(w, held.LeaseKey)
	}
	e.extend(w)
	return e.orSame(old)
}

// wantGrace notes a grace element for each part of the remembered lease that the kernel will not hold.
func (t terms) wantGrace(w wanted, remembered policy.Lease, addr netip.Addr) {
	for _, key := range t.rules.LeaseKeys(addr, remembered) {
		forTCP := key
		forTCP.Kind = key.Kind.ForTCP()
		if w[key].IsZero() && w[forTCP].IsZero() {
			key.Kind = key.Kind.Grace()
			w.add(key, t.now.Add(sweepGrace))
		}
	}
}
