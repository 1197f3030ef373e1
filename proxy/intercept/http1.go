package intercept

import (
	"bufio"
	"errors"
	"io"
	"net"
	"net/http"
	"os"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"fastlet-egress/internal/policy"
)

var errUnaskedUpgrade = errors.New("it switched protocols without being asked to")

// http1 serves an HTTP/1 client, one request at a time, over one origin connection at a time.
//
// The goroutine of serve reads from the client and writes to the origin. Each request has a second
// goroutine for its reply. So bodies stream both ways at once, and 100 Continue needs no special path.
type http1 struct {
	*session
	client net.Conn
	in     input
	origin *http1Origin // nil until a request needs it
}

type http1Origin struct {
	tcp  Origin
	conn net.Conn // tcp, or TLS over it
	in   input

	// What the connection was made for.
	name     policy.Name
	preamble policy.Preamble
	verified bool

	reused bool
}

// exchange is a request that has been sent on, and its reply.
type exchange struct {
	*call
	origin *http1Origin
	asked  message // the request as it came; call has what has become of its target and body

	expectsContinue bool

	requestRead, replyRead atomic.Bool
	clientError            atomic.Pointer[Refusal] // why the request's body broke off

	sent     chan struct{} // closed when no more of the request will be sent
	answered chan struct{} // closed once switched is set
	done     chan struct{} // closed once the fields below are set

	switched  bool
	keepAlive bool
	err       error
}

// serve returns an error if the client must not take what it has received for complete.
func (h *http1) serve() error {
	defer h.closeOrigin()
	h.setReadTimeout(idleOriginLimit)
	var last *exchange
	var idle time.Duration
	for {
		// Waiting here while the last reply is still coming notices a client that goes away.
		_, readErr := h.in.Peek(1)
		if last != nil {
			if keepAlive, err := h.finish(last, readErr); !keepAlive {
				return err
			}
		}
		if readErr == nil {
			readErr = skipBlankLines(h.in)
		}
		if errors.Is(readErr, os.ErrDeadlineExceeded) && idle+idleOriginLimit < h.timeouts.idle {
			idle, last = idle+idleOriginLimit, nil
			h.closeOrigin()
			h.setReadTimeout(idleOriginLimit)
			continue
		}
		idle = 0
		if readErr != nil {
			return nil // between requests, any end is an orderly one
		}
		var more bool
		last, more = h.next()
		switch {
		case more:
		case last == nil:
			return nil
		default:
			<-last.done
			return last.err
		}
	}
}

// finish waits for the end of an exchange, once the client has sent more or has stopped.
func (h *http1) finish(x *exchange, readErr error) (keepAlive bool, err error) {
	if readErr == nil {
		<-x.answered
		if x.switched {
			readErr = io.EOF
			if err := stream(x.origin.conn, h.in, func() error { return nil }); err != nil {
				readErr = err
			}
		}
	}
	switch {
	case readErr == nil || x.replyRead.Load():
	case errors.Is(readErr, io.EOF):
		closeWrite(x.origin.conn)
	default:
		_ = x.origin.tcp.Close()
	}
	<-x.done
	return x.keepAlive, x.err
}

// next reads a request and either refuses it or sends it on. more says whether the client may be read further.
func (h *http1) next() (_ *exchange, more bool) {
	c := h.newCall()
	x, err := h.prepare(c)
	if err == nil {
		go h.answer(x)
		return x, h.send(x)
	}
	defer c.release()
	refusal, refused := errors.AsType[*Refusal](err)
	if !refused {
		return nil, false // the client has gone
	}
	c.recordRefusal(refusal)
	closes := refusal.closes || c.length != 0 || x == nil || x.asked.closes
	_, err = h.client.Write(HTTP1Reply(refusal.status, refusal.text, closes, c.method != http.MethodHead))
	h.setReadTimeout(idleOriginLimit)
	return nil, err == nil && !closes
}

