package events

import (
	"context"
	"sync/atomic"
)

// Once a queue holds busyLength events, it takes more only from subjects that have fewer
// than fewQueued in it. So one subject's flood delays the others, but does not shut them out.
const (
	busyLength = 256
	maxLength  = 1024
	fewQueued  = 4
)

// queue passes events from Record to a goroutine that does I/O.
type queue chan queuedEvent

type queuedEvent struct {
	Event
	suppressed uint64        // how many of the subject's events were left out just before this one
	backlog    *atomic.Int32 // counts the subject's events in the queue
}

// put reports whether the queue took the event. It never waits.
func (q queue) put(e *Event, suppressed uint64, backlog *atomic.Int32) bool {
	if len(q) >= busyLength && backlog.Load() >= fewQueued {
		return false
	}
	select {
	case q <- queuedEvent{*e, suppressed, backlog}:
		backlog.Add(1)
		return true
	default:
		return false
	}
}

// take waits for an event. It returns false once ctx has ended.
func (q queue) take(ctx context.Context) (queuedEvent, bool) {
	select {
	case e := <-q:
		e.backlog.Add(-1)
		return e, true
	case <-ctx.Done():
		return queuedEvent{}, false
	}
}
