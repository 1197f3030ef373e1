package proxy

import (
	"errors"
	"io"
	"os"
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
	errTooLarge = errors.New("the ClientHello or request head is larger than 16 KiB")
	errCutShort = errors.New("the client stopped within its ClientHello or request head")
)

// preamble is a connection's first bytes.
type preamble struct {
	data      []byte
	reads     int
	forwarded int       // how much of data has gone upstream
	heldSince time.Time // when the oldest byte that is still held arrived
}

// readName reads until the held bytes are to be judged. The result is final if no
// later byte can show a name.
func (c *conn) readName(first *preamble) (name policy.Name, final bool, err error) {
	var deadline time.Time
	if first.reads == 0 {
		deadline = time.Now().Add(c.server.timeouts.silence)
	}
	for {
		err := c.read(first, deadline)
		late, finished := errors.Is(err, os.ErrDeadlineExceeded), errors.Is(err, io.EOF)
		if err != nil && !late && !finished {
			if c.upstream != nil {
				c.reportAllowed() // the server has been reached, and may have spoken
			}
			return "", false, err
		}
		if late && first.reads == 1 && !c.route("").Allowed {
			deadline = time.Now().Add(c.server.timeouts.slowStarter)
			continue
		}
		name, stage, err := sniff(first.data)
		full := len(first.data) == maxPreamble
		switch {
		case err != nil:
			return "", false, &refusal{rule: ruleMalformed, cause: err}
		case stage == settled, full && stage == possible, finished && stage != begun:
			return name, true, nil
		case full:
			return "", false, &refusal{rule: ruleIncomplete, cause: errTooLarge}
		case finished:
			return "", false, &refusal{rule: ruleIncomplete, cause: errCutShort}
		case late && stage == begun:
			return "", false, &refusal{rule: ruleIncomplete, cause: errTooSlow}
		}
		wait := c.holdTime(stage)
		if late || wait == 0 {
			return "", false, nil
		}
		deadline = first.heldSince.Add(wait)
		if first.reads > eagerReads {
			time.Sleep(dripPause)
		}
	}
}

// holdTime is how long bytes are held in case a name follows. It is longer if the
// connection would be reset without a name.
func (c *conn) holdTime(stage stage) time.Duration {
	if stage == begun {
		return c.server.timeouts.preamble
	}
	needsName := c.earlyError != nil || !c.route("").Allowed
	switch {
	case stage == likely && needsName:
		return c.server.timeouts.preamble
	case stage == likely || needsName:
		return c.server.timeouts.silence
	}
	return 0
}

// read adds to the preamble. It borrows no buffer while it waits.
func (c *conn) read(first *preamble, deadline time.Time) (err error) {
	first.reads++
	tryRead := func(fd uintptr) (done bool) {
		buf := c.server.pools.getBuffer()
		defer c.server.pools.putBuffer(buf)
		var n int
		n, err = readNow(fd, buf[:maxPreamble-len(first.data)])
		if n > 0 && first.forwarded == len(first.data) {
			first.heldSince = time.Now()
		}
		first.data = append(first.data, buf[:n]...)
		return !wouldBlock(err)
	}
	// Setting a deadline fails only on a closed socket, and then the read fails too.
	_ = c.client.SetReadDeadline(deadline)
	waitErr := c.client.raw.Read(tryRead)
	_ = c.client.SetReadDeadline(time.Time{})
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
	c.upstream.writing.Store(true)
	if _, err := c.upstream.Write(held); err != nil {
		return err
	}
	c.upstream.writing.Store(false)
	c.server.metrics.sent.Add(float64(len(held)))
	return nil
}