// prepare takes a request up to the point where it can be sent.
func (h *http1) prepare(c *call) (x *exchange, err error) {
	if err := c.start(); err != nil {
		return nil, err
	}
	x = &exchange{call: c, sent: make(chan struct{}), answered: make(chan struct{}), done: make(chan struct{})}
	h.setReadTimeout(h.timeouts.head)
	if c.request, x.asked, err = readRequest(h.in, c.chargeLargeHead); err != nil {
		return nil, clientFailed(err)
	}
	_ = h.client.SetReadDeadline(time.Time{})
	x.expectsContinue = strings.EqualFold(c.header.Get("Expect"), "100-continue")
	removeH2C(c.header)
	if err := c.judge(); err != nil {
		return x, err
	}
	if x.origin, err = h.originFor(c); err != nil {
		return x, originFailed(err)
	}
	if !h.secure && c.match != nil && !x.origin.tcp.BelongsToName() {
		c.match = nil // nothing shows that the host is there, so the request goes without the secret
	}
	if x.expectsContinue && c.needsBody() {
		// We need the body before the origin can be asked, so it is for us to ask for it.
		x.expectsContinue = false
		delete(c.header, "Expect")
		if _, err := io.WriteString(h.client, "HTTP/1.1 100 Continue\r\n\r\n"); err != nil {
			return x, err
		}
	}
	return x, h.rewrite(x)
}

// rewrite applies the credentials, and makes the head fit what has become of the request.
func (h *http1) rewrite(x *exchange) error {
	if x.needsBody() {
		h.setReadTimeout(h.timeouts.body)
		defer h.client.SetReadDeadline(time.Time{}) //nolint:errcheck // fails only once closed
	}
	rewritten, err := x.inject()
	if err != nil {
		return err
	}
	if rewritten {
		delete(x.header, "Transfer-Encoding")
		delete(x.header, "Trailer")
		x.header.Set("Content-Length", strconv.FormatInt(x.length, 10))
	}
	x.asked.line = x.method + " " + x.target + " " + x.asked.version
	return nil
}

var errSlowClient = errors.New("the request took too long to arrive")

// clientFailed returns a Refusal if the client is still there to hear it.
func clientFailed(err error) error {
	switch {
	case is[*Refusal](err):
		return err
	case errors.Is(err, os.ErrDeadlineExceeded):
		return &Refusal{status: http.StatusRequestTimeout, text: errSlowClient.Error(), rule: ruleMalformed, closes: true}
	case errors.Is(err, errHeadTooLarge), errors.Is(err, errBadHead):
		return Malformed(err)
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF), is[*net.OpError](err):
		return err
	}
	return Malformed(errors.New("the request's body is malformed"))
}

// originFor returns the open origin connection if it suits the request, and otherwise a new one.
func (h *http1) originFor(c *call) (*http1Origin, error) {
	withSecret := c.match != nil
	if o := h.origin; o != nil && o.name == c.to.Relay.Name && o.preamble == c.to.Relay.Preamble &&
		(o.verified || !withSecret) && o.in.Buffered() == 0 && o.tcp.Idle() {
		o.reused = true
		return o, nil
	}
	h.closeOrigin()
	tcp, err := h.gate.Dial(c.to)
	if err != nil {
		return nil, err
	}
	o := &http1Origin{tcp: tcp, conn: tcp, name: c.to.Relay.Name, preamble: c.to.Relay.Preamble, verified: withSecret || !h.secure || !h.cfg.Insecure}
	if h.secure {
		if o.conn, err = h.handshake(tcp, withSecret, "http/1.1"); err != nil {
			return nil, err
		}
	}
	o.in = newInput(o.conn)
	h.origin = o
	return o, nil
}

func (h *http1) closeOrigin() {
	if h.origin != nil {
		_ = h.origin.tcp.Close()
		h.origin = nil
	}
}

func (h *http1) setReadTimeout(limit time.Duration) {
	_ = h.client.SetReadDeadline(time.Now().Add(limit)) // fails only once closed, and then so does the read
}

// send writes the request to the origin. It reports whether all of it was sent.
func (h *http1) send(x *exchange) bool {
	defer close(x.sent)
	out := borrowWriter(x.origin.conn)
	defer returnWriter(out)
	x.requestRead.Store(x.length == 0)
	x.asked.write(out)
	var err error
	if x.length <= 0 || h.in.Buffered() == 0 {
		err = flush(out) // the body may take a while
	}
	if err == nil && x.length != 0 {
		body := endNotifier{x.body, func() { x.requestRead.Store(true) }}
		err = writeBody(out, body, x.length, func() head {
			trailers := x.asked.trailers()
			removeOverrides(trailers.header)
			return trailers
		})
	}
	if err != nil && !is[writeError](err) {
		// A reset keeps the origin from taking part of a body for all of it. After a
		// write error the origin is left alone, as it may have sent a reply that says why.
		refusal, _ := errors.AsType[*Refusal](clientFailed(err))
		x.clientError.Store(refusal)
		_ = x.origin.tcp.Close()
	}
	return err == nil
}

