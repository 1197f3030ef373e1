package proxy

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"fastlet-egress/internal/policy"
)

var errNoAddress = errors.New("the name has no address")

// dialEarly connects to the client's address before the client has spoken, if that
// is allowed without a name, because the server may speak first. On the web ports
// it never does. If the dial fails, a name may still lead to another address.
func (c *conn) dialEarly() {
	if policy.WebPort(c.destination.Port()) {
		return
	}
	if route := c.route(""); route.Allowed {
		c.earlyError = c.connect("", route)
	}
}

// connect makes sure that the connection has an upstream that the current rules allow for name.
func (c *conn) connect(name policy.Name, route policy.Route) error {
	relay := policy.Relay{Destination: c.destination, Name: name, Peer: c.destination.Addr(), ByAddress: true}
	switch {
	case route.ByName:
		return c.connectByName(relay, route.Verdict)
	case c.upstream != nil:
		return c.admit(relay)
	case c.earlyError != nil:
		return c.earlyError
	}
	return c.dial(relay, time.Now().Add(c.server.timeouts.connect))
}

func (c *conn) connectByName(relay policy.Relay, verdict policy.Verdict) error {
	if c.upstream != nil && policy.WebPort(c.destination.Port()) && c.download.abandon() {
		// The name came late, but nothing has passed yet, so the name can still choose the address.
		c.setUpstream(nil)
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
	return c.dialAny(relay, answers, deadline)
}

// resolve tries the cache first, which saves setting up a timer.
func (c *conn) resolve(name policy.Name, deadline time.Time) (policy.Resolution, error) {
	ipv6 := c.destination.Addr().Is6()
	if resolution, cached := c.server.resolver.CachedAddresses(name, ipv6); cached {
		return resolution, nil
	}
	ctx, cancel := context.WithDeadline(c.ctx, deadline)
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

// dialAny tries the allowed answers in turn.
func (c *conn) dialAny(relay policy.Relay, answers []netip.Addr, deadline time.Time) (err error) {
	if len(answers) > 1 {
		// The last allowed answer gets all the time that is left. If no answer is
		// allowed, the first one is kept so that its verdict is reported.
		allowed := slices.DeleteFunc(slices.Clone(answers), func(answer netip.Addr) bool {
			relay.Peer = answer
			return !c.judge(relay).Allowed
		})
		answers = answers[:1]
		if len(allowed) > 0 {
			answers = allowed
		}
	}
	last := len(answers) - 1
	for _, relay.Peer = range answers[:last] {
		err = c.dial(relay, time.Now().Add(min(c.server.timeouts.attempt, time.Until(deadline))))
		if err == nil || c.ctx.Err() != nil || time.Until(deadline) <= 0 {
			return err
		}
	}
	relay.Peer = answers[last]
	return c.dial(relay, deadline)
}

// dial is the only caller of the Dialer. So admit, which refuses loopback, the pod
// and the slots whatever the rules say, sees every address that is dialled.
func (c *conn) dial(relay policy.Relay, deadline time.Time) error {
	if err := c.admit(relay); err != nil {
		return err
	}
	ctx, cancel := context.WithDeadline(c.ctx, deadline)
	defer cancel()
	upstream, err := c.server.dialer.Dial(ctx, peerOf(relay))
	if err != nil {
		return failed(c.verdict, err)
	}
	c.setUpstream(newSocket(upstream))
	if err := c.admit(relay); err != nil {
		c.setUpstream(nil)
		return err
	}
	c.startDownload()
	return nil
}
