package events

import (
	"iter"
	"sync"
	"sync/atomic"
)

// A ring starts at ownEvents and doubles up to maxEvents while the pod's
// sharedEvents last. So a few subjects have long memories, and thousands short ones.
const (
	ownEvents    = 8
	maxEvents    = 512
	sharedEvents = 16384
)

// journal is all that the stream keeps about one subject.
type journal struct {
	mu               sync.Mutex
	closed           bool
	latest           uint64 // the last Sequence
	routine, notable lane
	counters         Counters
	uses             uses
	alerts           sender
}

// lane keeps denials and failures apart from the routine that would bury them.
type lane struct {
	ring ring
	log  logShare
}

func (j *journal) lane(e *Event) *lane {
	if e.routine() {
		return &j.routine
	}
	return &j.notable
}

// Counters count a subject's events since it was bound, or since the process started.
type Counters struct {
	Lookups           uint64 `json:"lookups"`
	DeniedLookups     uint64 `json:"deniedLookups"`
	Connections       uint64 `json:"connections"` // through the proxy
	DeniedConnections uint64 `json:"deniedConnections"`
	DropsSeen         uint64 `json:"dropsSeen"` // samples, so fewer than the kernel dropped
}

func (c *Counters) count(e *Event) {
	var denied uint64
	if !e.Allowed {
		denied = 1
	}
	switch e.Kind {
	case Lookup:
		c.Lookups++
		c.DeniedLookups += denied
	case Connection:
		c.Connections++
		c.DeniedConnections += denied
	case Packet:
		c.DropsSeen++
	}
}

// Counters returns a subject's counters.
func (s *Stream) Counters(uid string) Counters {
	j := s.find(uid)
	if j == nil {
		return Counters{}
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.counters
}

// budget is room that all subjects draw on.
type budget struct {
	size int
	left atomic.Int64
}

// modest is how much a subject may hold and still draw on the second half of a
// budget. That half is what a few floods leave for everybody else.
const modest = 64

func (b *budget) fill(size int) {
	b.size = size
	b.give(size)
}

// take is for a subject that holds so much already.
func (b *budget) take(n, held int) bool {
	need := n
	if held >= modest {
		need += b.size / 2
	}
	for {
		left := b.left.Load()
		if left < int64(need) {
			return false
		}
		if b.left.CompareAndSwap(left, left-int64(n)) {
			return true
		}
	}
}

func (b *budget) give(n int) { b.left.Add(int64(n)) }

type ring struct {
	slots       []Event // an unused one has no Sequence
	next        int
	overwritten uint64 // the Sequence of the last event to be lost
}

func (r *ring) add(e *Event, room *budget) {
	if size := len(r.slots); size == 0 {
		r.slots = make([]Event, ownEvents)
	} else if r.slots[r.next].Sequence != 0 && size < maxEvents && room.take(size, size) {
		larger := make([]Event, 2*size)
		copy(larger[copy(larger, r.slots[r.next:]):], r.slots[:r.next])
		r.slots, r.next = larger, size
	}
	r.overwritten = max(r.overwritten, r.slots[r.next].Sequence)
	r.slots[r.next] = *e
	r.next = (r.next + 1) % len(r.slots)
}

func (r *ring) release(room *budget) {
	room.give(max(0, len(r.slots)-ownEvents))
	*r = ring{}
}

// newest yields the events after a sequence number, newest first.
func (r *ring) newest(after uint64) iter.Seq[*Event] {
	return func(yield func(*Event) bool) {
		for age := range r.slots {
			if e := &r.slots[(r.next-1-age+len(r.slots))%len(r.slots)]; e.Sequence <= after || !yield(e) {
				return
			}
		}
	}
}