// answer passes the reply on. It is the exchange's second goroutine.
func (h *http1) answer(x *exchange) {
	defer close(x.done)
	defer x.forget()
	out := borrowWriter(h.client)
	defer returnWriter(out)
	r, err := h.awaitReply(x, out)
	x.switched = err == nil && r.status == http.StatusSwitchingProtocols
	close(x.answered)
	if err != nil {
		h.answerFailure(x, err)
	} else {
		x.recordReply(r.status)
		x.keepAlive, x.err = h.forwardReply(x, r, out)
	}
	if x.switched && x.err == nil {
		closeWrite(h.client) // the client may go on sending
	} else if !x.keepAlive {
		h.setReadTimeout(0)
		_ = x.origin.tcp.Close()
	}
	<-x.sent
	if x.keepAlive {
		h.setReadTimeout(idleOriginLimit)
	}
}

// forget lets go of the request, because the exchange itself is kept until the next one begins.
func (x *exchange) forget() {
	x.release()
	x.call, x.asked = nil, message{}
}

// awaitReply passes informational replies on, and returns the final one.
func (h *http1) awaitReply(x *exchange, out *bufio.Writer) (reply, error) {
	if _, err := x.origin.in.Peek(1); err != nil {
		if x.origin.reused {
			err = staleOriginError{err}
		}
		return reply{}, err
	}
	for {
		r, err := readReply(x.origin.in, x.method, x.chargeLargeHead)
		switch {
		case err != nil:
			return r, err
		case r.status == http.StatusSwitchingProtocols && !x.upgrade:
			return r, errUnaskedUpgrade
		case r.status >= http.StatusOK || r.status == http.StatusSwitchingProtocols:
			return r, x.checkRedactable(r.header, r.length != 0 && r.status >= http.StatusOK)
		}
		x.expectsContinue = x.expectsContinue && r.status != http.StatusContinue
		x.redactHead(&r.head)
		r.write(out)
		if err := flush(out); err != nil {
			return r, err
		}
	}
}

// staleOriginError means that the origin closed a kept-alive connection just as a request was sent on it.
type staleOriginError struct{ error }

func (e staleOriginError) Unwrap() error { return e.error }

func (h *http1) answerFailure(x *exchange, err error) {
	refusal := x.clientError.Load()
	if refusal == nil && (errors.Is(err, net.ErrClosed) || is[writeError](err)) {
		x.err = err // the client has gone, or the connection was cut
		return
	}
	if refusal == nil {
		refusal = originFailed(err)
	}
	x.recordRefusal(refusal)
	if is[staleOriginError](err) && refusal.rule == "" {
		return // clients know a bare close of a kept-alive connection, and try again where that is safe
	}
	_, x.err = h.client.Write(HTTP1Reply(refusal.status, refusal.text, true, x.method != http.MethodHead))
}

func (h *http1) forwardReply(x *exchange, r reply, out *bufio.Writer) (keepAlive bool, err error) {
	// An origin that answers without asking for the body may not expect that body any more,
	// and would take it for another request, which nobody has judged.
	bodyInDoubt := x.expectsContinue && !x.requestRead.Load()
	keepAlive = !x.asked.closes && !bodyInDoubt && !r.closes && r.length != untilClose

	x.replyRead.Store(r.length == 0)
	var body io.Reader = endNotifier{r.body, func() { x.replyRead.Store(!x.switched) }}
	length := r.length
	if x.redactsBodies() && !x.switched && length != 0 {
		body = x.redactBody(body)
		if length > 0 {
			length = h.dropLength(x, r)
			keepAlive = keepAlive && length == chunked
		}
	}
	x.redactHead(&r.head)
	r.write(out)
	if length <= 0 || x.origin.in.Buffered() == 0 {
		err = flush(out) // the body may take a while
	}
	if err == nil && length != 0 {
		err = writeBody(out, body, length, func() head {
			trailers := r.trailers()
			x.redactHead(&trailers)
			return trailers
		})
	}
	x.recordCutOff(err)
	return keepAlive && err == nil, err
}

// dropLength frames a reply whose body may change its length, and returns the new framing.
func (h *http1) dropLength(x *exchange, r reply) int64 {
	delete(r.header, "Content-Length")
	if x.asked.version == "HTTP/1.0" || r.version == "HTTP/1.0" {
		r.header.Set("Connection", "close")
		return untilClose
	}
	r.header.Set("Transfer-Encoding", "chunked")
	return chunked
}
