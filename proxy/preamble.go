package proxy

import (
	"errors"
	"io"
	"os"
	"slices"
	"time"

	"fastlet-egress/internal/policy"
)

// Events give these as the rule when the preamble could not be read.
const (
	ruleMalformed  = "malformed"
	ruleIncomplete = "incomplete"
)

// The whole preamble is parsed again after each read. To bound that work, a client
// that needs more than eagerReads reads has to wait dripPause before each further one.
const (
	eagerReads = 32
	dripPause  = 5 * time.Millisecond
)

var (
	errTooSlow  = errors.New("the ClientHello or request head took too long")
	errTooLarge = errors.New("the ClientHello or request head is larger than 64 KiB")
	errCutShort = errors.New("the client stopped within its ClientHello or request head")
)

// preamble is a connection's first bytes.
type preamble struct {
	data      []byte
	reads     int
	large     bool      // data has outgrown one chunk, and counts against the quota of preambles
	forwarded int       // how much of data has gone upstream
	heldSince time.Time // when the oldest byte that is still held arrived
}

// readName is readPreamble, except that a connection which is only here for a vault or
// the chained proxy is never refused for its preamble. The kernel would have let it pass.
func (c *conn) readName(first *preamble) (reading, error) {
	read, err := c.readPreamble(first)
	if r, refused := errors.AsType[*refusal](err); refused && r.rule != ruleLimit && c.judgedByAddress() {
		return reading{stage: settled}, nil
	}
	return read, err
}

// readPreamble reads until the held bytes are to be judged. The reading is settled if no
// later byte can show a name.
func (c *conn) readPreamble(first *preamble) (reading, error) {
	var deadline time.Time
	if first.reads == 0 {
		deadline = time.Now().Add(c.server.timeouts.silence)
	}
	for {
		if err := c.makeRoom(first); err != nil {
			return reading{}, err
		}
		err := c.read(first, deadline)
		late, finished := errors.Is(err, os.ErrDeadlineExceeded), errors.Is(err, io.EOF)
		if err != nil && !late && !finished {
			if c.upstream != nil {
				c.reportAllowed() // the server has been reached, and may have spoken
				c.startFlow()
			}
			return reading{}, err
		}
		if late && first.reads == 1 && !c.allowsNameless(policy.Ordinary) {
			deadline = time.Now().Add(c.extraSilence())
			continue
		}
		if first.reads > 1 {
			c.paceChunk(len(first.data), parseWorkPerKiB)
		}
		read, err := sniff(first.data)
		endlessLine := read.stage == possible && read.protocol == policy.OtherProtocol && len(first.data) >= maxFirstLine
		switch {
		case err != nil:
			return reading{}, &refusal{rule: ruleMalformed, cause: err}
		case read.stage == settled, endlessLine, finished && read.stage != begun:
			read.stage = settled
			return read, nil
		case len(first.data) == maxPreamble:
			return reading{}, &refusal{rule: ruleIncomplete, cause: errTooLarge}
		case finished:
			return reading{}, &refusal{rule: ruleIncomplete, cause: errCutShort}
		case late && read.stage == begun:
			return reading{}, &refusal{rule: ruleIncomplete, cause: errTooSlow}
		}
		wait := c.holdTime(read)
		if late || wait == 0 {
			return read, nil
		}
		deadline = first.heldSince.Add(wait)
		if first.reads > eagerReads {
			time.Sleep(dripPause)
		}
	}
}

// extraSilence is how much longer a client may stay silent if it would be reset without a
// name. Browsers and pools connect ahead of need, to an address that they have looked up.
func (c *conn) extraSilence() time.Duration {
	if c.allowsNameless(policy.Greeting) {
		return c.server.timeouts.leasedSilence
	}
	return c.server.timeouts.slowStarter
}

// holdTime is how long bytes are held in case a name follows. It is longer if the
// connection would be reset without a name.
func (c *conn) holdTime(read reading) time.Duration {
	if read.stage == begun {
		return c.server.timeouts.preamble
	}
	if read.stage == possible && read.preamble == policy.Greeting && read.protocol != policy.HTTP2 {
		return 0 // SSH never shows a name
	}
	needsName := c.earlyError != nil || !c.allowsNameless(read.preamble)
	switch {
	case read.stage == likely && needsName:
		return c.server.timeouts.preamble
	case read.stage == likely || needsName:
		return c.server.timeouts.silence
	}
	return 0
}

// makeRoom charges for a preamble that is about to outgrow one chunk. The first chunk is
// part of relayCost, as the upload borrows no buffer until the preamble has been forwarded.
func (c *conn) makeRoom(first *preamble) error {
	if first.large || len(first.data) < chunkSize {
		return nil
	}
	if err := c.server.preambles.Take(c.uid, 1); err != nil {
		return c.server.turnAway(c.uid, c.server.limits.memory, c.server.preambles.Held(c.uid))
	}
	first.large = true
	first.data = slices.Grow(first.data, maxPreamble-len(first.data))
	return nil
}

func (c *conn) releasePreamble(first *preamble) {
	if first.large {
		c.server.preambles.Release(c.uid, 1)
	}
}

// room is how many bytes the next read may add.
func (p *preamble) room() int {
	if p.large {
		return min(chunkSize, maxPreamble-len(p.data))
	}
	return chunkSize - len(p.data)
}

// read adds to the preamble. It borrows no buffer while it waits.
func (c *conn) read(first *preamble, deadline time.Time) (err error) {
	first.reads++
	tryRead := func(fd uintptr) (done bool) {
		buf := c.server.pools.getBuffer()
		defer c.server.pools.putBuffer(buf)
		var n int
		n, err = readNow(fd, buf[:first.room()])
		if n > 0 && first.forwarded == len(first.data) {
			first.heldSince = time.Now()
		}
		first.data = append(first.data, buf[:n]...)
		return !wouldBlock(err)
	}
	// The deadline is set only for a wait, as the first bytes have often arrived already.
	// Setting it fails only on a closed socket, and then the read fails too.
	var waited bool
	waitErr := c.client.raw.Read(func(fd uintptr) (done bool) {
		done = tryRead(fd)
		if !done && !waited {
			waited = true
			_ = c.client.SetReadDeadline(deadline)
		}
		return done
	})
	if waited {
		_ = c.client.SetReadDeadline(time.Time{})
	}
	if waitErr == nil {
		return err
	}
	if len(first.data) == 0 && errors.Is(waitErr, os.ErrDeadlineExceeded) {
		// If this process was starved of CPU, the client may have spoken in time.
		_ = c.client.raw.Control(func(fd uintptr) { tryRead(fd) })
		if len(first.data) > 0 {
			return nil
		}
	}
	return waitErr
}

// forward sends the held bytes upstream.
func (c *conn) forward(first *preamble) error {
	held := first.data[first.forwarded:]
	if len(held) == 0 {
		return nil
	}
	first.forwarded = len(first.data)
	c.download.use()
	c.count(len(held), 0)
	c.upstream.writing.Store(true)
	if _, err := c.upstream.Write(held); err != nil {
		return err
	}
	c.upstream.writing.Store(false)
	c.server.metrics.sent.Add(float64(len(held)))
	return nil
}
