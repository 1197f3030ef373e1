package events

import (
	"iter"
	"sync/atomic"
)

// A ring starts with ownEvents slots, and doubles up to maxEvents while the pod's
// sharedEvents last. So a pod with few subjects keeps more events of each.
const (
	ownEvents    = 8
	maxEvents    = 512
	sharedEvents = 16384
)

// journal is one subject's history. Denials and failures have a ring of their own,
// so that routine events do not overwrite them.
type journal struct {
	latest           uint64 // the Sequence of the last event
	routine, notable ring
	counters         Counters
	uses             uses
}

// journalSink adds events to their subject's journal.
type journalSink struct {
	ringSlots, useSlots pool
}

func (k *journalSink) accept(e Event, subject *subjectState) {
	j := &subject.journal
	j.latest = e.Sequence
	j.counters.count(&e)
	if e.routine() {
		j.routine.add(&e, &k.ringSlots)
	} else {
		j.notable.add(&e, &k.ringSlots)
	}
	if !subject.unknown && e.usedName() {
		remember(&j.uses, &j.uses.names, e.Name, &k.useSlots)
	}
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
	subject := s.find(uid)
	if subject == nil {
		return Counters{}
	}
	subject.mu.Lock()
	defer subject.mu.Unlock()
	return subject.journal.counters
}

// pool counts the slots that all subjects share.
type pool struct {
	size int
	left atomic.Int64
}

// A subject that holds guaranteedSlots gets more only while half of the pool is
// free. So a few floods leave the other half for everybody else.
const guaranteedSlots = 64

func (p *pool) fill(size int) {
	p.size = size
	p.give(size)
}

// take reports whether a subject that has held slots gets n more.
func (p *pool) take(n, held int) bool {
	need := n
	if held >= guaranteedSlots {
		need += p.size / 2
	}
	for {
		left := p.left.Load()
		if left < int64(need) {
			return false
		}
		if p.left.CompareAndSwap(left, left-int64(n)) {
			return true
		}
	}
}

func (p *pool) give(n int) { p.left.Add(int64(n)) }

// ring keeps the latest events.
type ring struct {
	slots       []Event // an unused slot has Sequence zero
	next        int
	overwritten uint64 // the Sequence of the last event to be lost
}

func (r *ring) add(e *Event, shared *pool) {
	if size := len(r.slots); size == 0 {
		r.slots = make([]Event, ownEvents)
	} else if r.slots[r.next].Sequence != 0 && size < maxEvents && shared.take(size, size) {
		larger := make([]Event, 2*size)
		copy(larger[copy(larger, r.slots[r.next:]):], r.slots[:r.next])
		r.slots, r.next = larger, size
	}
	r.overwritten = max(r.overwritten, r.slots[r.next].Sequence)
	r.slots[r.next] = *e
	r.next = (r.next + 1) % len(r.slots)
}

func (r *ring) release(shared *pool) {
	shared.give(max(0, len(r.slots)-ownEvents))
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
