package proxy

import (
	"net"
	"net/netip"

	"fastlet-egress/internal/policy"
)

// subject returns the subject as it is now. It returns false if the subject has
// been closed since the client connected, even if it is active again.
func (c *conn) subject() (policy.Subject, bool) {
	subject, active := c.server.subjects.Active(c.source)
	return subject, active && subject.UID == c.uid && subject.Activation == c.activation
}

// lease also counts expired leases once the connection has been admitted, so that
// a connection can outlive the lease that admitted it.
func (c *conn) lease(subject policy.Subject, destination netip.AddrPort) policy.Lease {
	if c.parent != nil || c.verdict.Allowed {
		return c.server.subjects.Remembered(subject, destination.Addr())
	}
	return c.server.subjects.Lease(subject, destination.Addr())
}

func (c *conn) leasedNames() []policy.Name {
	subject, ok := c.subject()
	if !ok {
		return nil
	}
	return c.server.subjects.LeasedNames(subject, c.destination.Addr())
}

// relayFor describes the connection to the evaluator, with a short name made full.
func (c *conn) relayFor(read reading) policy.Relay {
	relay := policy.Relay{Destination: c.destination, Name: read.host.name, Preamble: read.preamble, Protocol: read.protocol}
	if read.preamble == policy.ProxyRequest {
		relay.TargetAddr, relay.TargetPort = canonical(read.host.addr), read.port
	}
	if subject, ok := c.subject(); ok && relay.Name != "" && len(subject.Rules.Pod.SearchDomains) > 0 {
		relay.Name = subject.Rules.FullName(relay.Name, c.destination.Addr(), c.leasedNames())
	}
	return relay
}

// route judges the connection before an address is chosen.
func (c *conn) route(relay policy.Relay) policy.Route {
	subject, ok := c.subject()
	if !ok {
		return policy.Route{}
	}
	return subject.Rules.Route(relay, c.lease(subject, relay.Destination))
}

// judgedByAddress reports whether the connection is only here for a vault or the chained proxy.
func (c *conn) judgedByAddress() bool {
	subject, ok := c.subject()
	return ok && subject.Rules.JudgesByAddress()
}

func (c *conn) allowsNameless(preamble policy.Preamble) bool {
	return c.route(policy.Relay{Destination: c.destination, Preamble: preamble}).Allowed
}

// judge judges the connection together with the address that was chosen for it.
func (c *conn) judge(relay policy.Relay) policy.Verdict {
	subject, ok := c.subject()
	if !ok {
		return policy.Verdict{}
	}
	if !relay.Peer.IsValid() { // its requests are read, and each origin connection is judged by itself
		return subject.Rules.Route(relay, c.lease(subject, relay.Destination)).Verdict
	}
	return subject.Rules.Relay(relay, c.lease(subject, relay.Destination))
}

// admit judges a relay by the current rules, and remembers it for rejudge. It is
// called before each dial, and again before any bytes are forwarded.
//
// No policy change can slip between admit and rejudge. The connection is in the
// registry before it is first judged, and both functions read the rules under c.mu.
// Whichever comes second sees both the new policy and the relay.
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

// admitRead is admit for a connection whose requests will be read.
func (c *conn) admitRead(relay policy.Relay) error {
	err := c.admit(relay)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.origins = map[*conn]struct{}{}
	return err
}

// rejudge resets the connection if the current rules forbid it, or one of its origin connections.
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
		_, verdict.Allowed = c.subject() // admit has yet to apply the rules
	}
	if !verdict.Allowed {
		c.cutLocked(verdict)
		return true
	}
	for origin := range c.origins {
		if origin.rejudge() {
			c.endLocked((*socket).reset)
			return true
		}
	}
	return false
}

// resetIfUnread resets a relay that has passed unread, if an HTTP rule now needs its requests read.
// It also resets a connection that has switched protocols, if such a rule would now refuse the switch.
func (c *conn) resetIfUnread() (ended bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	subject, active := c.subject()
	if c.ended || !active {
		return false
	}
	if c.upgrade != nil {
		if verdict, governed := subject.Rules.Request(*c.upgrade); governed && !verdict.Allowed {
			c.cutLocked(verdict.Verdict)
			return true
		}
	}
	if !c.relay.Unread || !subject.Rules.MustRead(c.relay) {
		return false
	}
	c.cutLocked(c.judge(c.relay))
	return true
}

func (c *conn) cutLocked(verdict policy.Verdict) {
	c.server.metrics.cut.Inc()
	c.server.record(c.event(c.relay.Name, peerOf(c.relay), verdict.Rule()))
	c.endLocked((*socket).reset)
}

func peerOf(relay policy.Relay) netip.AddrPort {
	if !relay.Peer.IsValid() {
		return relay.Destination
	}
	return netip.AddrPortFrom(relay.Peer, relay.Destination.Port())
}
