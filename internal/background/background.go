// Package background holds the small pieces that long-running goroutines are made of.
package background

import (
	"context"
	"sync"
	"time"
)

// Run runs the tasks side by side, and returns when all have returned.
func Run(ctx context.Context, tasks ...func(context.Context)) {
	var running sync.WaitGroup
	for _, task := range tasks {
		running.Go(func() { task(ctx) })
	}
	running.Wait()
}

// Every calls do after each period until ctx ends.
func Every(ctx context.Context, period time.Duration, do func()) {
	for Sleep(ctx, period) {
		do()
	}
}

// Sleep waits, and reports false if ctx ended meanwhile.
func Sleep(ctx context.Context, span time.Duration) bool {
	select {
	case <-ctx.Done():
	case <-time.After(span):
	}
	return ctx.Err() == nil
}

// Wakeup lets any number of goroutines tell the one that receives from it that there is work.
type Wakeup chan struct{}

// NewWakeup returns a Wakeup with no notification pending.
func NewWakeup() Wakeup { return make(Wakeup, 1) }

// Notify never waits. Notifications that come before the receiver looks count as one.
func (w Wakeup) Notify() {
	select {
	case w <- struct{}{}:
	default:
	}
}
