package proxy

import (
	"context"
	"errors"
	"io"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"fastlet-egress/internal/background"
	"fastlet-egress/internal/policy"
	"fastlet-egress/proxy/intercept"
)

// conn is one client connection, from accept to close. It runs serve on one
// goroutine and each direction of the relay on another. Ending the connection
// stops all three, and Server.Serve waits for them.
//
// If the connection's requests are read, serve's goroutine runs the interceptor in place of a
// relay. Each connection to an origin is then a conn too, which has a parent in place of a client.
type conn struct {
	server     *Server
	client     *socket
	parent     *conn
	afterEnd   func()
	source     netip.Addr
	uid        string
	activation uint64

	subjectAddr netip.Addr // differs from source in a sidecar, whose subject has several addresses

	ctx    context.Context // ends with the connection, and stops its lookup or dial
	cancel context.CancelFunc

	// Only serve's goroutine uses these fields.
	destination netip.AddrPort // where the client sent the connection, or the fallback for that
	download    *direction
	fallback    *fallback     // nil unless destination has been replaced
	writesFirst bool          // there are bytes for an upstream that is dialled now
	tunnel      policy.Tunnel // what the chained proxy has been asked for, if there is one
	earlyError  error         // why dialEarly failed
	reported    bool          // an event has recorded the connection as allowed

	// Only the goroutine that dials an origin connection uses these fields.
	spareKind intercept.SpareKind // the kind of spare that will do
	spare     *spare              // nil if the upstream was dialled

	halvesClosed atomic.Int32 // directions that have passed on their FIN
	socketsEnded atomic.Int32 // sockets that the kernel has finished with

	// mu guards the fields below, and is taken before the locks of origins, tuners, the spares, the registry and the quotas.
	// Only serve's goroutine writes upstream, relay and verdict, so it may read them without the lock.
	mu       sync.Mutex
	ended    bool
	origins  map[*conn]struct{}
	upgrade  *policy.Request // the last request that asked to switch protocols
	tuners   []*tuner
	flow     flow
	upstream *socket
	relay    policy.Relay   // what admit last allowed
	verdict  policy.Verdict // why admit allowed it; a denial until then
}

func newConn(s *Server, client *socket, source netip.Addr, subject policy.Subject) *conn {
	c := &conn{server: s, client: client, source: source, uid: subject.UID, activation: subject.Activation, subjectAddr: subject.Addr}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	c.afterEnd = func() {
		s.conns.remove(c)
		s.relays.Release(c.uid, 1)
	}
	return c
}

func (c *conn) serve() {
	background.GrowStack()
	c.Pace(connectionWork)
	var first preamble
	relay, read, err := c.open(&first)
	c.releasePreamble(&first)
	switch {
	case err == nil && relay.Unread:
		if subject, active := c.subject(); active {
			c.server.metrics.tls.countUnread(subject.Rules, relay)
		}
		// Judging and dialling have grown this goroutine's stack. A new goroutine idles in less memory.
		c.startUpload()
		return
	case err == nil:
		data := first.data
		first.data = nil
		err = c.intercept(relay, read, data)
	}
	if r, ok := errors.AsType[*refusal](err); ok && c.ctx.Err() == nil {
		c.reportRefusal(relay.Name, r)
		if r.denial != nil && read.protocol == policy.HTTP1 {
			c.reject(*r.denial)
		}
	}
	c.reset()
}

// open reads the name, judges it, dials and forwards the preamble. It returns what it judged last.
// It stops after judging if the requests are to be read, and the relay is then not Unread.
//
// Most connections take these steps once. But a greeting, and bytes that may or may not grow into
// an HTTP request, are forwarded as nameless, so that the server can answer them. The steps then
// repeat for the bytes that follow, until the preamble shows a name or never can.
func (c *conn) open(first *preamble) (relay policy.Relay, read reading, err error) {
	if c.destination, err = c.server.destination(c.client); err != nil {
		return relay, read, &refusal{rule: policy.ReasonLocal.String(), cause: err}
	}
	if err := c.client.startSmall(); err != nil {
		return relay, read, err
	}
	c.dialEarly()
	for {
		if read, err = c.readName(first); err != nil {
			return relay, read, err
		}
		relay = c.relayFor(read)
		route := c.route(relay)
		if !route.Allowed {
			return relay, read, denied(route.Verdict)
		}
		if route.Read && c.dropUpstream() {
			return relay, read, nil
		}
		c.writesFirst = len(first.data) > first.forwarded
		relay.Unread = true // if it had to be read and bytes have passed already, admit refuses it
		if err := c.connect(relay, route); err != nil {
			return relay, read, err
		}
		c.reportAllowed()
		if read.stage == settled {
			c.startFlow()
		}
		if err := c.forward(first); err != nil || read.stage == settled {
			return relay, read, err
		}
	}
}

// dropUpstream ends an upstream that was dialled before the client spoke. It returns false if bytes have passed on it.
func (c *conn) dropUpstream() bool {
	if c.upstream != nil && !c.download.abandon() {
		return false
	}
	c.setUpstream(nil)
	return true
}

// finish closes the client's socket in good order, when no pump is reading it. Closing with
// unread bytes would send a reset, and closing with unsent bytes would leave them uncharged.
func (c *conn) finish() {
	c.client.closeWrite()
	_ = c.client.SetReadDeadline(time.Now().Add(c.server.timeouts.flush))
	_, _ = io.Copy(io.Discard, c.client.TCPConn)
	for pause := time.Millisecond; !c.client.sendQueueEmpty() && !c.client.dead(); pause = min(2*pause, time.Second) {
		background.Sleep(c.ctx, pause)
	}
	c.close()
}

// setUpstream resets the previous upstream, if there is one.
func (c *conn) setUpstream(upstream *socket) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.upstream != nil {
		c.upstream.reset()
	}
	c.upstream = upstream
	if c.ended && upstream != nil {
		upstream.reset()
	}
}

func (c *conn) reset() { c.end((*socket).reset) }

func (c *conn) close() { c.end((*socket).close) }

func (c *conn) end(closeSocket func(*socket)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.ended {
		c.endLocked(closeSocket)
	}
}

func (c *conn) endLocked(closeSocket func(*socket)) {
	c.ended = true
	c.cancel()
	if c.upstream != nil {
		closeSocket(c.upstream)
	}
	if c.client != nil {
		closeSocket(c.client)
	}
	for origin := range c.origins {
		origin.reset()
	}
	for _, t := range c.tuners {
		t.stop()
	}
	c.endFlowLocked()
	c.afterEnd()
}
