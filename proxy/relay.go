package proxy

import (
	"errors"
	"io"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// Whether a pump has had any effect yet. One that has not can be abandoned.
const (
	unused int32 = iota
	used
	abandoned
)

// pump moves one direction of a relay, a chunk at a time. It borrows a buffer or
// a pipe only once there are bytes to read, and returns it when they are written.
// (io.Copy would keep its pipe while it waits.)
type pump struct {
	conn     *conn
	from, to *socket
	bytes    prometheus.Counter
	claim    atomic.Int32

	// bulk says that the last chunk was large. Only then does splice beat a copy.
	bulk bool

	// The chunk in hand, in either buf or pipe.
	buf           *buffer
	pipe          *pipe
	size, written int
	err           error

	// end is what the read after the chunk gave, if that was the end of the stream.
	end error
}

func newPump(c *conn, from, to *socket, bytes prometheus.Counter) *pump {
	return &pump{conn: c, from: from, to: to, bytes: bytes}
}

func (p *pump) run() {
	fill, drain := p.fill, p.drain
	for {
		err := p.step(p.from.raw.Read(fill))
		if p.claim.CompareAndSwap(unused, used); p.claim.Load() == abandoned {
			p.release()
			return
		}
		if err != nil {
			p.readEnded(err)
			return
		}
		p.to.writing.Store(true)
		err = p.step(p.to.raw.Write(drain))
		p.bytes.Add(float64(p.written))
		p.release()
		if err != nil {
			p.writeFailed()
			return
		}
		if p.to.writing.Store(false); p.end != nil {
			p.readEnded(p.end)
			return
		}
	}
}

// step returns the error of waiting for a socket, or else that of using it.
func (p *pump) step(waitErr error) error {
	if waitErr != nil {
		return waitErr
	}
	return p.err
}

// fill takes a chunk from fd. It returns false, holding nothing, to wait for one.
func (p *pump) fill(fd uintptr) bool {
	if !p.bulk || !p.fillPipe(fd) {
		p.buf = p.conn.server.buffers.Get().(*buffer)
		if p.size, p.err = receive(fd, p.buf[:]); p.err != nil {
			p.release()
			return !wouldBlock(p.err)
		}
		p.lookAhead(fd)
	}
	p.bulk = p.size >= len(buffer{})
	return true
}

// lookAhead finds out whether a chunk is the last, so that the FIN can go with it
// and the peer is woken once.
func (p *pump) lookAhead(fd uintptr) {
	if p.size == len(p.buf) {
		return
	}
	more, err := receive(fd, p.buf[p.size:])
	if p.size += more; err != nil && !wouldBlock(err) {
		p.end = err
	}
}

// fillPipe leaves it to a plain read to say why there is nothing: splice also
// stops at TCP's urgent mark, for good, where read steps over it.
func (p *pump) fillPipe(fd uintptr) (done bool) {
	if p.pipe = p.conn.server.pipes.get(); p.pipe == nil {
		return false
	}
	if p.size, p.err = splice(fd, p.pipe.in, pipeSize); p.size > 0 {
		return true
	}
	p.release()
	return p.err != nil && !wouldBlock(p.err)
}

// drain writes the chunk to fd. It returns false to wait for room.
func (p *pump) drain(fd uintptr) bool {
	for p.written < p.size {
		var n int
		if p.pipe != nil {
			n, p.err = splice(p.pipe.out, fd, p.size-p.written)
		} else {
			n, p.err = send(fd, p.buf[p.written:p.size], errors.Is(p.end, io.EOF))
		}
		if p.err != nil {
			return !wouldBlock(p.err)
		}
		p.written += n
	}
	return true
}

func (p *pump) release() {
	if p.buf != nil {
		p.conn.server.buffers.Put(p.buf)
	}
	if p.pipe != nil {
		p.conn.server.pipes.put(p.pipe, p.written == p.size)
	}
	p.buf, p.pipe, p.size, p.written = nil, nil, 0, 0
}

// readEnded passes on a half-close as a half-close and a reset as a reset.
func (p *pump) readEnded(err error) {
	p.from.drained.Store(true)
	// The kernel reports a reset once. If a write got that, reads see a plain end.
	if !errors.Is(err, io.EOF) || p.from.writing.Load() && p.from.dead() {
		p.conn.passReset(p.to)
		return
	}
	p.to.closeWrite()
	if p.conn.halvesDone.Add(1) == 2 {
		p.conn.close()
		return
	}
	p.watchHalfClosed()
}

// watchHalfClosed notices a peer that resets or dies after its half-close, when
// nothing reads from it any more. Most relays end before that is worth starting.
func (p *pump) watchHalfClosed() {
	const headStart = 100 * time.Millisecond
	c := p.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ended {
		return
	}
	c.server.workers.Add(1) // endLocked takes this back if it stops the timer
	c.watcher = time.AfterFunc(headStart, func() {
		defer c.server.workers.Done()
		if p.from.awaitFailure() {
			c.passReset(p.to)
		}
	})
}

// writeFailed leaves the reset to the other direction if that is still running:
// a server that answers an upload with an error and hangs up should be heard.
func (p *pump) writeFailed() {
	if p.to.drained.Load() {
		p.conn.passReset(p.from)
		return
	}
	select {
	case <-p.conn.ctx.Done():
	case <-time.After(2 * p.conn.server.timeouts.flush):
		p.conn.reset()
	}
}

// passReset resets the relay because one peer has. A reset discards what is
// still queued for the survivor, so that gets a moment to leave.
func (c *conn) passReset(survivor *socket) {
	const poll = 5 * time.Millisecond
	survivor.set(noDelay) // sends what was held back for a FIN
	for waited := time.Duration(0); waited < c.server.timeouts.flush && survivor.unsent() > 0 && !survivor.dead(); waited += poll {
		time.Sleep(poll)
	}
	c.reset()
}
