package subjects

import "sync"

// uidSet is a set that is safe for concurrent use. The zero value is empty.
type uidSet struct{ uids sync.Map }

func (s *uidSet) set(uid string, member bool) {
	if member {
		s.uids.Store(uid, true)
	} else {
		s.uids.Delete(uid)
	}
}

func (s *uidSet) has(uid string) bool {
	_, member := s.uids.Load(uid)
	return member
}

func (s *uidSet) list() (uids []string) {
	for uid := range s.uids.Range {
		uids = append(uids, uid.(string))
	}
	return uids
}
