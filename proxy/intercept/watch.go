package intercept

import (
	"cmp"
	"errors"
	"io"
	"sync"
	"time"
)

// watchDelay is how late, at most, the proxy begins to notice that a client has gone away.
const watchDelay = 200 * time.Millisecond

// clientWatch starts an exchange's second goroutine only if the exchange lasts. A quick exchange is
// spared the goroutine and the wake-ups. It does not even move the timer, which would wake a thread too.
type clientWatch struct {
	mu      sync.Mutex // guards the fields below, and http1.deadline while waiting is set
	timer   *time.Timer
	armed   bool
	waiting *exchange // has no second goroutine yet
}

// watchLater runs followClient within watchDelay, unless cancelWatch comes first.
func (h *http1) watchLater(x *exchange) {
	w := &h.watch
	w.mu.Lock()
	defer w.mu.Unlock()
	switch {
	case w.timer == nil:
		w.timer = time.AfterFunc(watchDelay, h.startWatch)
	case !w.armed:
		w.timer.Reset(watchDelay)
	}
	w.waiting, w.armed = x, true
}

func (h *http1) startWatch() {
	w := &h.watch
	w.mu.Lock()
	defer w.mu.Unlock()
	if x := w.waiting; x != nil {
		h.setDeadline(time.Time{})
		x.following.Go(func() { h.followClient(x) })
	}
	w.waiting, w.armed = nil, false
}

// cancelWatch reports whether it came in time.
func (h *http1) cancelWatch() (cancelled bool) {
	w := &h.watch
	w.mu.Lock()
	defer w.mu.Unlock()
	cancelled, w.waiting = w.waiting != nil, nil
	return cancelled
}

// followClient reads from a client whose request has been sent, while the reply is still coming. It passes
// the client's end on to the origin, and after a switch of protocols the client's bytes too.
func (h *http1) followClient(x *exchange) {
	_, err := h.in.Peek(1)
	if err == nil && x.upgrade && <-x.switches {
		err = cmp.Or(stream(x.origin.conn, h.in, func() error { return nil }), io.EOF)
	}
	switch {
	case err == nil || x.replyRead.Load():
	case errors.Is(err, io.EOF):
		x.clientEnded.Store(true)
		closeWrite(x.origin.conn)
	default:
		_ = x.origin.tcp.Close()
	}
}
