package events

import (
	"hash/maphash"
	"strings"
	"sync/atomic"
	"time"

	"fastlet-egress/internal/policy"
)

// novelty says how much an event adds to what the log has shown of its subject.
type novelty int

const (
	newDomain novelty = iota // the first for the last two labels of its name or, without a name, for its address
	newTarget                // the first for its name, address and port
	repeat
	novelties
)

const (
	// sightingPeriod is how often everything becomes new again. So each period's
	// part of the log shows every target that was in use, however often it repeats.
	sightingPeriod = 10 * time.Minute

	// The table has room for the hashes of about 16,000 lines. When the log writes more
	// in one period, the oldest targets count as new again, which loses no line.
	sightingSets, sightingsPerSet = 4096, 8
	sightingBytes                 = sightingSets * sightingsPerSet * 4
)

// sightings remembers hashes of what has been logged, for all subjects. It needs no lock: two
// writers of one set can only make it forget. The seed keeps a sandbox from choosing a hash.
type sightings struct {
	seed maphash.Seed
	sets [sightingSets][sightingsPerSet]atomic.Uint32
}

// sighting is an event's two hashes.
type sighting struct{ domain, target uint64 }

type sightingKey struct {
	subject, rule, protocol string
	kind                    Kind
	name                    policy.Name
	addr                    [16]byte
	period                  int32
	port                    uint16
	verdict                 verdict
	failed, noAddress       bool
}

// look tells how new an event is, which came at this time since the start. The record type of a lookup and
// the path of a request do not count, because a sandbox can vary them without end.
func (s *sightings) look(e *Event, at time.Duration) (sighting, novelty) {
	key := sightingKey{
		subject: e.Subject, rule: e.loggedRule(), protocol: e.Protocol, kind: e.Kind, name: e.Name,
		addr: e.Destination.Addr().As16(), port: e.Destination.Port(), period: int32(at / sightingPeriod), verdict: e.verdict(),
		failed: e.Error != "", noAddress: e.foundNoAddress(),
	}
	found := sighting{target: maphash.Comparable(s.seed, key)}
	if s.has(found.target) {
		return found, repeat
	}
	domain := sightingKey{subject: key.subject, kind: key.kind, name: lastTwoLabels(e.Name), period: key.period, verdict: key.verdict, noAddress: key.noAddress}
	if e.Name == "" {
		domain.addr = key.addr
	}
	found.domain = maphash.Comparable(s.seed, domain)
	if s.has(found.domain) {
		return found, newTarget
	}
	return found, newDomain
}

// foundNoAddress reports whether the event is an allowed lookup that leads nowhere.
func (e *Event) foundNoAddress() bool { return e.Kind == Lookup && e.Allowed && len(e.Addrs) == 0 }

// note is for an event that will be written. One that is left out stays new.
func (s *sightings) note(found sighting, n novelty) {
	if n == newDomain {
		s.add(found.domain)
	}
	if n != repeat {
		s.add(found.target)
	}
}

func (s *sightings) has(hash uint64) bool {
	set, tag := s.place(hash)
	for i := range set {
		if set[i].Load() == tag {
			return true
		}
	}
	return false
}

// add pushes the oldest hash out of its set.
func (s *sightings) add(hash uint64) {
	set, tag := s.place(hash)
	for i := range set {
		tag = set[i].Swap(tag)
	}
}

func (s *sightings) place(hash uint64) (set *[sightingsPerSet]atomic.Uint32, tag uint32) {
	return &s.sets[hash%sightingSets], uint32(hash>>32) | 1 // zero is an empty slot
}

func lastTwoLabels(name policy.Name) policy.Name {
	lastDot := max(strings.LastIndexByte(string(name), '.'), 0)
	return name[strings.LastIndexByte(string(name[:lastDot]), '.')+1:]
}
