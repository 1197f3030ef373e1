package proxy

import (
	"context"
	"errors"
	"maps"
	"net"
	"slices"
	"strings"
	"time"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/credentials"
	"fastlet-egress/internal/events"
	"fastlet-egress/internal/policy"
	"fastlet-egress/internal/resolver"
	"fastlet-egress/proxy/intercept"
)

// What a connection whose requests are read costs beyond relayCost, which pays for
// the client's socket and for one origin's.
const (
	sessionCost     = 48 * budget.KiB
	firstOriginCost = 16 * budget.KiB
	extraOriginCost = 96 * budget.KiB
)

// intercept takes the place of dialling and relaying. preamble is all that the client has sent so far.
func (c *conn) intercept(relay policy.Relay, read reading, preamble []byte) error {
	g := gate{c, relay.Protocol}
	client := intercept.Client{Gate: g, UID: c.uid}
	if relay.Protocol == policy.TLS {
		client.ServerName = read.host.name
		if err := c.server.decrypted.Take(c.uid, 1); err != nil {
			c.server.metrics.tls.atLimit.Inc()
			return c.server.turnAway(c.uid, c.server.limits.decrypted, c.server.decrypted.Held(c.uid))
		}
		defer c.server.decrypted.Release(c.uid, 1)
		c.server.metrics.tls.decrypted.Inc()
	}
	if r := c.chargeSession(sessionCost); r != nil {
		return r
	}
	defer g.Release(sessionCost)
	if err := c.admitRead(relay); err != nil {
		return err
	}
	client.Conn = c.newClientStream(preamble)
	err := c.server.interceptor.Serve(c.ctx, client)
	if handshake, ok := errors.AsType[*intercept.HandshakeError](err); ok {
		return failed(c.verdict, handshake)
	}
	if busy, ok := errors.AsType[*intercept.Refusal](err); ok {
		return &refusal{rule: ruleLimit, cause: busy}
	}
	if err != nil {
		c.passReset(c.client)
		return nil // the interceptor has recorded it
	}
	for _, origin := range c.openOrigins() {
		origin.reset()
	}
	c.finish()
	return nil
}

func (c *conn) chargeSession(amount budget.Bytes) *refusal {
	if err := c.server.sessions.Take(c.uid, int(amount)); err != nil {
		return c.server.turnAway(c.uid, c.server.limits.memory, c.server.relays.Held(c.uid))
	}
	return nil
}

func (c *conn) openOrigins() []*conn {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Collect(maps.Keys(c.origins))
}

// gate is the intercept.Gate of a connection.
type gate struct {
	*conn
	protocol policy.Protocol
}

func (g gate) Judge(authority string, proxyRequest bool) (intercept.Target, error) {
	hosts := hostClaims{proxyRequest: proxyRequest}
	hosts.add([]byte(authority))
	read, err := hosts.reading(g.protocol)
	if err != nil {
		return intercept.Target{}, intercept.Malformed(errors.New("the request's host is not valid"))
	}
	subject, active := g.subject()
	target := intercept.Target{Host: read.host.name, Relay: g.relayFor(read), Rules: subject.Rules}
	if !active {
		return target, intercept.Denied(policy.Verdict{})
	}
	target.Verdict = g.judgeRequest(subject, target.Relay)
	if !target.Verdict.Allowed {
		return target, intercept.Denied(target.Verdict)
	}
	return target, nil
}

