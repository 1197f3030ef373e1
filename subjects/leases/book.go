// Package leases is a subject's lease book: which names earned which addresses,
// which CNAME targets the subject may ask for, and what the kernel holds because of that.
//
// It does no I/O and reads no clock. A change is first worked out as an Edit,
// and applied to the book only once the kernel has accepted it.
package leases

import (
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"fastlet-egress/internal/policy"
)

// Book is safe for many readers beside one writer, who alone makes Edits and
// applies each before making the next. It has no lock and no goroutine, so a reader
// never waits. A reader sees each address either before or after an edit.
type Book struct {
	grace     time.Duration
	addresses index[netip.Addr]
	aliases   index[policy.Name] // by the CNAME target that may be asked for
	version   atomic.Uint64      // raised after the entries have changed
}

// Element is an element of a lease set in the kernel.
type Element struct {
	policy.LeaseKey
	Until time.Time
	Held  bool // the kernel may have it already
}

// Edit is a change that the kernel has yet to accept.
type Edit struct {
	Grant, Revoke []Element

	// What had to go to keep the book within its quota.
	EvictedLeases, EvictedAliases int

	apply func()
}

// Apply writes the edit into its book.
func (e Edit) Apply() {
	if e.apply != nil {
		e.apply()
	}
}

// NewBook returns an empty book whose leases outlast their TTL by grace.
func NewBook(grace time.Duration) *Book { return &Book{grace: grace} }

func (b *Book) until(rules policy.Evaluator, m mapping) time.Time {
	if m.blocks || rules.Policy.ExactLeases() {
		return m.expires
	}
	return m.expires.Add(b.grace)
}

func (b *Book) live(rules policy.Evaluator, m mapping, now time.Time) bool {
	return !m.retired && b.until(rules, m).After(now)
}

// earns is what a mapping gives its address under these rules, as long as it is live.
func earns(rules policy.Evaluator, m mapping, addr netip.Addr) policy.Lease {
	if m.blocks {
		return policy.Lease{Blocked: rules.Blocks(m.name)}
	}
	return rules.Earns(rules.Chain(m.name, m.via), addr)
}

func (b *Book) addAlias(alias mapping) {
	e := b.aliases.get(alias.target()).clone()
	e.addMapping(alias, maxNamesPerAlias)
	e.used.Store(slices.MaxFunc(e.mappings, byExpiry).expires.UnixMicro()) // the alias that ends first is evicted first
	b.aliases.put(alias.target(), e)
}

// Lease returns what the kernel holds for addr.
func (b *Book) Lease(addr netip.Addr, now time.Time) policy.Lease {
	return b.addresses.get(addr).heldLease(now)
}

// Remembered is Lease for a flow that is already open. It also counts names
// whose lease has run out or was dropped, as long as the rules still allow them.
func (b *Book) Remembered(rules policy.Evaluator, addr netip.Addr, now time.Time) policy.Lease {
	e := b.addresses.get(addr)
	return e.heldLease(now).Join(e.remembered(rules, addr))
}

// Held lists all the elements that the kernel may hold.
func (b *Book) Held() (held []Element) {
	for _, e := range b.addresses.all {
		held = append(held, e.elements...)
	}
	return held
}

// Knows reports whether the book has anything on addr.
func (b *Book) Knows(addr netip.Addr) bool { return b.addresses.get(addr) != noEntry }

// Size is the number of addresses and of aliases in the book.
func (b *Book) Size() (addresses, aliases int) { return b.addresses.len(), b.aliases.len() }

// Name returns the name that most lately led to addr.
func (b *Book) Name(addr netip.Addr) (policy.Name, bool) {
	if e := b.addresses.get(addr); len(e.mappings) > 0 {
		return slices.MaxFunc(e.mappings, byExpiry).name, true
	}
	return "", false
}

// Summary is one leased address, for people.
type Summary struct {
	Addr  netip.Addr
	Names []policy.Name // none for a lease that was adopted without them
	Lease policy.Lease
	Until time.Time
}

// List returns the leases in force, by address.
func (b *Book) List(rules policy.Evaluator, now time.Time) (list []Summary) {
	for addr, e := range b.addresses.all {
		s := Summary{Addr: addr, Lease: e.heldLease(now)}
		for _, held := range e.elements {
			if !held.Kind.IsGrace() {
				s.Until = later(s.Until, held.Until)
			}
		}
		for _, m := range e.mappings {
			if b.live(rules, m, now) {
				s.Names, s.Lease = append(s.Names, m.name), s.Lease.Join(earns(rules, m, addr))
				s.Until = later(s.Until, b.until(rules, m))
			}
		}
		if s.Until.After(now) {
			slices.Sort(s.Names)
			s.Names = slices.Compact(s.Names)
			list = append(list, s)
		}
	}
	slices.SortFunc(list, func(a, b Summary) int { return a.Addr.Compare(b.Addr) })
	return list
}

func later(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}
