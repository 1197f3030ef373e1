package proxy

import (
	"sync"
	"sync/atomic"
)

const maxIdleOpeners = 32

// crew runs the openings of connections on goroutines that it uses again. Judging
// and dialling need a deep stack, and growing a new one for each connection would
// cost a twentieth of its CPU time.
type crew struct {
	workers *sync.WaitGroup
	next    chan *conn
	idle    atomic.Int32
}

// open never waits: if no goroutine is idle, it starts one.
func (w *crew) open(c *conn) {
	select {
	case w.next <- c:
	default:
		w.workers.Go(func() { w.work(c) })
	}
}

func (w *crew) work(c *conn) {
	for c != nil {
		c.serve()
		c = nil
		if w.idle.Add(1) <= maxIdleOpeners {
			c = <-w.next
		}
		w.idle.Add(-1)
	}
}

// dismiss ends the idle goroutines. open must not be called after it.
func (w *crew) dismiss() { close(w.next) }
