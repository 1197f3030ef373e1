package proxy

import (
	"errors"
	"io"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"fastlet-egress/internal/budget"
)

// direction is one half of a relay: the upload from the client, or the download to it.
type direction struct {
	pump
	tuner *tuner
	conn  *conn
	state atomic.Int32
}

// The states of a direction. The download starts as soon as there is an upstream.
// While it is unused, a name that arrives late can still choose another upstream.
const (
	unused int32 = iota
	used
	abandoned
)

func (c *conn) startUpload() { c.startDirection(c.client, c.upstream, c.server.metrics.sent) }

func (c *conn) startDownload() {
	c.download = c.startDirection(c.upstream, c.client, c.server.metrics.received)
}

func (c *conn) startDirection(from, to *socket, bytes prometheus.Counter) *direction {
	d := &direction{
		conn:  c,
		pump:  pump{from: from, to: to, pools: &c.server.pools, bytes: bytes},
		tuner: c.newTuner(from, to),
	}
	c.server.workers.Go(d.run)
	return d
}

// use keeps the direction from being abandoned. It returns false if that has happened already.
func (d *direction) use() bool {
	d.state.CompareAndSwap(unused, used)
	return d.state.Load() == used
}

// abandon makes the direction end without any effect. It returns false if it is too late for that.
func (d *direction) abandon() bool { return d.state.CompareAndSwap(unused, abandoned) }

func (d *direction) run() {
	for {
		d.maySplice = d.to.largeWrites.Load() && d.to.tunnel == nil
		err := d.read()
		if !d.use() {
			d.release()
			return
		}
		if err != nil {
			d.readEnded(err)
			return
		}
		d.tuner.moved(budget.Bytes(d.size))
		d.conn.paceChunk(d.size, relayWorkPerKiB)
		d.count()
		if err := d.write(); err != nil {
			d.writeFailed()
			return
		}
	}
}

func (d *direction) count() {
	if d.from == d.conn.client {
		d.conn.count(d.size, 0)
	} else {
		d.conn.count(0, d.size)
	}
}

// readEnded passes on a half-close as a half-close and a reset as a reset.
func (d *direction) readEnded(err error) {
	d.from.drained.Store(true)
	// The kernel reports a reset only once. If a write got that error, a read sees a normal end.
	if !errors.Is(err, io.EOF) || d.from.writing.Load() && d.from.dead() {
		d.conn.passReset(d.to)
		return
	}
	d.conn.halvesClosed.Add(1)
	d.to.closeWrite()

	// The relay stays open, and so charged, until the kernel has finished with both sockets. Bytes
	// that wait for a slow reader would otherwise linger in a closed socket that nobody counts.
	d.from.awaitEnd()
	if d.conn.halvesClosed.Load() < 2 && d.from.hasFailed() {
		d.conn.passReset(d.to)
		return
	}
	if d.conn.socketsEnded.Add(1) == 2 {
		d.conn.close()
	}
}

// writeFailed leaves the reset to the other direction if that is still running. A
// server may answer an upload with an error and hang up, and the client should get that answer.
func (d *direction) writeFailed() {
	if d.to.drained.Load() {
		d.conn.passReset(d.from)
		return
	}
	select {
	case <-d.conn.ctx.Done():
	case <-time.After(2 * d.conn.server.timeouts.flush):
		d.conn.reset()
	}
}

// passReset resets the relay because one peer has. A reset discards the bytes that
// are still queued for the other peer, so they get a moment to leave first.
func (c *conn) passReset(survivor *socket) {
	const poll = 5 * time.Millisecond
	for waited := time.Duration(0); waited < c.server.timeouts.flush && survivor.unsent() > 0 && !survivor.dead(); waited += poll {
		time.Sleep(poll)
	}
	c.reset()
}
