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
	if c.verdict.Allowed {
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
	relay := policy.Relay{Destination: c.destination, Name: read.host.name, Preamble: read.preamble}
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

func (c *conn) allowsNameless(preamble policy.Preamble) bool {
	return c.route(policy.Relay{Destination: c.destination, Preamble: preamble}).Allowed
}

// judge judges the connection together with the address that was chosen for it.
func (c *conn) judge(relay policy.Relay) policy.Verdict {
	subject, ok := c.subject()
	if !ok {
		return policy.Verdict{}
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

// rejudge resets the connection if the current rules forbid it.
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
	if verdict.Allowed {
		return false
	}
	c.server.metrics.cut.Inc()
	c.server.record(c.event(c.relay.Name, peerOf(c.relay), verdict.Rule()))
	c.endLocked((*socket).reset)
	return true
}

func peerOf(relay policy.Relay) netip.AddrPort {
	return netip.AddrPortFrom(relay.Peer, relay.Destination.Port())
}
