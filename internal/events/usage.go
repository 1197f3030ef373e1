package events

import (
	"maps"
	"net/netip"
	"slices"

	"fastlet-egress/internal/policy"
)

// A subject's history may always hold ownUses entries, and up to MaxUses while
// the pod's sharedUses last.
const (
	ownUses    = 32
	MaxUses    = 1024
	sharedUses = 32768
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
	Overflowed bool // the subject used more than the history holds
}

type uses struct {
	names      map[policy.Name]struct{}
	dials      map[Dial]struct{}
	overflowed bool
}

func (u *uses) len() int { return len(u.names) + len(u.dials) }

// usedName reports whether the subject got an answer or a connection for the name.
func (e *Event) usedName() bool {
	switch {
	case !e.Allowed || e.Error != "" || e.Name == "":
		return false
	case e.Kind == Connection || len(e.Addrs) > 0:
		return true
	}
	// These answers hold no address, and a client that asks cannot do without them.
	return e.Records > 0 && (e.Type == "SRV" || e.Type == "TXT" || e.Type == "MX")
}

func remember[K comparable](u *uses, set *map[K]struct{}, key K, shared *pool) {
	if _, known := (*set)[key]; known {
		return
	}
	if held := u.len(); held >= MaxUses || held >= ownUses && !shared.take(1, held) {
		u.overflowed = true
		return
	}
	if *set == nil {
		*set = map[K]struct{}{}
	}
	(*set)[key] = struct{}{}
}

func (u *uses) release(shared *pool) {
	shared.give(max(0, u.len()-ownUses))
	*u = uses{}
}

// Dialled adds a destination to a subject's history. The kernel passes such
// flows by itself, so they cause no event.
func (s *Stream) Dialled(uid string, dial Dial) {
	subject := s.stateOf(uid)
	subject.mu.Lock()
	defer subject.mu.Unlock()
	if used := &subject.journal.uses; !subject.forgotten && !subject.unknown {
		remember(used, &used.dials, dial, &s.journals.useSlots)
	}
}

// Usage returns a subject's history.
func (s *Stream) Usage(uid string) Usage {
	subject := s.find(uid)
	if subject == nil {
		return Usage{}
	}
	subject.mu.Lock()
	defer subject.mu.Unlock()
	used := &subject.journal.uses
	return Usage{Names: slices.Collect(maps.Keys(used.names)), Dials: slices.Collect(maps.Keys(used.dials)), Overflowed: used.overflowed}
}
