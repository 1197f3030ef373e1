package proxy

import (
	"errors"
	"io"
	"os"
	"time"

	"fastlet-egress/internal/policy"
)

// What events name as the rule when no policy was asked.
const (
	ruleMalformed  = "malformed"
	ruleIncomplete = "incomplete"
)

// The first bytes are parsed anew after each read, so a client that drips them
// is read from less often.
const (
	eagerReads = 32
	dripPause  = 5 * time.Millisecond
)

var (
	errTooSlow  = errors.New("the ClientHello or request head took too long")
	errTooLarge = errors.New("the ClientHello or request head is larger than 16 KiB")
	errCutShort = errors.New("the client stopped within its ClientHello or request head")
)

// opening is a client's first bytes.
type opening struct {
	data      []byte
	forwarded int       // how much of data has gone out
	heldSince time.Time // when the oldest byte after those arrived
}

// open judges the connection and forwards its first bytes. It returns the name
// that they showed.
//
// Bytes that may or may not grow into an HTTP request go out as nameless, so that
// other protocols are not held up. They are still watched: if a request line
// takes shape, the rest is held until its host has been judged.
func (c *conn) open() (name policy.Name, err error) {
	if c.destination, err = c.server.destination(c.client); err != nil {
		return "", &refusal{rule: policy.ReasonLocal.String(), cause: err}
	}
	if !policy.WebPort(c.destination.Port()) && c.route("").Allowed {
		// The server may speak first. If this fails, a name may yet lead elsewhere.
		c.earlyError = c.connect("")
	}
	var first opening
	deadline := time.Now().Add(c.server.timeouts.silence)
	for reads := 1; ; reads++ {
		err := c.read(&first, deadline)
		late, finished := errors.Is(err, os.ErrDeadlineExceeded), errors.Is(err, io.EOF)
		if err != nil && !late && !finished {
			if c.verdict.Allowed && c.upstream != nil {
				c.reportAllowed() // the server has been reached, and may have spoken
			}
			return "", err
		}
		if late && reads == 1 && !c.route("").Allowed {
			deadline = time.Now().Add(c.server.timeouts.lastCall)
			continue
		}
		name, stage, err := sniff(first.data)
		full := len(first.data) == maxOpening
		switch {
		case err != nil:
			return "", &refusal{rule: ruleMalformed, cause: err}
		case stage == settled, full && stage == possible, finished && stage != begun:
			return name, errors.Join(c.forward(&first, name), c.client.file.SetReadDeadline(time.Time{}))
		case full:
			return "", &refusal{rule: ruleIncomplete, cause: errTooLarge}
		case finished:
			return "", &refusal{rule: ruleIncomplete, cause: errCutShort}
		case late && stage == begun:
			return "", &refusal{rule: ruleIncomplete, cause: errTooSlow}
		}
		if wait := c.patience(stage); !late && wait > 0 {
			if deadline = first.heldSince.Add(wait); reads > eagerReads {
				time.Sleep(dripPause)
			}
			continue
		}
		if err := c.forward(&first, ""); err != nil {
			return "", err
		}
		deadline = time.Time{}
	}
}

// patience is how long bytes are held in the hope of a name. They get longer
// where the alternative is a reset.
func (c *conn) patience(stage stage) time.Duration {
	if stage == begun {
		return c.server.timeouts.opening
	}
	needsName := c.earlyError != nil || !c.route("").Allowed
	switch {
	case stage == likely && needsName:
		return c.server.timeouts.opening
	case stage == likely || needsName:
		return c.server.timeouts.silence
	}
	return 0
}

// read adds to first. It holds no buffer while it waits.
func (c *conn) read(first *opening, deadline time.Time) (err error) {
	if err := c.client.file.SetReadDeadline(deadline); err != nil {
		return err
	}
	try := func(fd uintptr) bool {
		buf := c.server.buffers.Get().(*buffer)
		defer c.server.buffers.Put(buf)
		var n int
		if n, err = receive(fd, buf[:maxOpening-len(first.data)]); n > 0 && first.forwarded == len(first.data) {
			first.heldSince = time.Now()
		}
		first.data = append(first.data, buf[:n]...)
		return !wouldBlock(err)
	}
	waitErr := c.client.raw.Read(try)
	if waitErr == nil {
		return err
	}
	if len(first.data) == 0 && errors.Is(waitErr, os.ErrDeadlineExceeded) {
		// If the process was starved of CPU, the silence may have been ours.
		if _ = c.client.raw.Control(func(fd uintptr) { try(fd) }); len(first.data) > 0 {
			return nil
		}
	}
	return waitErr
}

// forward judges the connection under name and sends what is held.
func (c *conn) forward(first *opening, name policy.Name) error {
	held := first.data[first.forwarded:]
	c.speaking = len(held) > 0
	if err := c.connect(name); err != nil {
		return err
	}
	c.reportAllowed()
	if !c.speaking {
		return nil
	}
	first.forwarded = len(first.data)
	c.download.claim.CompareAndSwap(unused, used)
	c.upstream.writing.Store(true)
	if err := c.upstream.write(held); err != nil {
		return err
	}
	c.upstream.writing.Store(false)
	c.server.metrics.sent.Add(float64(len(held)))
	return nil
}
