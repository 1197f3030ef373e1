package leases

import (
	"errors"
	"time"

	"fastlet-egress/internal/budget"
)

// The limits of one book. A sandbox chooses what it looks up, and with a wildcard
// or default allow it can find a server that answers whatever it likes.
const (
	MaxAddresses = 8192
	MaxAliases   = 4096

	// A book may run over those by this much before it is cut back, so that finding
	// the stalest entries is not a cost of every lookup.
	overrun = 1024

	maxNamesPerAddress = 256
	maxNamesPerAlias   = 8
	maxAliasDepth      = 16

	// The tiers of budget.Limits. An address with a short name takes about 1 KiB.
	minimumBytes    = 32 * budget.KiB
	guaranteedBytes = 512 * budget.KiB
	maxBytes        = 24 * budget.MiB
)

// What the parts of a book cost. A test holds the figures for the heap above what it measures.
var (
	entryCost   = budget.Cost{Heap: 256} // with its nodes in the index
	mappingCost = budget.Cost{Heap: 160} // with its record while the book is being saved

	// An element takes 104 bytes in the kernel of Linux 7.3, by memory.kmem.usage_in_bytes.
	// It needs 64 bytes in the book. The rest of its heap is for the copies that
	// carry it to the kernel, because a rebuild of the table sends all elements at once.
	elementCost = budget.Cost{Heap: 320, Kernel: 128}
)

func (e *entry) cost() budget.Cost {
	return entryCost.Plus(mappingCost.Times(len(e.mappings))).Plus(elementCost.Times(len(e.elements)))
}

// cost counts each name twice, for its copy while the book is being saved.
func (c *chain) cost() budget.Cost {
	const perChain, perName = 112, 32
	size := perChain + 2*len(c.name)
	for _, name := range c.via {
		size += perName + 2*len(name)
	}
	return budget.Cost{Heap: budget.Bytes(size)}
}

// Quota divides the memory for leases between the subjects' books. It is safe
// for concurrent use, and starts no goroutine.
//
// A subject has one charge, whichever of its books is the current one. Working out an
// Edit raises the charge to what the book will cost, and applying an Edit sets it to
// what the book does cost. So an Edit that is thrown away needs no undoing.
type Quota struct{ memory *budget.MemoryQuota }

// NewQuota returns a quota that is paid from account. With a nil account, only each book's own limits hold.
func NewQuota(account *budget.Account) *Quota {
	return &Quota{budget.NewMemoryQuota(account, minimumBytes, guaranteedBytes, maxBytes)}
}

// NewBook returns an empty book for the subject with this UID. Its leases outlast their TTL by grace.
func (q *Quota) NewBook(uid string, grace time.Duration) *Book {
	return &Book{grace: grace, quota: q, uid: uid, chainUsers: map[*chain]int{}}
}

// Release gives back all that a subject's book was charged.
func (q *Quota) Release(uid string) { q.memory.Set(uid, budget.Cost{}) }

// settle gives back what the book was charged beyond its cost.
func (b *Book) settle() { b.quota.memory.Set(b.uid, b.cost) }

var errTooManyEntries = errors.New("the subject has too many addresses or aliases")

// reserve charges the quota for the draft, unless the draft is past a limit.
func (d *draft) reserve() error {
	if d.addresses.count > MaxAddresses+overrun || d.aliases.count > MaxAliases+overrun {
		return errTooManyEntries
	}
	return d.book.quota.memory.Raise(d.book.uid, d.cost)
}
