package intercept

import (
	"errors"
	"io"
	"net"
	"net/http"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"fastlet-egress/internal/policy"
)

// http1 serves an HTTP/1 client, one request at a time, over one origin connection at a time.
//
// The goroutine of serve reads each request's head and passes its reply on. A second goroutine sends a
// body that has yet to arrive, and follows the client (watch.go). So bodies stream both ways at once, and
// 100 Continue needs no special path. That goroutine ends with its exchange.
type http1 struct {
	*session
	client   net.Conn
	in       input
	origin   *http1Origin // nil until a request needs it
	deadline time.Time    // for reading from the client
	watch    clientWatch
}

type http1Origin struct {
	tcp  *originConn
	conn net.Conn // tcp, or TLS over it
	in   input

	// What the connection was made for.
	name     policy.Name
	preamble policy.Preamble
	verified bool

	reused        bool
	authenticated bool // a request has tied it to a user, so no other client may have it
}

// exchange is a request that has been sent on, and its reply.
type exchange struct {
	*call
	origin *http1Origin
	asked  message // the request as it came; call has what has become of its target and body

	expectsContinue bool
	onSpare         bool // an earlier client has left the origin connection, and this request has taken it

	requestRead, replyRead atomic.Bool
	clientEnded            atomic.Bool             // its FIN has been passed on
	clientError            atomic.Pointer[Refusal] // why the request's body broke off

	sending, following sync.WaitGroup // both count the second goroutine, if there is one
	sent               bool           // all of the request; it may be read once sending is done
	switches           chan bool      // if the request asks for an upgrade, gets whether the origin has agreed
	switched           bool
}

// serve returns an error if the client must not take what it has received for complete.
func (h *http1) serve() error {
	defer h.closeOrigin()
	for h.awaitRequest() {
		if keepAlive, err := h.serveRequest(); !keepAlive {
			return err
		}
	}
	h.leaveOrigin()
	return nil // between requests, any end is an orderly one
}

// awaitRequest returns true at the first byte of a request. It closes the origin connection when that has idled too long.
func (h *http1) awaitRequest() bool {
	since := time.Now()
	for {
		limit := h.timeouts.idle
		if h.origin != nil {
			limit = h.origin.tcp.idleLimit()
		}
		// An earlier deadline stays, because it is cheaper to wake up now and then than to move it for each request.
		if latest := since.Add(limit); h.deadline.IsZero() || latest.Before(h.deadline) {
			h.setDeadline(latest)
		}
		if err := skipBlankLines(h.in); !errors.Is(err, os.ErrDeadlineExceeded) {
			return err == nil
		}
		h.deadline = time.Time{}
		switch {
		case time.Since(since) < limit:
		case h.origin != nil:
			h.closeOrigin()
		default:
			return false
		}
	}
}

// serveRequest reads a request, and either refuses it or passes it and its reply on.
func (h *http1) serveRequest() (keepAlive bool, err error) {
	c := h.newCall()
	defer c.release()
	x, err := h.prepare(c)
	switch {
	case err != nil:
	case x.onSpare:
		err = h.startOnSpare(x)
	default:
		h.startSending(x)
	}
	if err != nil {
		return h.refuse(c, x, err), nil
	}
	keepAlive, err = h.answer(x)
	return h.finish(x, keepAlive, err), err
}

// refuse takes a nil exchange if the request could not be read.
func (h *http1) refuse(c *call, x *exchange, cause error) (keepAlive bool) {
	refusal, refused := errors.AsType[*Refusal](cause)
	if !refused {
		return false // the client has gone
	}
	c.recordRefusal(refusal)
	closes := refusal.closes || c.length != 0 || x == nil || x.asked.closes
	_, err := h.client.Write(HTTP1Reply(refusal.status, refusal.text, closes, c.method != http.MethodHead))
	return err == nil && !closes
}