// judgeRequest also judges each open connection to the request's host, as the request may be sent on any of them.
func (g gate) judgeRequest(subject policy.Subject, relay policy.Relay) policy.Verdict {
	lease := g.lease(subject, g.destination)
	verdict := subject.Rules.Route(relay, lease).Verdict
	if !verdict.Allowed {
		return verdict
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	for origin := range g.origins {
		open, carries := origin.relayTo(relay.Name)
		if !carries {
			continue
		}
		openLease := lease
		if open.Destination != g.destination {
			openLease = g.lease(subject, open.Destination)
		}
		if again := subject.Rules.Relay(open, openLease); !again.Allowed {
			return again
		}
	}
	return verdict
}

// relayTo returns what an origin connection was admitted as, if it is open and was made for this host.
func (c *conn) relayTo(host policy.Name) (relay policy.Relay, carries bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.relay, !c.ended && c.upstream != nil && c.relay.Name == host
}

// Dial makes a conn without a client, which takes the same steps as any other from judging to dialling.
func (g gate) Dial(target intercept.Target, kind intercept.SpareKind) (intercept.Origin, *intercept.Spare, error) {
	g.Pace(connectionWork)
	origin, release, err := g.newOrigin()
	if err != nil {
		return nil, nil, err
	}
	origin.spareKind = kind
	route := origin.route(target.Relay)
	err = denied(route.Verdict)
	if route.Allowed {
		err = origin.connect(target.Relay, route)
	}
	if err != nil {
		release()
		return nil, nil, requestRefusal(err)
	}
	origin.reportAllowed()
	origin.joinFlow()
	if spare := origin.spare; spare != nil {
		return &originStream{stream: spare.stream, release: release}, spare.tls, nil
	}
	return &originStream{stream: origin.newStream(origin.upstream), release: release}, nil, nil
}

// newOrigin returns a conn that rejudge will find, and the function that ends it.
func (g gate) newOrigin() (origin *conn, release func(), err error) {
	origin = &conn{
		server: g.server, parent: g.conn, source: g.source, subjectAddr: g.subjectAddr, uid: g.uid, activation: g.activation,
		destination: g.destination, writesFirst: true,
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.ended {
		return nil, nil, net.ErrClosed
	}
	cost := firstOriginCost
	if len(g.origins) > 0 {
		cost = extraOriginCost
	}
	if err := g.Charge(cost); err != nil {
		return nil, nil, err
	}
	origin.ctx, origin.cancel = context.WithCancel(g.ctx)
	origin.afterEnd = func() { g.Release(cost) }
	g.origins[origin] = struct{}{}
	return origin, func() {
		origin.reset()
		g.mu.Lock()
		defer g.mu.Unlock()
		delete(g.origins, origin)
	}, nil
}

// requestRefusal turns the refusal of a connection into that of a request.
func requestRefusal(err error) error {
	r, refused := errors.AsType[*refusal](err)
	switch {
	case !refused:
		return err
	case r.denial != nil:
		return intercept.Denied(*r.denial)
	case r.allowed:
		return intercept.Unreachable(r.cause)
	}
	return intercept.Busy(r.cause)
}

func (g gate) NoteUpgrade(request policy.Request) {
	request.Path = strings.Clone(request.Path) // or it would keep the whole request line
	g.mu.Lock()
	defer g.mu.Unlock()
	g.upgrade = &request
}

func (g gate) Vault() *credentials.Vault {
	subject, active := g.subject()
	if !active {
		return nil
	}
	return g.server.subjects.Vault(subject)
}

func (g gate) Charge(amount budget.Bytes) error {
	if r := g.chargeSession(amount); r != nil {
		return intercept.Busy(r.cause)
	}
	return nil
}

func (g gate) ChargeIfSpare(amount budget.Bytes) bool {
	return g.server.sessions.Room(g.uid) >= int(amount) && g.server.sessions.Take(g.uid, int(amount)) == nil
}

func (g gate) Release(amount budget.Bytes) { g.server.sessions.Release(g.uid, int(amount)) }

func (g gate) Record(event events.Event) {
	event.Time, event.Protocol = time.Now(), "tcp"
	event.Subject, event.Source, event.Destination = g.uid, g.source, g.destination
	g.server.metrics.countRequest(&event)
	g.server.recorder.Record(event)
}

// belongsToName reports whether the upstream is an address of the relay's name. If the name does
// not exist in DNS, an address will do that the policy lists alone, as its author has then chosen it.
// That needs a binding for exactly this name, because under a wildcard the sandbox can invent one.
func (c *conn) belongsToName() bool {
	relay := c.relay
	subject, active := c.subject()
	if !active || relay.Name == "" {
		return false
	}
	if relay.ByName || c.tunnel.Named {
		return true
	}
	deadline := time.Now().Add(c.server.timeouts.connect)
	resolution, err := c.resolve(relay.Name, deadline)
	if err != nil || len(resolution.Addrs) > 0 {
		return slices.Contains(inDialOrder(resolution.Addrs, relay.Peer), relay.Peer)
	}
	ctx, cancel := context.WithDeadline(resolver.WithSubject(c.ctx, c.uid), deadline)
	defer cancel()
	return subject.Rules.ListsAlone(peerOf(relay)) && c.server.subjects.Vault(subject).NamesHost(relay.Name) && c.server.resolver.IsNXDomain(ctx, relay.Name)
}
