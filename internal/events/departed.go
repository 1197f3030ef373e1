package events

import (
	"cmp"
	"slices"
	"sync"
	"time"
)

// The history of a subject that has gone stays for KeptAfterDeparture, within these limits for all such subjects.
const (
	KeptAfterDeparture = 24 * time.Hour
	maxDeparted        = 512
	maxDepartedBytes   = 3 << 20

	stateOverhead = 1 << 10 // a subjectState and its empty maps
)

// departures lists the subjects that have gone and whose history is still kept.
type departures struct {
	mu   sync.Mutex // guards the map, and is taken before any subjectState.mu
	left map[string]time.Time
}

// Depart says that a subject has gone. Its history stays for a while, and takes the last
// counts of its flows.
func (s *Stream) Depart(uid string) {
	subject := s.find(uid)
	if subject == nil {
		return
	}
	subject.hasLeft.Store(true)

	now := time.Now()
	s.departed.mu.Lock()
	s.departed.left[uid] = now
	overdue := len(s.departed.left) > maxDeparted+maxDeparted/8
	s.departed.mu.Unlock()
	if overdue { // subjects leave too fast to wait for the timer
		s.expireHistories(now)
	}
}

// Departure is a subject that has gone.
type Departure struct {
	UID string
	Identity
	Time time.Time
}

// Departures lists the subjects that have gone and whose history is still kept, by UID.
func (s *Stream) Departures() (list []Departure) {
	s.departed.mu.Lock()
	defer s.departed.mu.Unlock()
	for uid, when := range s.departed.left {
		if subject := s.find(uid); subject != nil && !s.isBack(uid) {
			list = append(list, Departure{uid, *subject.identity.Load(), when})
		}
	}
	slices.SortFunc(list, func(a, b Departure) int { return cmp.Compare(a.UID, b.UID) })
	return list
}

// noticeReturn starts a new life for a UID that has been bound again. Its name, its events and what it
// has used begin afresh. Its flow records stay, or a sandbox could erase them by getting itself restarted.
func (s *Stream) noticeReturn(subject *subjectState) {
	if !subject.hasLeft.Load() || !s.isBack(subject.uid) {
		return
	}
	subject.mu.Lock()
	defer subject.mu.Unlock()
	if !subject.hasLeft.Swap(false) {
		return
	}
	s.readIdentity(subject)
	s.journals.release(subject)
	for _, record := range subject.flows.records {
		record.ofEarlierLife = true
	}
}

func (s *Stream) isBack(uid string) bool { return s.subjects != nil && s.subjects.Exists(uid) }

// expireHistories keeps the departed subjects within their limits. If there are too many, the oldest go.
// If they are too large, those that are both old and large go, so one noisy job does not push out a hundred
// quiet ones. Its size alone ends no history before its last counts have had their lines in the flow log.
func (s *Stream) expireHistories(now time.Time) {
	type history struct {
		uid   string
		age   time.Duration
		bytes int
	}
	s.departed.mu.Lock()
	defer s.departed.mu.Unlock()
	var kept []history
	total := 0
	for uid, when := range s.departed.left {
		switch subject := s.find(uid); {
		case subject == nil || s.isBack(uid):
			delete(s.departed.left, uid)
		case now.Sub(when) > KeptAfterDeparture:
			s.forget(uid)
		default:
			h := history{uid, now.Sub(when), subject.bytes()}
			kept, total = append(kept, h), total+h.bytes
		}
	}
	forget := func(h history) {
		s.forget(h.uid)
		total -= h.bytes
	}
	slices.SortFunc(kept, func(a, b history) int { return cmp.Compare(b.age, a.age) })
	for ; len(kept) > maxDeparted; kept = kept[1:] {
		forget(kept[0])
	}
	burden := func(h history) float64 { return (h.age + time.Minute).Seconds() * float64(h.bytes) }
	slices.SortFunc(kept, func(a, b history) int { return cmp.Compare(burden(b), burden(a)) })
	for _, h := range kept {
		if total > maxDepartedBytes && h.age >= flowLogPeriod {
			forget(h)
		}
	}
}

func (s *subjectState) bytes() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	slots := len(s.journal.routine.slots) + len(s.journal.notable.slots)
	return stateOverhead + slots*int(slotCost.Heap) + s.journal.uses.bytes + s.flows.bytes
}

// forget drops all that is kept about a subject. It needs departed.mu.
func (s *Stream) forget(uid string) {
	delete(s.departed.left, uid)
	state, ok := s.states.LoadAndDelete(uid)
	if !ok {
		return
	}
	subject := state.(*subjectState)
	subject.mu.Lock()
	defer subject.mu.Unlock()
	subject.forgotten = true
	s.journals.release(subject)
	s.flows.release(subject)
}
