package leases

import (
	"cmp"
	"slices"
	"sync/atomic"
	"time"

	"fastlet-egress/internal/policy"
)

// entry is all that a book knows about one address, or about one alias. Once it is
// in an index it never changes, apart from used: the writer puts an edited clone in its place.
type entry struct {
	mappings []mapping
	elements []Element     // what the kernel holds, or held until a moment ago
	used     *atomic.Int64 // when a lookup last gave this address, in Unix microseconds; clones share it
	busy     bool          // conntrack had a flow to the address when it was last read
	lastTCP  time.Time     // when conntrack last showed a TCP flow to the address, to within lastTCPStep
}

// chain is a name that was asked for, and the CNAME targets that it led through.
// It is immutable, and all the addresses of an answer share one.
type chain struct {
	name policy.Name
	via  []policy.Name
}

func (c *chain) equal(other *chain) bool {
	return c == other || c.name == other.name && slices.Equal(c.via, other.via)
}

// target is the name that an alias lets the subject ask for.
func (c *chain) target() policy.Name { return c.via[len(c.via)-1] }

// mapping records that a chain led to the entry's address or alias.
type mapping struct {
	*chain
	expires time.Time // when the TTL runs out; the grace comes on top
	renewed time.Time // until when the use of the address has extended the lease, if it has
	blocks  bool      // the name is denied, and so is this address

	// A retired mapping earns nothing. It stays while a flow to the address is
	// open, so that the flow can be judged again by its name.
	retired bool

	// droppedByReload is set if a reload retired the mapping although its name is still allowed.
	droppedByReload bool
}

func byExpiry(a, b mapping) int { return a.expires.Compare(b.expires) }

func (e *entry) empty() bool { return len(e.mappings)+len(e.elements) == 0 }

func (e *entry) clone() *entry {
	clone := *e
	clone.mappings, clone.elements = slices.Clone(e.mappings), slices.Clone(e.elements)
	clone.used = cmp.Or(e.used, new(atomic.Int64))
	return &clone
}

func (e *entry) equal(other *entry) bool {
	return e.busy == other.busy && e.lastTCP.Equal(other.lastTCP) &&
		slices.Equal(e.mappings, other.mappings) && slices.Equal(e.elements, other.elements)
}

func (e *entry) touch(now time.Time) { e.used.Store(now.UnixMicro()) }

func (e *entry) findMapping(c *chain, blocks bool) int {
	return slices.IndexFunc(e.mappings, func(m mapping) bool { return m.blocks == blocks && m.equal(c) })
}

// addMapping never shortens a live mapping. When the entry is full, its weakest mapping gives way.
func (e *entry) addMapping(m mapping, limit int) {
	at := e.findMapping(m.chain, m.blocks)
	switch {
	case at >= 0 && !e.mappings[at].retired:
		old := e.mappings[at]
		m.chain, m.expires, m.renewed = old.chain, later(m.expires, old.expires), later(m.renewed, old.renewed)
	case at < 0 && len(e.mappings) < limit:
		e.mappings = append(e.mappings, m)
		return
	case at < 0:
		at = slices.Index(e.mappings, slices.MinFunc(e.mappings, byStrength))
	}
	e.mappings[at] = m
}

// byStrength orders the mappings of one address. A sandbox must not be able to
// push out its own denials, so those come last.
func byStrength(a, b mapping) int {
	switch {
	case a.blocks == b.blocks:
		return later(a.expires, a.renewed).Compare(later(b.expires, b.renewed))
	case a.blocks:
		return 1
	}
	return -1
}

// wanted is the keys that the kernel has to hold for one address, and until when.
type wanted map[policy.LeaseKey]time.Time

func (w wanted) add(key policy.LeaseKey, until time.Time) { w[key] = later(w[key], until) }

// extend makes the entry hold each key at least as long as it is wanted. It empties w.
func (e *entry) extend(w wanted) {
	for i, held := range e.elements {
		e.elements[i].Until = later(held.Until, w[held.LeaseKey])
		delete(w, held.LeaseKey)
	}
	for key, until := range w {
		e.elements = append(e.elements, Element{key, until, true})
	}
	clear(w)
}

// heldLease is what the kernel holds for a flow to the address.
func (e *entry) heldLease(tcp bool, now time.Time) policy.Lease {
	return policy.LeaseOf(func(yield func(policy.LeaseKey) bool) {
		for _, held := range e.elements {
			if held.Until.After(now) && !yield(held.LeaseKey) {
				return
			}
		}
	}, tcp)
}

func later(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}
