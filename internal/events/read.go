package events

import (
	"cmp"
	"slices"
	"time"
)

// pageEvents bounds a page. Each journal gets an equal part of it.
const pageEvents = 8192

// Query selects events.
type Query struct {
	After   uint64 // the Cursor of an earlier page
	Subject string // empty for all
	Since   time.Time
	To      To

	// If either of these is set, only denials and audit hits respectively are taken.
	Denied, WouldDeny bool

	// Tail, unless zero, is the most events to take of each subject. Its routine
	// events and its denials are counted apart.
	Tail int
}

// Page is the answer to a Query.
type Page struct {
	Events []Event // oldest first
	Cursor uint64

	// Missed lists the subjects that had more events since Query.After than the
	// page shows. The empty UID stands for unknown sources.
	Missed []string
}

// Read returns the events that are still kept.
func (s *Stream) Read(q Query) Page {
	page := Page{Cursor: s.sequence.Load()}
	if q.After > page.Cursor { // the cursor is from before a restart, and the clock went back
		q.After = 0
	}
	subjects := slices.DeleteFunc(s.selectStates(q.Subject), func(subject *subjectState) bool { return !subject.hasEventsAfter(q.After) })
	if part := max(1, pageEvents/max(1, 2*len(subjects))); q.Tail == 0 || q.Tail > part {
		q.Tail = part
	}
	for _, subject := range subjects {
		found, missed := subject.read(q, page.Cursor)
		page.Events = append(page.Events, found...)
		if missed {
			page.Missed = append(page.Missed, subject.uid)
		}
	}
	slices.SortFunc(page.Events, func(a, b Event) int { return cmp.Compare(a.Sequence, b.Sequence) })
	slices.Sort(page.Missed)
	return page
}

// Selects reports whether an event passes the query's filters by kind, time and destination.
func (q *Query) Selects(e *Event) bool {
	ofInterest := !q.Denied && !q.WouldDeny || q.Denied && e.isDenial() || q.WouldDeny && e.WouldDeny != ""
	return ofInterest && !e.Time.Before(q.Since) && q.To.matchesEvent(e)
}

func (s *subjectState) hasEventsAfter(after uint64) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.journal.latest > after
}

func (s *subjectState) read(q Query, upTo uint64) (found []Event, missed bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	missed = s.journal.notable.lostAny(&q) || !q.Denied && !q.WouldDeny && s.journal.routine.lostAny(&q)
	for _, r := range []*ring{&s.journal.routine, &s.journal.notable} {
		full := len(found) + q.Tail
		for e := range r.newest(q.After) {
			if e.Sequence > upTo || !q.Selects(e) {
				continue
			}
			if len(found) == full {
				missed = true
				break
			}
			found = append(found, *e)
		}
	}
	return found, missed
}
