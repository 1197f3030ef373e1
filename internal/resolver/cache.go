package resolver

import (
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"
)

// entryOverhead is what the list and the map spend on one entry.
const entryOverhead = 200

// cache holds answers within a number of entries and of bytes. The least
// recently used go first.
type cache struct {
	maxBytes int

	mu      sync.Mutex // guards the fields below
	entries *simplelru.LRU[key, *Answer]
	bytes   int
}

func newCache(maxEntries, maxBytes int) (*cache, error) {
	c := &cache{maxBytes: maxBytes}
	var err error
	c.entries, err = simplelru.NewLRU(maxEntries, func(k key, answer *Answer) { c.bytes -= cost(k, answer) })
	return c, err
}

func cost(k key, answer *Answer) int {
	return entryOverhead + len(k.servers) + len(k.name) + answer.size()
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
	c.entries.Add(k, answer)
	c.bytes += size
	for {
		_, oldest, _ := c.entries.GetOldest()
		if c.bytes <= c.maxBytes && oldest.fresh(answer.received) {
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
