package events

import (
	"iter"
	"time"

	"fastlet-egress/internal/budget"
)

// A ring starts with ownEvents slots, and doubles up to maxEvents while its subject's
// quota allows. So a pod with few subjects keeps more events of each.
const (
	ownEvents    = 8
	maxEvents    = 512
	sharedEvents = 16384

	// guaranteedEvents is what a subject's rings may grow by even when half of sharedEvents is taken.
	guaranteedEvents = 128

	// extraPerSlot is the room that a slot brings for names, errors and addresses.
	// A ring of larger events keeps fewer of them.
	extraPerSlot = 128
)

var slotCost = budget.Cost{Heap: budget.Bytes(eventBytes + extraPerSlot)}

// ring keeps the latest events.
type ring struct {
	slots       []Event
	next, count int // where the next event goes, and how many are kept
	extraBytes  int // of the events that are kept

	// The Sequence and the Time of the last event to be lost.
	overwritten     uint64
	overwrittenTime time.Time
}

// isDueToGrow is true once in each round, so that a full ring seldom asks its quota.
func (r *ring) isDueToGrow() bool { return r.next == 0 && len(r.slots) < maxEvents }

// grow may be called only when the ring is due to, since the events then lie in order.
func (r *ring) grow(size int) {
	larger := make([]Event, size)
	r.next = copy(larger, r.slots)
	r.slots = larger
}

func (r *ring) add(e *Event) {
	r.extraBytes += e.extraBytes()
	for r.count == len(r.slots) || r.count > 0 && r.extraBytes > len(r.slots)*extraPerSlot {
		oldest := r.at(r.count - 1)
		r.overwritten, r.overwrittenTime = oldest.Sequence, oldest.Time
		r.extraBytes -= oldest.extraBytes()
		*oldest = Event{}
		r.count--
	}
	r.slots[r.next] = *e
	r.next = (r.next + 1) % len(r.slots)
	r.count++
}

// lostAny reports whether events of the time that a query asks about have been overwritten.
func (r *ring) lostAny(q *Query) bool {
	return r.overwritten > q.After && !r.overwrittenTime.Before(q.Since)
}

// at returns the event that has so many newer ones.
func (r *ring) at(age int) *Event { return &r.slots[(r.next-1-age+len(r.slots))%len(r.slots)] }

// newest yields the events after a sequence number, newest first.
func (r *ring) newest(after uint64) iter.Seq[*Event] {
	return func(yield func(*Event) bool) {
		for age := range r.count {
			if e := r.at(age); e.Sequence <= after || !yield(e) {
				return
			}
		}
	}
}
