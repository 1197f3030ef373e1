package policy

import "net/netip"

// WebPort reports whether clients are expected to name their host on port, so
// that a lease admits nothing there.
func WebPort(port uint16) bool { return port == PortHTTP || port == PortHTTPS }

// Route is the decision on a connection through the proxy.
type Route struct {
	Verdict

	// ByName means that a rule allows the name: the connection goes to one of the
	// name's addresses that Answer allows. Otherwise it goes where the client sent it.
	ByName bool
}

// Connection judges a TCP connection of a proxied subject. name is its SNI or
// Host, or empty; lease is what the subject's lookups have earned destination.
func (e Evaluator) Connection(destination netip.AddrPort, name Name, lease Lease) Route {
	// What the address rules deny is dropped by the kernel, whatever the name.
	if gate := e.Flow(tcpFlow(destination), Lease{Always: lease.Always}); !gate.Allowed && gate.Reason != ReasonDefault {
		return Route{Verdict: gate}
	}
	if name == "" {
		if WebPort(destination.Port()) {
			lease = Lease{Blocked: lease.Blocked}
		}
		return Route{Verdict: e.byAddress(destination, lease)}
	}
	verdict := e.Name(name)
	if verdict.Reason == ReasonDefault || len(verdict.Ports) > 0 && !verdict.Ports.Contains(destination.Port()) {
		return Route{Verdict: e.byAddress(destination, Lease{})}
	}
	return Route{Verdict: verdict, ByName: verdict.Allowed}
}

// Answer judges one address of a name that Connection routes ByName. via holds
// the CNAME targets that led to it.
func (e Evaluator) Answer(name Name, via []Name, answer netip.AddrPort) Verdict {
	verdict := e.Through(e.Name(name), via)
	if !verdict.Allowed {
		return verdict
	}
	flow := tcpFlow(answer)
	switch address := e.Flow(flow, e.Earns(verdict, flow.Addr)); {
	case address.Reason == ReasonDefault && !e.leasable(flow.Addr):
		return Verdict{Reason: ReasonInternal}
	case !address.Allowed:
		return address
	}
	return verdict
}

// Relay is a connection through the proxy whose far end has been chosen.
type Relay struct {
	Destination netip.AddrPort // where the client sent it
	Name        Name           // its SNI or Host, or empty
	Via         []Name         // the name's CNAME targets, if it was resolved
	Peer        netip.Addr     // the far end, on Destination's port

	// Why Peer was chosen. Both hold when a name confirms an address dialled early.
	ByName    bool // it is an answer to Name
	ByAddress bool // it is Destination's address
}

// Relay judges whether r may start, or go on. lease is that of r.Destination.
func (e Evaluator) Relay(r Relay, lease Lease) Verdict {
	route := e.Connection(r.Destination, r.Name, lease)
	peer := netip.AddrPortFrom(r.Peer, r.Destination.Port())
	switch {
	case !route.Allowed:
		return route.Verdict
	case !route.ByName && r.ByAddress:
		return route.Verdict
	case !route.ByName:
		// The rule that chose the peer has gone, so its address must do alone.
		return e.byAddress(peer, Lease{})
	case r.ByName:
		if verdict := e.Answer(r.Name, r.Via, peer); verdict.Allowed || !r.ByAddress {
			return verdict
		}
	}
	// An allowed name on an address that the client chose: the name alone must
	// not open that address.
	lease.Blocked = false
	if address := e.byAddress(peer, lease); !address.Allowed {
		return address
	}
	return e.Through(route.Verdict, r.Via)
}

func (e Evaluator) byAddress(to netip.AddrPort, lease Lease) Verdict {
	if e.Policy.defaultAllow {
		lease.Open = false // a name that only the default allows must not lift the check below
	}
	verdict := e.Flow(tcpFlow(to), lease)
	if verdict.Allowed && verdict.Reason == ReasonDefault && e.Policy.dialect == AllowOut && e.Pod.Internal(to.Addr()) {
		return Verdict{Reason: ReasonInternal}
	}
	return verdict
}

func tcpFlow(to netip.AddrPort) Flow {
	return Flow{Addr: to.Addr().Unmap().WithZone(""), TCP: true, Port: to.Port()}
}
