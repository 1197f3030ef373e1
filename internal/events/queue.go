package events

import (
	"context"

	"fastlet-egress/internal/budget"
)

// queue passes events from Record to a goroutine that does I/O, in their order. Its room is
// divided into lanes, so that one sort of event cannot keep out another. A subject may
// fill half of a lane, so one subject's flood delays the others, but does not shut them out.
type queue struct {
	events chan queuedEvent
	lanes  []*budget.Quota // in bytes
}

type queuedEvent struct {
	Event
	lane int

	// These fields are for the log.
	identity *Identity
	leftOut  leftOut // of the subject's events before this one
}

// newQueue pays for a full queue at once, so that large journals never silence the log or the webhook.
func newQueue(memory *budget.Account, laneBytes ...int) queue {
	var q queue
	total := 0
	for _, size := range laneBytes {
		total += size
		q.lanes = append(q.lanes, budget.NewQuota(budget.Limits{Total: size, Guaranteed: 4 << 10, Minimum: 2 << 10}))
	}
	memory.Force(budget.Cost{Heap: budget.Bytes(2 * total)}) // the channel, and the texts of its events
	q.events = make(chan queuedEvent, total/eventBytes)
	return q
}

// put reports whether the event's lane had room for it. It never waits.
func (q queue) put(e *queuedEvent) bool {
	if q.lanes[e.lane].Take(e.Subject, eventBytes+e.extraBytes()) != nil {
		return false
	}
	q.events <- *e // the lanes run out before the channel is full
	return true
}

// take waits for an event. It returns false once ctx has ended.
func (q queue) take(ctx context.Context) (queuedEvent, bool) {
	select {
	case e := <-q.events:
		q.lanes[e.lane].Release(e.Subject, eventBytes+e.extraBytes())
		return e, true
	case <-ctx.Done():
		return queuedEvent{}, false
	}
}
