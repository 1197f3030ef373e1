package resolver

import (
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"fastlet-egress/internal/budget"
)

const (
	// entryOverhead is what the list and the map spend on one entry.
	entryOverhead = 200

	// The cache leaves freeFactor times its own size in its account, for lookups in flight.
	freeFactor = 3

	// trimInterval is how soon the cache gives way when other accounts have taken the memory.
	trimInterval = time.Second
)

// cache holds answers within a number of entries and of bytes. The least
// recently used go first.
type cache struct {
	maxBytes int
	memory   *budget.Account

	mu      sync.Mutex // guards the fields below
	entries *simplelru.LRU[key, *Answer]
	bytes   int
}

func newCache(maxEntries, maxBytes int, memory *budget.Account) (*cache, error) {
	c := &cache{maxBytes: maxBytes, memory: memory}
	var err error
	c.entries, err = simplelru.NewLRU(maxEntries, func(k key, answer *Answer) {
		size := cost(k, answer)
		c.bytes -= size
		memory.Release(budget.Cost{Heap: budget.Bytes(size)})
	})
	return c, err
}

func cost(k key, answer *Answer) int {
	return entryOverhead + len(k.servers) + len(k.name) + answer.Size()
}

func (c *cache) get(k key, now time.Time) *Answer {
	c.mu.Lock()
	defer c.mu.Unlock()
	answer, ok := c.entries.Get(k)
	if ok && !answer.fresh(now) {
		c.entries.Remove(k)
		return nil
	}
	return answer
}

func (c *cache) put(k key, answer *Answer) {
	size := cost(k, answer)
	if !answer.fresh(answer.received) || size > c.maxBytes {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.entries.Remove(k)
	if c.memory.TakeBesideReserve(budget.Cost{Heap: budget.Bytes(size)}) == nil {
		c.entries.Add(k, answer)
		c.bytes += size
	}
	c.evict(answer.received)
}

// trim gives back the memory of expired answers, and what lookups in flight may need.
func (c *cache) trim(now time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.evict(now)
}

// evict needs mu.
func (c *cache) evict(now time.Time) {
	for {
		_, oldest, ok := c.entries.GetOldest()
		fits := c.bytes <= c.maxBytes && freeFactor*budget.Bytes(c.bytes) <= c.memory.Left()
		if !ok || fits && oldest.fresh(now) {
			return
		}
		c.entries.RemoveOldest()
	}
}

func (c *cache) usage() (entries, bytes int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.entries.Len(), c.bytes
}
