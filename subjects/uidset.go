package subjects

import (
	"maps"
	"slices"
	"sync"
)

// uidSet is a set that is safe for concurrent use. The zero value is empty.
type uidSet struct {
	mu   sync.Mutex // guards uids
	uids map[string]bool
}

func (s *uidSet) set(uid string, member bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.uids == nil {
		s.uids = map[string]bool{}
	}
	if member {
		s.uids[uid] = true
	} else {
		delete(s.uids, uid)
	}
}

func (s *uidSet) has(uid string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.uids[uid]
}

func (s *uidSet) list() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Keys(s.uids))
}
