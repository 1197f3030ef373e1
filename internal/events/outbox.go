package events

import (
	"context"
	"sync/atomic"
)

// Once openPlaces are taken, the rest of an outbox is for senders that have
// fewer than fewQueued in it. So a flood delays the others, but does not shut them out.
const (
	openPlaces = 256
	allPlaces  = 1024
	fewQueued  = 4
)

// outbox is a queue between Record and something slow.
type outbox chan letter

type letter struct {
	Event
	suppressed uint64 // how many of the sender's were left out before this one
	from       *sender
}

type sender struct{ queued atomic.Int32 }

func (o outbox) put(e *Event, suppressed uint64, from *sender) bool {
	if len(o) >= openPlaces && from.queued.Load() >= fewQueued {
		return false
	}
	select {
	case o <- letter{*e, suppressed, from}:
		from.queued.Add(1)
		return true
	default:
		return false
	}
}

// take returns false once ctx has ended.
func (o outbox) take(ctx context.Context) (letter, bool) {
	select {
	case l := <-o:
		l.from.queued.Add(-1)
		return l, true
	case <-ctx.Done():
		return letter{}, false
	}
}
