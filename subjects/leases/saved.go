package leases

import (
	"net/netip"
	"time"

	"fastlet-egress/internal/policy"
)

// Saved is one mapping of a book, as it is stored: an address that a name earned
// or, without an address, an alias.
type Saved struct {
	Addr    netip.Addr    `json:"address,omitzero"`
	Name    policy.Name   `json:"name"`
	Via     []policy.Name `json:"via,omitempty"`
	Expires time.Time     `json:"expires"`
	Blocks  bool          `json:"blocks,omitempty"`
	Retired bool          `json:"retired,omitempty"`
}

// Version changes whenever there is something new to Save. Read it before calling Save.
func (b *Book) Version() uint64 { return b.version.Load() }

// Save returns the book's names. What the kernel holds is not among them: the
// kernel remembers that better than a file that is written lazily.
func (b *Book) Save() (saved []Saved) {
	add := func(addr netip.Addr, e *entry) {
		for _, m := range e.mappings {
			saved = append(saved, Saved{addr, m.name, m.via, m.expires, m.blocks, m.retired})
		}
	}
	for addr, e := range b.addresses.all {
		add(addr, e)
	}
	for _, e := range b.aliases.all {
		add(netip.Addr{}, e)
	}
	return saved
}

// Restore makes a book of saved names. It has no elements until it is Reworked.
func Restore(grace time.Duration, saved []Saved, now time.Time) *Book {
	b := NewBook(grace)
	for _, s := range saved {
		if s.Addr != s.Addr.Unmap().WithZone("") {
			continue // no packet has such a destination, so the file is damaged
		}
		m := mapping{chain{s.Name, s.Via}, s.Expires, s.Blocks, s.Retired}
		if latest := now.Add(policy.MaxTTL); m.expires.After(latest) {
			m.expires = latest // the clock was set back
		}
		if s.Addr.IsValid() {
			e := b.addresses.get(s.Addr).clone()
			e.addMapping(m, maxNamesPerAddress)
			b.addresses.put(s.Addr, e)
		} else if len(m.via) > 0 {
			b.addAlias(m)
		}
	}
	return b
}

// Adopt adds what an earlier process left in the kernel under the same rules.
func (b *Book) Adopt(held []Element) {
	for _, element := range held {
		e := b.addresses.get(element.Addr).clone()
		e.extend(element.LeaseKey, element.Until, nil)
		b.addresses.put(element.Addr, e)
	}
}
