// Package leases is a subject's lease book: which names earned which addresses,
// which CNAME targets the subject may ask for, and what the kernel holds because of that.
//
// It opens no file and reads no clock. A change is first worked out as an Edit and
// charged to a Quota. It is applied to the book only once the kernel has accepted it.
package leases

import (
	"net/netip"
	"sync/atomic"
	"time"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/policy"
)

// Book is safe for many readers beside one writer, who alone makes Edits and
// applies each before making the next. It has no lock and no goroutine, so a reader
// never waits. A reader sees each address either before or after an edit.
type Book struct {
	grace time.Duration
	quota *Quota
	uid   string

	addresses index[netip.Addr]
	aliases   index[policy.Name] // by the CNAME target that may be asked for
	version   atomic.Uint64      // raised after the entries have changed

	// Only the writer uses these.
	cost       budget.Cost
	chainUsers map[*chain]int // how many mappings share each chain
	mostChains int            // that chainUsers has ever held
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

// Apply writes the edit into its book, and gives back to the quota what the edit has freed.
func (e Edit) Apply() {
	if e.apply != nil {
		e.apply()
	}
}

// NewBook returns an empty book that shares its quota with no other. Its leases outlast their TTL by grace.
func NewBook(grace time.Duration) *Book { return NewQuota(nil).NewBook("", grace) }

// Held lists all the elements that the kernel may hold.
func (b *Book) Held() (held []Element) {
	for _, e := range b.addresses.all {
		held = append(held, e.elements...)
	}
	return held
}

// Adopt adds what an earlier process left in the kernel under the same rules, as far as the quota allows.
func (b *Book) Adopt(held []Element) {
	byAddress := map[netip.Addr][]Element{}
	for _, element := range held {
		byAddress[element.Addr] = append(byAddress[element.Addr], element)
	}
	d, w := b.draft(), wanted{}
	for addr, elements := range byAddress {
		for _, element := range elements {
			w.add(element.LeaseKey, element.Until)
		}
		e := b.addresses.get(addr).clone()
		e.extend(w)
		d.addresses.put(addr, e)
		d.keepIfFits()
	}
	d.commit()
	b.settle()
}

// Knows reports whether the book has anything on addr.
func (b *Book) Knows(addr netip.Addr) bool { return b.addresses.get(addr) != noEntry }

// Size is the number of addresses and of aliases in the book.
func (b *Book) Size() (addresses, aliases int) { return b.addresses.len(), b.aliases.len() }

// Empty reports whether the book has no address and no alias.
func (b *Book) Empty() bool { return b.addresses.len()+b.aliases.len() == 0 }