// startSending sends a request that has arrived whole, and leaves any other to a second goroutine.
func (h *http1) startSending(x *exchange) {
	x.origin.authenticated = x.origin.authenticated || authenticatesConnection(x.header)
	if whole := x.length >= 0 && x.length <= int64(h.in.Buffered()); whole && !x.upgrade {
		x.sent = h.send(x)
		if x.sent {
			h.watchLater(x)
		}
		return
	}
	h.setDeadline(time.Time{})
	x.switches = make(chan bool, 1)
	x.sending.Add(1)
	x.following.Go(func() {
		x.sent = h.send(x)
		x.sending.Done()
		if x.sent {
			h.followClient(x)
		}
	})
}

// finish ends the exchange's second goroutine, once the reply has been passed on or has failed.
func (h *http1) finish(x *exchange, keepAlive bool, replyErr error) bool {
	if h.cancelWatch() {
		return keepAlive
	}
	switch {
	case x.switched && replyErr == nil:
		closeWrite(h.client) // the client may go on sending
	case keepAlive:
		x.sending.Wait()
		h.setReadTimeout(0)
	default:
		h.setReadTimeout(0)
		_ = x.origin.tcp.Close()
	}
	x.following.Wait()
	return keepAlive && x.sent
}

// prepare takes a request up to the point where it can be sent.
func (h *http1) prepare(c *call) (x *exchange, err error) {
	if err := c.start(); err != nil {
		return nil, err
	}
	x = &exchange{call: c}
	limits := headLimits{charge: c.chargeLargeHead, incomplete: func() { h.setReadTimeout(h.timeouts.head) }}
	if c.request, x.asked, err = readRequest(h.in, limits); err != nil {
		return nil, clientFailed(err)
	}
	x.expectsContinue = strings.EqualFold(c.header.Get("Expect"), "100-continue")
	removeH2C(c.header)
	if err := c.judge(); err != nil {
		return x, err
	}
	if err := h.chooseOrigin(x); err != nil {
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

// chooseOrigin gives the exchange the open origin connection if that suits the request, and otherwise another.
func (h *http1) chooseOrigin(x *exchange) error {
	if o := h.origin; o != nil && o.name == x.to.Relay.Name && o.preamble == x.to.Relay.Preamble &&
		(o.verified || x.match == nil) && o.in.Buffered() == 0 && o.tcp.Idle() {
		o.reused = true
		x.origin = o
		return nil
	}
	return h.replaceOrigin(x, h.secure && x.isRepeatable())
}

func (h *http1) replaceOrigin(x *exchange, takeSpare bool) error {
	h.closeOrigin()
	withSecret := x.match != nil
	verified := withSecret || !h.secure || !h.cfg.Insecure
	var wanted SpareKind
	if takeSpare {
		wanted = SpareKind{h.serverName, verified}
	}
	origin, spare, err := h.gate.Dial(x.to, wanted)
	if err != nil {
		return err
	}
	if x.onSpare = spare != nil; x.onSpare {
		spare.origin.tcp.attach(h.session, origin)
		h.origin, x.origin = spare.origin, spare.origin
		return nil
	}
	tcp := &originConn{Origin: origin, session: h.session}
	o := &http1Origin{tcp: tcp, conn: tcp, name: x.to.Relay.Name, preamble: x.to.Relay.Preamble, verified: verified}
	if h.secure {
		if o.conn, err = h.handshake(tcp, withSecret, "http/1.1"); err != nil {
			return err
		}
	}
	o.in = newInput(o.conn)
	h.origin, x.origin = o, o
	return nil
}

func (h *http1) closeOrigin() {
	if h.origin != nil {
		_ = h.origin.tcp.Close()
		h.origin = nil
	}
}

func (h *http1) setReadTimeout(limit time.Duration) { h.setDeadline(time.Now().Add(limit)) }

func (h *http1) setDeadline(deadline time.Time) {
	h.deadline = deadline
	_ = h.client.SetReadDeadline(deadline) // fails only once closed, and then so does the read
}

// send writes the request to the origin. It reports whether all of it was sent.
func (h *http1) send(x *exchange) bool {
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
