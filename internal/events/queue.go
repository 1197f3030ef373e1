package events

import (
	"context"

	"fastlet-egress/internal/budget"
)

// queueBytes bounds the events in a queue. A subject may fill half of it, so one
// subject's flood delays the others, but does not shut them out.
const queueBytes = 256 << 10

// queue passes events from Record to a goroutine that does I/O.
type queue struct {
	events chan queuedEvent
	quota  *budget.Quota // in bytes
}

type queuedEvent struct {
	Event
	suppressed uint64 // how many of the subject's events were left out just before this one
}

// newQueue pays for a full queue at once, so that large journals never silence the log or the webhook.
func newQueue(memory *budget.Account) queue {
	memory.Force(budget.Cost{Heap: 2 * queueBytes}) // the channel, and the texts of its events
	return queue{
		events: make(chan queuedEvent, queueBytes/eventBytes),
		quota:  budget.NewQuota(budget.Limits{Total: queueBytes, Guaranteed: 4 << 10, Minimum: 2 << 10}),
	}
}

// put reports whether the queue took the event. It never waits.
func (q queue) put(e *Event, suppressed uint64) bool {
	if q.quota.Take(e.Subject, eventBytes+e.extraBytes()) != nil {
		return false
	}
	q.events <- queuedEvent{*e, suppressed} // the quota runs out before the channel is full
	return true
}

// take waits for an event. It returns false once ctx has ended.
func (q queue) take(ctx context.Context) (queuedEvent, bool) {
	select {
	case e := <-q.events:
		q.quota.Release(e.Subject, eventBytes+e.extraBytes())
		return e, true
	case <-ctx.Done():
		return queuedEvent{}, false
	}
}
