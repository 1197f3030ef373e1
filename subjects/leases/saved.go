package leases

import (
	"net/netip"
	"time"

	"fastlet-egress/internal/policy"
)

// Saved is one claim of a book, as it is stored: an address that a name earned
// or, without an address, an alias.
type Saved struct {
	Addr    netip.Addr    `json:"address,omitzero"`
	Name    policy.Name   `json:"name"`
	Via     []policy.Name `json:"via,omitempty"`
	Expires time.Time     `json:"expires"`
	Blocks  bool          `json:"blocks,omitempty"`
	Retired bool          `json:"retired,omitempty"`
}

// Version changes whenever there is something new to Save.
func (b *Book) Version() uint64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.version
}

// Save returns the book's names. What the kernel holds is not among them: the
// kernel remembers that better than a file that is written lazily.
func (b *Book) Save() (saved []Saved) {
	b.mu.Lock()
	defer b.mu.Unlock()
	add := func(addr netip.Addr, claims []claim) {
		for _, c := range claims {
			saved = append(saved, Saved{addr, c.name, c.via, c.expires, c.blocks, c.retired})
		}
	}
	for addr, e := range b.entries {
		add(addr, e.claims)
	}
	for _, aliases := range b.aliases {
		add(netip.Addr{}, aliases)
	}
	return saved
}

// Restore makes a book of saved names. It holds nothing until it is Reworked.
func Restore(grace time.Duration, saved []Saved, now time.Time) *Book {
	b := NewBook(grace)
	for _, s := range saved {
		if s.Addr != s.Addr.Unmap().WithZone("") {
			continue // no packet has such a destination, so the file is damaged
		}
		c := claim{path{s.Name, s.Via}, s.Expires, s.Blocks, s.Retired}
		if latest := now.Add(policy.MaxTTL); c.expires.After(latest) {
			c.expires = latest // the clock was set back
		}
		if s.Addr.IsValid() {
			b.change(s.Addr, func(e *entry) { e.claims = addClaim(e.claims, c, maxNamesPerAddress) })
		} else if len(c.via) > 0 {
			b.addAlias(c)
		}
	}
	return b
}

// Adopt adds what an earlier process left in the kernel under the same rules.
func (b *Book) Adopt(held []Element) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, t := range held {
		b.change(t.Addr, func(e *entry) {
			if at := e.holding(t.LeaseKey); at < 0 || e.held[at].until.Before(t.Until) {
				e.hold(t)
			}
		})
	}
}
