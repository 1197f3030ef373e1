package leases

import (
	"sync"
	"sync/atomic"
)

// index holds a book's entries by address or by alias. Readers take no lock, and only the writer calls put.
type index[K comparable] struct {
	entries sync.Map // from K to *entry
	count   atomic.Int64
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
	if e.empty() {
		if _, deleted := x.entries.LoadAndDelete(key); deleted {
			x.count.Add(-1)
		}
	} else if _, replaced := x.entries.Swap(key, e); !replaced {
		x.count.Add(1)
	}
}

func (x *index[K]) len() int { return int(x.count.Load()) }

func (x *index[K]) all(yield func(K, *entry) bool) {
	x.entries.Range(func(key, e any) bool { return yield(key.(K), e.(*entry)) })
}
