package events

import (
	"maps"
	"net/netip"
	"slices"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/policy"
)

// A subject's history may always take ownUseBytes, and grows to MaxUses entries while its quota allows.
const (
	MaxUses        = 1024
	ownUseBytes    = 4 << 10
	sharedUseBytes = 6 << 20

	// useOverhead is what a map spends on one entry.
	useOverhead = 64
)

// Dial is a destination that a subject reached by its address, with no lookup.
type Dial struct {
	Addr netip.Addr
	Port uint16 // zero for anything but TCP, which is all that a rule can narrow
}

// Usage is what a subject has used, in no order.
type Usage struct {
	Names      []policy.Name
	Dials      []Dial
	Flows      []Flow
	Overflowed bool // the subject used more than the history holds
}

type uses struct {
	names      map[policy.Name]struct{}
	dials      map[Dial]struct{}
	bytes      int
	overflowed bool
}

func (u *uses) len() int { return len(u.names) + len(u.dials) }

// usedName reports whether the subject got an answer or a connection for the name.
func (e *Event) usedName() bool {
	switch {
	case !e.Allowed || e.Error != "" || e.Name == "":
		return false
	case e.Kind == Connection || e.Kind == Request || len(e.Addrs) > 0:
		return true
	}
	// These answers hold no address, and a client that asks cannot do without them.
	return e.Records > 0 && (e.Type == "SRV" || e.Type == "TXT" || e.Type == "MX")
}

// remember adds a key, whose text has so many bytes, to one of the subject's sets. It needs subject.mu.
func remember[K comparable](quota *budget.Quota, subject *subjectState, set *map[K]struct{}, key K, textBytes int) {
	if _, known := (*set)[key]; known {
		return
	}
	used, size := &subject.journal.uses, useOverhead+textBytes
	if used.bytes+size <= ownUseBytes {
		quota.Force(subject.uid, size)
	} else if used.len() >= MaxUses || quota.Take(subject.uid, size) != nil {
		used.overflowed = true
		return
	}
	used.bytes += size
	if *set == nil {
		*set = map[K]struct{}{}
	}
	(*set)[key] = struct{}{}
}

// Dialled adds a destination to a subject's history. The kernel passes such
// flows by itself, so they cause no event.
func (s *Stream) Dialled(uid string, dial Dial) {
	subject := s.stateOf(uid)
	subject.mu.Lock()
	defer subject.mu.Unlock()
	if !subject.forgotten && subject.uid != "" {
		remember(s.journals.useBytes, subject, &subject.journal.uses.dials, dial, 0)
	}
}

// Usage returns a subject's history.
func (s *Stream) Usage(uid string) Usage {
	subject := s.find(uid)
	if subject == nil {
		return Usage{}
	}
	s.readMeters(subject)
	subject.mu.Lock()
	defer subject.mu.Unlock()
	used := &subject.journal.uses
	flows := slices.DeleteFunc(subject.flows.appendRecords(nil, uid, FlowQuery{}), func(f Flow) bool { return subject.flows.records[f.Target].ofEarlierLife })
	return Usage{
		Names: slices.Collect(maps.Keys(used.names)), Dials: slices.Collect(maps.Keys(used.dials)), Flows: flows,
		Overflowed: used.overflowed || !subject.flows.lastEviction.IsZero(),
	}
}
