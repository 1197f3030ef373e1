package events

import (
	"cmp"
	"maps"
	"slices"
)

// pageEvents bounds a page, which all journals share equally.
const pageEvents = 8192

// Query selects events.
type Query struct {
	After   uint64 // the Cursor of an earlier page
	Subject string // empty for all
	Denied  bool   // only denials

	// Tail, unless zero, takes only so many of each subject's latest routine
	// events, and as many of its others.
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
	if q.After > page.Cursor { // from before a restart, and the clock went back
		q.After = 0
	}
	journals := map[string]*journal{}
	if q.Subject == "" {
		journals[""] = &s.strays
		for uid, j := range s.journals.Range {
			journals[uid.(string)] = j.(*journal)
		}
	} else if j := s.find(q.Subject); j != nil {
		journals[q.Subject] = j
	}

	maps.DeleteFunc(journals, func(_ string, j *journal) bool { return !j.hasNews(q.After) })
	if share := max(1, pageEvents/max(1, 2*len(journals))); q.Tail == 0 || q.Tail > share {
		q.Tail = share
	}
	for uid, j := range journals {
		found, missed := j.read(q, page.Cursor)
		if page.Events = append(page.Events, found...); missed {
			page.Missed = append(page.Missed, uid)
		}
	}
	slices.SortFunc(page.Events, func(a, b Event) int { return cmp.Compare(a.Sequence, b.Sequence) })
	slices.Sort(page.Missed)
	return page
}

func (j *journal) hasNews(after uint64) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.latest > after
}

func (j *journal) read(q Query, upTo uint64) (found []Event, missed bool) {
	j.mu.Lock()
	defer j.mu.Unlock()
	missed = j.notable.ring.overwritten > q.After || !q.Denied && j.routine.ring.overwritten > q.After
	for _, r := range []*ring{&j.routine.ring, &j.notable.ring} {
		room := q.Tail
		for e := range r.newest(q.After) {
			if e.Sequence > upTo || q.Denied && e.Allowed {
				continue
			}
			if room--; room < 0 {
				missed = true
				break
			}
			found = append(found, *e)
		}
	}
	return found, missed
}
