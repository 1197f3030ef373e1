package leases

import (
	"net/netip"
	"time"

	"fastlet-egress/internal/policy"
)

// Saved is one mapping of a book in version 1 of its file. Encode and Decode replace it.
type Saved struct {
	Addr    netip.Addr    `json:"address,omitzero"`
	Name    policy.Name   `json:"name"`
	Via     []policy.Name `json:"via,omitempty"`
	Expires time.Time     `json:"expires"`
	Blocks  bool          `json:"blocks,omitempty"`
	Retired bool          `json:"retired,omitempty"`
}

// Save returns the book's names.
func (b *Book) Save() (saved []Saved) {
	for _, group := range b.byChain() {
		for _, member := range group.members {
			m := member.mapping
			saved = append(saved, Saved{member.addr, m.name, m.via, later(m.expires, m.renewed.Add(-b.grace)), m.blocks, m.retired})
		}
	}
	return saved
}

// Restore makes a book of saved names. It has no elements until it is Reworked.
func Restore(grace time.Duration, saved []Saved, now time.Time) *Book {
	restorer := newRestorer(NewBook(grace), now)
	for _, s := range saved {
		if restorer.add(record{Addr: s.Addr, Name: &s.Name, Via: s.Via, Expires: &s.Expires, Blocks: s.Blocks, Retired: s.Retired}) != nil {
			break
		}
	}
	return restorer.finish()
}
