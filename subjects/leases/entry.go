package leases

import (
	"cmp"
	"net/netip"
	"slices"
	"sync"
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
}

// chain is a name that was asked for, and the CNAME targets that it led through.
type chain struct {
	name policy.Name
	via  []policy.Name
}

func (c chain) equal(other chain) bool { return c.name == other.name && slices.Equal(c.via, other.via) }

// target is the name that an alias lets the subject ask for.
func (c chain) target() policy.Name { return c.via[len(c.via)-1] }

// mapping records that a chain led to the entry's address or alias.
type mapping struct {
	chain
	expires time.Time // when the TTL runs out; the grace comes on top
	blocks  bool      // the name is denied, and so is this address

	// A retired mapping earns nothing. It stays while a flow to the address is
	// open, so that the flow can be judged again by its name.
	retired bool
}

func byExpiry(a, b mapping) int { return a.expires.Compare(b.expires) }

func (e *entry) clone() *entry {
	return &entry{slices.Clone(e.mappings), slices.Clone(e.elements), cmp.Or(e.used, new(atomic.Int64)), e.busy}
}

func (e *entry) findMapping(m mapping) int {
	return slices.IndexFunc(e.mappings, func(other mapping) bool { return other.equal(m.chain) && other.blocks == m.blocks })
}

// addMapping never shortens a live mapping. When the entry is full, its weakest mapping gives way.
func (e *entry) addMapping(m mapping, limit int) {
	at := e.findMapping(m)
	switch {
	case at >= 0 && !e.mappings[at].retired:
		m.expires = later(m.expires, e.mappings[at].expires)
	case at < 0 && len(e.mappings) < limit:
		e.mappings = append(e.mappings, m)
		return
	case at < 0:
		at = e.findMapping(slices.MinFunc(e.mappings, byStrength))
	}
	e.mappings[at] = m
}

func (e *entry) findElement(key policy.LeaseKey) int {
	return slices.IndexFunc(e.elements, func(held Element) bool { return held.LeaseKey == key })
}

// extend makes the entry hold the key at least until the given time. If the kernel
// has to be told, it appends the element to grants.
func (e *entry) extend(key policy.LeaseKey, until time.Time, grants []Element) []Element {
	at := e.findElement(key)
	switch {
	case at < 0:
		e.elements = append(e.elements, Element{key, until, true})
	case e.elements[at].Until.Before(until):
		e.elements[at].Until = until
	default:
		return grants
	}
	return append(grants, Element{key, until, at >= 0})
}

// heldLease is what the kernel holds for the address.
func (e *entry) heldLease(now time.Time) (lease policy.Lease) {
	for _, held := range e.elements {
		if held.Until.After(now) {
			lease = lease.Join(held.Lease())
		}
	}
	return lease
}

// remembered is what the entry's names would earn if none had expired or been retired.
func (e *entry) remembered(rules policy.Evaluator, addr netip.Addr) (lease policy.Lease) {
	for _, m := range e.mappings {
		if !m.blocks {
			lease = lease.Join(earns(rules, m, addr))
		}
	}
	return lease
}

// index holds a book's entries by address or by alias. Readers take no lock. Only the writer may call put, or read items.
type index[K comparable] struct {
	entries sync.Map // from K to *entry
	count   atomic.Int64
	items   int // of all entries
}

// noEntry is what an index returns for a key that it lacks.
var noEntry = &entry{}

func (x *index[K]) get(key K) *entry {
	if e, ok := x.entries.Load(key); ok {
		return e.(*entry)
	}
	return noEntry
}

// put replaces an entry. An empty entry deletes the key.
func (x *index[K]) put(key K, e *entry) {
	x.items += e.items() - x.get(key).items()
	if e.items() > 0 {
		if _, replaced := x.entries.Swap(key, e); !replaced {
			x.count.Add(1)
		}
	} else if _, deleted := x.entries.LoadAndDelete(key); deleted {
		x.count.Add(-1)
	}
}

func (x *index[K]) len() int { return int(x.count.Load()) }

func (x *index[K]) all(yield func(K, *entry) bool) {
	x.entries.Range(func(key, e any) bool { return yield(key.(K), e.(*entry)) })
}
