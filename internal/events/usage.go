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

// Dial is a destination that a subject reached without a name's help.
type Dial struct {
	Addr netip.Addr
	Port uint16 // zero for anything but TCP, which is all that a rule can narrow
}

// Usage is what a subject has used, in no order.
type Usage struct {
	Names      []policy.Name
	Dials      []Dial
	Overflowed bool // there was more
}

type uses struct {
	names      map[policy.Name]struct{}
	dials      map[Dial]struct{}
	overflowed bool
}

func (u *uses) len() int { return len(u.names) + len(u.dials) }

func (u *uses) note(e *Event, room *budget) {
	if e.usedName() {
		remember(u, &u.names, e.Name, room)
	}
}

// usedName reports whether the name led somewhere.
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

func remember[K comparable](u *uses, set *map[K]struct{}, key K, room *budget) {
	if _, known := (*set)[key]; known {
		return
	}
	if held := u.len(); held >= MaxUses || held >= ownUses && !room.take(1, held) {
		u.overflowed = true
		return
	}
	if *set == nil {
		*set = map[K]struct{}{}
	}
	(*set)[key] = struct{}{}
}

func (u *uses) release(room *budget) {
	room.give(max(0, u.len()-ownUses))
	*u = uses{}
}

// Dialled adds to a subject's history what no event tells: the kernel passes such flows unseen.
func (s *Stream) Dialled(uid string, dial Dial) {
	j := s.journal(uid)
	j.mu.Lock()
	defer j.mu.Unlock()
	if !j.closed && j != &s.strays {
		remember(&j.uses, &j.uses.dials, dial, &s.useRoom)
	}
}

// Usage returns a subject's history.
func (s *Stream) Usage(uid string) Usage {
	j := s.find(uid)
	if j == nil {
		return Usage{}
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	return Usage{
		Names: slices.Collect(maps.Keys(j.uses.names)), Dials: slices.Collect(maps.Keys(j.uses.dials)), Overflowed: j.uses.overflowed,
	}
}
