package proxy

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"fastlet-egress/internal/events"
	"fastlet-egress/internal/policy"
)

// conn is one client connection, from accept to close.
//
// It is in the registry before it is first judged, and admit reads the snapshot
// and notes the relay under the lock that rejudge takes. So whichever of the two
// comes second sees both the new policy and the relay.
type conn struct {
	server  *Server
	client  *socket
	source  netip.Addr
	uid     string
	binding uint64

	subjectAddr netip.Addr // differs from source in a sidecar, whose subject has several addresses

	ctx    context.Context // ends with the connection, and stops its lookup or dial
	cancel context.CancelFunc

	// Only serve's goroutine uses these.
	destination netip.AddrPort
	download    *pump // from upstream to the client
	earlyError  error // why dialling the client's address at once failed
	speaking    bool  // first bytes are waiting to go out
	reported    bool  // as allowed

	halvesDone atomic.Int32

	mu      sync.Mutex
	ended   bool
	watcher *time.Timer // of a half-closed peer

	// Only serve's goroutine writes these, under mu, so it may read them without.
	upstream *socket
	relay    policy.Relay   // as last admitted
	verdict  policy.Verdict // what admitted it; denies until something has
}

func newConn(s *Server, client *socket, source netip.Addr, subject policy.Subject) *conn {
	c := &conn{server: s, client: client, source: source, uid: subject.UID, binding: subject.Activation, subjectAddr: subject.Addr}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	return c
}

// refusal ends a connection with an event. Any other error means that a peer
// has gone, which is nobody's decision.
type refusal struct {
	allowed bool // by the policy, but it could not be resolved or reached
	rule    string
	cause   error
}

func (r *refusal) Error() string { return "refused by " + r.rule }

func denied(verdict policy.Verdict) error { return &refusal{rule: verdict.Rule()} }

func failed(verdict policy.Verdict, cause error) error {
	return &refusal{allowed: true, rule: verdict.Rule(), cause: cause}
}

func (c *conn) serve() {
	name, err := c.open()
	if err == nil {
		// This goroutine has a deep stack and more to do. A new one idles in less.
		c.server.workers.Go(newPump(c, c.client, c.upstream, c.server.metrics.sent).run)
		return
	}
	if r, ok := errors.AsType[*refusal](err); ok && c.ctx.Err() == nil {
		event := c.event(name, c.destination, r.rule)
		if event.Allowed = r.allowed; r.cause != nil {
			event.Error = r.cause.Error()
		}
		c.server.record(event)
	}
	c.reset()
}

func (c *conn) event(name policy.Name, destination netip.AddrPort, rule string) events.Event {
	return events.Event{Subject: c.uid, Source: c.source, Name: name, Destination: destination, Rule: rule}
}

// reportAllowed records the relay, unless it was recorded already and no name
// has shown since.
func (c *conn) reportAllowed() {
	if c.reported && c.relay.Name == "" {
		return
	}
	c.reported = true
	event := c.event(c.relay.Name, peerOf(c.relay), c.verdict.Rule())
	event.Allowed = true
	c.server.record(event)
}

func peerOf(relay policy.Relay) netip.AddrPort {
	return netip.AddrPortFrom(relay.Peer, relay.Destination.Port())
}

// snapshot returns the subject as it is now, if it is still the one that connected.
func (c *conn) snapshot() (policy.Subject, bool) {
	subject, active := c.server.subjects.Active(c.source)
	return subject, active && subject.UID == c.uid && subject.Activation == c.binding
}

// lease lets a connection outlive the lease that admitted it.
func (c *conn) lease(subject policy.Subject, destination netip.AddrPort) policy.Lease {
	if c.verdict.Allowed {
		return c.server.subjects.Remembered(subject, destination.Addr())
	}
	return c.server.subjects.Lease(subject, destination.Addr())
}

func (c *conn) route(name policy.Name) policy.Route {
	subject, ok := c.snapshot()
	if !ok {
		return policy.Route{}
	}
	return subject.Rules.Connection(c.destination, name, c.lease(subject, c.destination))
}

func (c *conn) judge(relay policy.Relay) policy.Verdict {
	subject, ok := c.snapshot()
	if !ok {
		return policy.Verdict{}
	}
	return subject.Rules.Relay(relay, c.lease(subject, relay.Destination))
}

// admit holds relay to the current snapshot. It comes before each dial, and
// again before bytes are forwarded.
func (c *conn) admit(relay policy.Relay) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ended {
		return net.ErrClosed
	}
	verdict := c.judge(relay)
	if !verdict.Allowed {
		return denied(verdict)
	}
	c.relay, c.verdict = relay, verdict
	return nil
}

func (c *conn) rejudge() (ended bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ended {
		return false
	}
	var verdict policy.Verdict
	if c.verdict.Allowed {
		verdict = c.judge(c.relay)
	} else {
		_, verdict.Allowed = c.snapshot() // the rest is still ahead of it, in admit
	}
	if !verdict.Allowed {
		c.server.metrics.cut.Inc()
		c.server.record(c.event(c.relay.Name, peerOf(c.relay), verdict.Rule()))
		c.endLocked((*socket).reset)
	}
	return !verdict.Allowed
}

// setUpstream resets the upstream that there was, if any.
func (c *conn) setUpstream(upstream *socket) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.upstream != nil {
		c.upstream.reset()
	}
	if c.upstream = upstream; c.ended && upstream != nil {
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
	if c.watcher != nil && c.watcher.Stop() {
		c.server.workers.Done()
	}
	if c.upstream != nil {
		closeSocket(c.upstream)
	}
	closeSocket(c.client)
	c.server.conns.remove(c)
}
