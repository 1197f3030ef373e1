package subjects

import (
	"maps"
	"slices"
	"sync"
)

// marks are what we know about UIDs whether or not they are registered.
// The zero value is ready.
type marks struct {
	mu          sync.Mutex
	quarantined map[string]bool
	unstored    map[string]bool // quarantines and records in force that the disk has refused so far
	unreadable  map[string]bool // records found so at start, until they are replaced
}

func (m *marks) set(uids *map[string]bool, uid string, marked bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if *uids == nil {
		*uids = map[string]bool{}
	}
	if delete(*uids, uid); marked {
		(*uids)[uid] = true
	}
}

func (m *marks) setQuarantined(uid string, marked bool) { m.set(&m.quarantined, uid, marked) }
func (m *marks) setUnstored(uid string, marked bool)    { m.set(&m.unstored, uid, marked) }
func (m *marks) setUnreadable(uid string, marked bool)  { m.set(&m.unreadable, uid, marked) }

func (m *marks) isQuarantined(uid string) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.quarantined[uid]
}

func (m *marks) listUnreadable() []string {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Collect(maps.Keys(m.unreadable))
}

func (m *marks) listUnstored() []string {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Collect(maps.Keys(m.unstored))
}
