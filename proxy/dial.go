package proxy

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"fastlet-egress/internal/policy"
	"fastlet-egress/internal/resolver"
)

// maxAttempts bounds the addresses that one connection tries, since whoever owns a name chooses their number.
const maxAttempts = 32

// maxReroutes bounds how often one connection follows a change of the rules.
const maxReroutes = 4

var errNoAddress = errors.New("the name has no address")

// dialEarly connects to the client's address before the client has spoken, if that
// is allowed without a name, because the server may speak first. On the ports for HTTP
// it never does. If the dial fails, a name may still lead to another address.
func (c *conn) dialEarly() {
	if c.onPortForHTTP() {
		return
	}
	relay := policy.Relay{Destination: c.destination, Unread: true}
	route := c.route(relay)
	if !route.Allowed {
		return
	}
	if err := c.connect(relay, route); !isDenial(err) { // rules that have changed meanwhile may still allow the name
		c.earlyError = err
	}
}

func (c *conn) onPortForHTTP() bool {
	subject, ok := c.subject()
	readsRequests := ok && (subject.Rules.Intercepted() || subject.Rules.Policy.HasHTTPRules())
	return policy.IsWebPort(c.destination.Port()) || readsRequests && subject.Rules.Pod.Intercepts(c.destination.Port())
}

// connect makes sure that the connection has an upstream that the current rules allow for the relay.
//
// The rules can change between route and admit. New rules may allow the connection only by its name where
// the old ones allowed it by its address, or the other way round. Their route is then taken instead.
func (c *conn) connect(relay policy.Relay, route policy.Route) error {
	err := c.followRoute(relay, route)
	for range maxReroutes {
		if !isDenial(err) {
			break
		}
		next := c.route(relay)
		if !next.Allowed || next.ByName && route.ByName {
			break
		}
		route = next
		err = c.followRoute(relay, route)
	}
	return err
}

func (c *conn) followRoute(relay policy.Relay, route policy.Route) error {
	relay.Peer, relay.ByAddress = c.destination.Addr(), true
	switch {
	case route.ByName:
		return c.connectByName(relay, route.Verdict)
	case c.fallback != nil && len(relay.FallbackNames(c.fallback.names)) == 0:
		return c.fallback.cause // the preamble shows that only the client's own address would do
	case c.upstream != nil:
		return c.admit(relay)
	case c.earlyError != nil:
		return c.earlyError
	}
	return c.dialByAddress(relay)
}

func (c *conn) connectByName(relay policy.Relay, verdict policy.Verdict) error {
	if c.upstream != nil && c.onPortForHTTP() {
		c.dropUpstream() // the name came late, but if nothing has passed it can still choose the address
	}
	deadline := time.Now().Add(c.server.timeouts.connect)
	resolution, err := c.resolve(relay.Name, deadline)
	answers := inDialOrder(resolution.Addrs, c.destination.Addr())
	relay.Via = resolution.Via()
	switch {
	case c.upstream != nil:
		// The address was allowed without a name, so a failed lookup does no harm. The lookup
		// gives the CNAME chain, and tells a later policy whether the name has this address.
		relay.ByName = slices.Contains(answers, relay.Peer)
		return c.admit(relay)
	case err != nil:
		return failed(verdict, fmt.Errorf("resolve: %w", err))
	case len(answers) == 0:
		return failed(verdict, errNoAddress)
	}
	relay.ByName, relay.ByAddress = true, false
	return c.dialAny(answers, deadline, func(answer netip.Addr) policy.Relay {
		relay.Peer = answer
		return relay
	})
}

// resolve tries the cache first, which saves setting up a timer.
func (c *conn) resolve(name policy.Name, deadline time.Time) (policy.Resolution, error) {
	ipv6 := c.destination.Addr().Is6()
	if resolution, cached := c.server.resolver.CachedAddresses(name, ipv6); cached {
		return resolution, nil
	}
	ctx, cancel := context.WithDeadline(resolver.WithSubject(c.ctx, c.uid), deadline)
	defer cancel()
	return c.server.resolver.Addresses(ctx, name, ipv6)
}

