package proxy

import (
	"context"
	"errors"
	"net/netip"
	"sync"
	"sync/atomic"

	"fastlet-egress/internal/policy"
)

// conn is one client connection, from accept to close. It runs serve on one
// goroutine and each direction of the relay on another. Ending the connection
// stops all three, and Server.Serve waits for them.
type conn struct {
	server     *Server
	client     *socket
	source     netip.Addr
	uid        string
	activation uint64

	subjectAddr netip.Addr // differs from source in a sidecar, whose subject has several addresses

	ctx    context.Context // ends with the connection, and stops its lookup or dial
	cancel context.CancelFunc

	// Only serve's goroutine uses these fields.
	destination netip.AddrPort // where the client sent the connection, or the fallback for that
	download    *direction
	fallback    *fallback // nil unless destination has been replaced
	earlyError  error     // why dialEarly failed
	reported    bool      // an event has recorded the connection as allowed

	halvesClosed atomic.Int32 // directions that have passed on their FIN
	socketsEnded atomic.Int32 // sockets that the kernel has finished with

	// mu guards the fields below, and is taken before the locks of the registry and the quotas. Only serve's
	// goroutine writes upstream, relay and verdict, so it may read them without the lock.
	mu       sync.Mutex
	ended    bool
	upstream *socket
	relay    policy.Relay   // what admit last allowed
	verdict  policy.Verdict // why admit allowed it; a denial until then
}

func newConn(s *Server, client *socket, source netip.Addr, subject policy.Subject) *conn {
	c := &conn{server: s, client: client, source: source, uid: subject.UID, activation: subject.Activation, subjectAddr: subject.Addr}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	return c
}

func (c *conn) serve() {
	relay, read, err := c.open()
	if err == nil {
		// Judging and dialling have grown this goroutine's stack. A new goroutine idles in less memory.
		c.startUpload()
		return
	}
	if r, ok := errors.AsType[*refusal](err); ok && c.ctx.Err() == nil {
		c.reportRefusal(relay.Name, r)
		if r.denial != nil && read.protocol == protocolHTTP1 {
			c.reject(*r.denial)
		}
	}
	c.reset()
}

// open reads the name, judges it, dials and forwards the preamble. It returns what it judged last.
//
// Most connections take these steps once. But a greeting, and bytes that may or may not grow into
// an HTTP request, are forwarded as nameless, so that the server can answer them. The steps then
// repeat for the bytes that follow, until the preamble shows a name or never can.
func (c *conn) open() (relay policy.Relay, read reading, err error) {
	if c.destination, err = c.server.destination(c.client); err != nil {
		return relay, read, &refusal{rule: policy.ReasonLocal.String(), cause: err}
	}
	if err := c.client.startSmall(); err != nil {
		return relay, read, err
	}
	c.dialEarly()
	var first preamble
	defer c.releasePreamble(&first)
	for {
		if read, err = c.readName(&first); err != nil {
			return relay, read, err
		}
		relay = c.relayFor(read)
		route := c.route(relay)
		if !route.Allowed {
			return relay, read, denied(route.Verdict)
		}
		if err := c.connect(relay, route); err != nil {
			return relay, read, err
		}
		c.reportAllowed()
		if err := c.forward(&first); err != nil || read.stage == settled {
			return relay, read, err
		}
	}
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
	closeSocket(c.client)
	c.server.conns.remove(c)
	c.server.relays.Release(c.uid, 1)
}
