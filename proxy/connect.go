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

// connect leaves the connection with an upstream that the current snapshot
// allows for name.
func (c *conn) connect(name policy.Name) error {
	route := c.route(name)
	relay := policy.Relay{Destination: c.destination, Name: name, Peer: c.destination.Addr(), ByAddress: true}
	switch {
	case !route.Allowed:
		return denied(route.Verdict)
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
	if c.upstream != nil && policy.WebPort(c.destination.Port()) && c.download.claim.CompareAndSwap(unused, abandoned) {
		// The name came late, but nothing has passed yet, so it can still steer.
		c.setUpstream(nil)
	}
	deadline := time.Now().Add(c.server.timeouts.connect)
	resolution, err := c.resolve(relay.Name, deadline)
	answers := inDialOrder(resolution.Addrs, c.destination.Addr())
	relay.Via = resolution.Via()
	switch {
	case c.upstream != nil:
		// The address alone admitted this one, so it needs no answer. The lookup is
		// for the CNAME chain, and for what a later policy will ask of it.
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

// resolve sets up no timer for a cached name.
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
		if addrs[i] = plain(answer.Addr); addrs[i] == chosen {
			addrs[0], addrs[i] = addrs[i], addrs[0]
		}
	}
	return addrs
}

// dialAny tries the allowed answers in turn.
func (c *conn) dialAny(relay policy.Relay, answers []netip.Addr, deadline time.Time) (err error) {
	if len(answers) > 1 {
		// Only allowed answers count as remaining. With none, the first says why.
		allowed := slices.DeleteFunc(slices.Clone(answers), func(answer netip.Addr) bool {
			relay.Peer = answer
			return !c.judge(relay).Allowed
		})
		if answers = answers[:1]; len(allowed) > 0 {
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

// dial is the only way out. admit, which refuses loopback, the pod and the slots
// whatever the rules say, sees the very address that is dialled.
func (c *conn) dial(relay policy.Relay, deadline time.Time) error {
	if err := c.admit(relay); err != nil {
		return err
	}
	upstream, err := c.server.dial(c.ctx, attempt{peerOf(relay), deadline, c.speaking})
	if err != nil {
		return failed(c.verdict, err)
	}
	c.setUpstream(upstream)
	if err := c.admit(relay); err != nil {
		c.setUpstream(nil)
		return err
	}
	c.download = newPump(c, c.upstream, c.client, c.server.metrics.received)
	c.server.workers.Go(c.download.run)
	return nil
}