// inDialOrder puts the client's own choice first, if it is among the answers, so
// that clients spread over a name's addresses as they would without the proxy.
func inDialOrder(answers []policy.TimedAddr, chosen netip.Addr) []netip.Addr {
	addrs := make([]netip.Addr, len(answers))
	for i, answer := range answers {
		addrs[i] = canonical(answer.Addr)
		if addrs[i] == chosen {
			addrs[0], addrs[i] = addrs[i], addrs[0]
		}
	}
	return addrs
}

// dialAny tries in turn the addresses that the rules allow. The last of them gets all the
// time that is left. If none is allowed, the verdict on the first address is the error.
func (c *conn) dialAny(addrs []netip.Addr, deadline time.Time, relayTo func(netip.Addr) policy.Relay) error {
	var allowed []netip.Addr
	for _, addr := range addrs {
		if len(addrs) > 1 && len(allowed) < maxAttempts && c.judge(relayTo(addr)).Allowed {
			allowed = append(allowed, addr)
		}
	}
	if len(allowed) == 0 {
		return c.dial(relayTo(addrs[0]), deadline)
	}
	if tunnel, _ := c.tunnelFor(relayTo(allowed[0])); tunnel.Named {
		allowed = allowed[:1] // the chained proxy chooses the address
	}
	last := len(allowed) - 1
	for _, addr := range allowed[:last] {
		err := c.dial(relayTo(addr), c.attemptDeadline(deadline))
		if err == nil || c.ctx.Err() != nil || time.Until(deadline) <= 0 {
			return err
		}
	}
	return c.dial(relayTo(allowed[last]), deadline)
}

func (c *conn) attemptDeadline(deadline time.Time) time.Time {
	return time.Now().Add(min(c.server.timeouts.attempt, time.Until(deadline)))
}

// dial is the only way to an upstream. So admit, which refuses loopback, the pod
// and the slots whatever the rules say, sees every address that is dialled.
func (c *conn) dial(relay policy.Relay, deadline time.Time) error {
	if err := c.admit(relay); err != nil {
		return err
	}
	var err error
	tunnel, chained := c.tunnelFor(relay)
	upstream := c.takeSpare(relay, tunnel)
	switch {
	case upstream != nil:
	case chained:
		upstream, err = c.dialChained(tunnel, deadline)
	default:
		upstream, err = c.dialWithPort(c.server.dialer, peerOf(relay), deadline)
	}
	if err != nil {
		return err
	}
	c.setUpstream(upstream)
	if err := c.admit(relay); err != nil {
		c.setUpstream(nil)
		return err
	}
	c.tunnel = tunnel
	if c.client != nil {
		c.startDownload()
	}
	return nil
}

// dialWithPort counts the connection's source port against the subject until the kernel has freed it.
func (c *conn) dialWithPort(dialer Dialer, to netip.AddrPort, deadline time.Time) (*socket, error) {
	ports, uid := c.server.ports, c.uid
	if err := ports.take(uid, to); err != nil {
		reached := c.server.limits.sourcePorts
		if errors.Is(err, errNoMemoryForPort) {
			reached = c.server.limits.memory
		}
		return nil, c.server.turnAway(uid, reached, ports.all.Held(uid))
	}
	ctx, cancel := context.WithDeadline(c.ctx, deadline)
	defer cancel()
	dialled, err := dialer.Dial(ctx, to, c.writesFirst)
	if err != nil {
		ports.release(uid, to, false)
		return nil, failed(c.verdict, err)
	}
	upstream := newSocket(dialled)
	upstream.afterClose = func() { ports.release(uid, to, upstream.closedFirst.Load()) }
	upstream.largeFirstWindow = !canUnlockBuffers()
	if err := upstream.startSmall(); err != nil {
		upstream.reset()
		return nil, failed(c.verdict, err)
	}
	return upstream, nil
}
