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
	ctx, cancel := context.WithTimeout(c.ctx, c.server.timeouts.connect)
	defer cancel()
	return c.dial(ctx, relay)
}

func (c *conn) connectByName(relay policy.Relay, verdict policy.Verdict) error {
	if c.upstream != nil && policy.WebPort(c.destination.Port()) && c.download.claim.CompareAndSwap(unused, abandoned) {
		// The name came late, but nothing has passed yet, so it can still steer.
		c.setUpstream(nil)
	}
	ctx, cancel := context.WithTimeout(c.ctx, c.server.timeouts.connect)
	defer cancel()
	resolution, err := c.server.resolver.Addresses(ctx, relay.Name, c.destination.Addr().Is6())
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
	return c.dialAny(ctx, relay, answers)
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
func (c *conn) dialAny(ctx context.Context, relay policy.Relay, answers []netip.Addr) (err error) {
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
		if err = c.dialWithin(ctx, relay, c.server.timeouts.attempt); err == nil || ctx.Err() != nil {
			return err
		}
	}
	relay.Peer = answers[last]
	return c.dial(ctx, relay)
}

func (c *conn) dialWithin(ctx context.Context, relay policy.Relay, limit time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	return c.dial(ctx, relay)
}

// dial is the only way out. admit, which refuses loopback, the pod and the slots
// whatever the rules say, sees the very address that is dialled.
func (c *conn) dial(ctx context.Context, relay policy.Relay) error {
	if err := c.admit(relay); err != nil {
		return err
	}
	tcp, err := c.server.dial(ctx, peerOf(relay), c.speaking)
	if err != nil {
		return failed(c.verdict, err)
	}
	c.setUpstream(newSocket(tcp))
	if err := c.admit(relay); err != nil {
		c.setUpstream(nil)
		return err
	}
	c.download = newPump(c, c.upstream, c.client, c.server.metrics.received)
	c.server.workers.Go(c.download.run)
	return nil
}
