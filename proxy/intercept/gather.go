package intercept

import (
	"sync"
	"sync/atomic"
	"time"
)

const (
	// gatherSize is three TLS records, which the kernel can carry as one packet.
	gatherSize = 3 * (bufferSize + recordOverhead)

	recordOverhead = 256

	// gatherDelay is the longest that a write waits for the next one.
	gatherDelay = 2 * time.Millisecond
)

var gatherBuffers = sync.Pool{New: func() any { return new([gatherSize]byte) }}

// gatherer joins writes to the client. crypto/tls writes each record by itself, and net/http each
// HTTP/2 frame, but a packet costs far more than its bytes do. Writes go straight through unless
// hold has announced more. The buffer is borrowed, and charged, only while it has bytes.
type gatherer struct {
	Conn
	gate Gate

	// writing guards the fields below, and is held while a write waits for the client.
	writing sync.Mutex
	buf     *[gatherSize]byte
	held    []byte // the part of buf that has yet to be written
	timer   *time.Timer
	err     error // of a write whose caller had returned already

	toHold atomic.Int32 // how many of the next writes may wait
}

// hold lets the next writes wait, for at most gatherDelay, for the one that follows them.
func (g *gatherer) hold(writes int32) { g.toHold.Store(writes) }

func (g *gatherer) Write(p []byte) (int, error) {
	g.writing.Lock()
	defer g.writing.Unlock()
	mayWait := g.toHold.Load() > 0 && g.toHold.Add(-1) >= 0
	if len(g.held)+len(p) > gatherSize {
		g.writeHeld()
	}
	if g.err != nil {
		return 0, g.err
	}
	if g.buf == nil && (!mayWait || len(p) > gatherSize || !g.borrow()) {
		return g.Conn.Write(p)
	}
	g.held = append(g.held, p...)
	if !mayWait || gatherSize-len(g.held) < bufferSize {
		g.writeHeld()
	}
	return len(p), g.err
}

// borrow needs writing.
func (g *gatherer) borrow() bool {
	if !g.gate.ChargeIfSpare(gatherSize) {
		return false
	}
	g.buf = gatherBuffers.Get().(*[gatherSize]byte)
	g.held = g.buf[:0]
	if g.timer == nil {
		g.timer = time.AfterFunc(gatherDelay, g.flush)
	} else {
		g.timer.Reset(gatherDelay)
	}
	return true
}

// writeHeld needs writing.
func (g *gatherer) writeHeld() {
	if g.buf == nil {
		return
	}
	g.timer.Stop()
	_, g.err = g.Conn.Write(g.held)
	gatherBuffers.Put(g.buf)
	g.buf, g.held = nil, nil
	g.gate.Release(gatherSize)
}

// flush writes what waits. If that fails, so does the next write.
func (g *gatherer) flush() {
	g.writing.Lock()
	defer g.writing.Unlock()
	g.toHold.Store(0)
	g.writeHeld()
}

func (g *gatherer) CloseWrite() error {
	g.flush()
	return g.Conn.CloseWrite()
}

// Close does not wait for a write that is under way, because it has to end that write.
func (g *gatherer) Close() error {
	if g.writing.TryLock() {
		g.writeHeld()
		g.writing.Unlock()
	}
	return g.Conn.Close()
}
