package policy

import (
	"cmp"
	"net/netip"
	"slices"
)

// IsWebPort reports whether clients are expected to name their host on port. There,
// a lease does not admit a connection that could be a nameless web request.
func IsWebPort(port uint16) bool { return port == PortHTTP || port == PortHTTPS }

// Preamble is the kind of a connection's first bytes, as far as the rules tell kinds apart.
type Preamble uint8

// The kinds of preamble.
const (
	// Ordinary is a ClientHello, an HTTP request for a path, or any other protocol.
	Ordinary Preamble = iota

	// ProxyRequest is a CONNECT or a request with an absolute target. The peer may be
	// a forward proxy, so the host in the request need not be the peer.
	ProxyRequest

	// Greeting is an SSH banner, or the HTTP/2 preface before the first request. It
	// has no name, and cannot ask a shared server for one of its other hosts.
	Greeting
)

// Protocol is what a connection's first bytes speak.
type Protocol uint8

// The protocols that name a host.
const (
	OtherProtocol Protocol = iota
	TLS
	HTTP1
	HTTP2 // in plain text
)

// Relay is a TCP connection through the proxy.
type Relay struct {
	Destination netip.AddrPort // where the client sent it
	Name        Name           // its SNI, Host or :authority; or empty
	Preamble    Preamble

	// Protocol may be left out beside a Name, and is then the usual one for the port.
	Protocol Protocol

	// Unread says that the proxy passes the connection's bytes on without reading its requests.
	Unread bool

	// What a ProxyRequest asks for. TargetAddr is set if the host is an IP address in
	// place of a name. A TargetPort of zero stands for Destination's port.
	TargetAddr netip.Addr
	TargetPort uint16

	// The fields below are set once the far end has been chosen.
	Peer netip.Addr // the far end, on Destination's port
	Via  []Name     // the name's CNAME targets, if it was resolved

	// Why Peer was chosen. Both hold when a name confirms an address that was dialled early.
	ByName    bool // it is an answer to Name
	ByAddress bool // it is Destination's address
}

func (r Relay) protocol() Protocol {
	switch {
	case r.Protocol != OtherProtocol || r.Name == "":
		return r.Protocol
	case r.Destination.Port() == PortHTTP || r.Preamble == ProxyRequest:
		return HTTP1
	}
	return TLS
}

// Route is the decision on a connection whose far end has not been chosen yet.
type Route struct {
	Verdict

	// ByName means that the connection goes to one of its name's addresses that
	// Answer allows. Otherwise it goes where the client sent it.
	ByName bool

	// Read means that the proxy reads each request, for an HTTP rule or a credential binding.
	Read bool
}

// Connection is Route for an Ordinary preamble.
func (e Evaluator) Connection(destination netip.AddrPort, name Name, lease Lease) Route {
	return e.Route(Relay{Destination: destination, Name: name}, lease)
}

// Route judges a connection by its destination and its preamble. lease is what
// the subject's lookups have earned the destination.
func (e Evaluator) Route(r Relay, lease Lease) Route {
	// What the address rules deny is dropped by the kernel, whatever the name.
	if gate := e.Flow(tcpFlow(r.Destination), Lease{Always: lease.Always}); gate.deniesByRule() {
		return Route{Verdict: gate}
	}
	mustRead := e.MustRead(r)
	read := (mustRead || e.isBound(r)) && e.canRead(r) && !r.Unread
	switch {
	case mustRead && !read:
		return Route{Verdict: e.refuseUnread(r)}
	case !read && e.JudgesByAddress():
		return Route{Verdict: e.Flow(tcpFlow(r.Destination), lease)}
	}
	route := e.routeByPreamble(r, lease)
	route.Read = read && route.Allowed
	return route
}

func (e Evaluator) routeByPreamble(r Relay, lease Lease) Route {
	switch {
	case r.Preamble == ProxyRequest && r.namesAHost():
		return Route{Verdict: e.proxyRequest(r, lease)}
	case r.Name == "" && r.Preamble != Greeting && IsWebPort(r.Destination.Port()):
		return Route{Verdict: e.byAddress(r.Destination, Lease{Blocked: lease.Blocked})}
	case r.Name == "":
		return Route{Verdict: e.byAddress(r.Destination, lease)}
	}
	name := e.nameOnPort(r.Name, r.Destination.Port())
	if name.deniesByRule() {
		return Route{Verdict: name}
	}
	// A client may have a reason to choose an address that a rule allows, such as a hosts file.
	address := e.byAddress(r.Destination, Lease{})
	if name.Reason == ReasonDefault || address.allowsByRule() {
		return Route{Verdict: address}
	}
	return Route{Verdict: name, ByName: true}
}

// namesAHost reports whether the preamble has a host other than the destination's own address.
func (r Relay) namesAHost() bool {
	return r.Name != "" || r.TargetAddr.IsValid() && r.TargetAddr != r.Destination.Addr()
}

// proxyRequest judges both the host that a request asks for and the peer that gets the request.
func (e Evaluator) proxyRequest(r Relay, lease Lease) Verdict {
	port := cmp.Or(r.TargetPort, r.Destination.Port())
	var host Verdict
	if r.Name != "" {
		host = e.nameOnPort(r.Name, port)
		lease.Blocked = false // an address of a denied name stays open to the other names on it
	} else {
		host = e.Flow(tcpFlow(netip.AddrPortFrom(r.TargetAddr, port)), Lease{})
	}
	switch {
	case host.Allowed:
		return e.byAddress(r.Destination, lease)
	case host.Reason == ReasonRule || host.Reason == ReasonDenyAlways:
		return host
	}
	return e.byAddress(r.Destination, Lease{Blocked: lease.Blocked})
}

// nameOnPort is Name, except that a rule for other ports leaves the decision to the default.
func (e Evaluator) nameOnPort(name Name, port uint16) Verdict {
	verdict := e.Name(name)
	if len(verdict.Ports) > 0 && !verdict.Ports.Contains(port) {
		return Verdict{Allowed: e.Policy.defaultAllow, Reason: ReasonDefault}
	}
	return verdict
}

func (v Verdict) allowsByRule() bool { return v.Allowed && v.Reason != ReasonDefault }
func (v Verdict) deniesByRule() bool { return !v.Allowed && v.Reason != ReasonDefault }

// FullName returns the name under which a connection to addr is judged. A client that
// has found "minio" through the search list still sends "Host: minio". leased holds the
// names through which the subject has a lease for addr. A name that a rule denies is
// never replaced, so a wildcard record in a search domain cannot lift that rule.
func (e Evaluator) FullName(name Name, addr netip.Addr, leased []Name) Name {
	if name == "" || slices.Contains(leased, name) || !e.leasable(addr) || e.Name(name).deniesByRule() {
		return name
	}
	for _, full := range e.Pod.SearchList(name) {
		if slices.Contains(leased, full) {
			return full
		}
	}
	return name
}

// FallbackNames returns the names that the client may have meant by Destination, out of
// the names through which the subject has a lease for it. If Destination cannot be reached,
// an address that all these names have may be judged and dialled in its place. The client
// cannot try that address itself, because the proxy has already accepted its connection.
func (r Relay) FallbackNames(leased []Name) []Name {
	switch {
	case r.Preamble == ProxyRequest:
		return nil
	case r.Name == "":
		return leased
	case slices.Contains(leased, r.Name):
		return []Name{r.Name}
	}
	return nil
}

// Answer judges one address of a name that Route sends ByName. via holds
// the CNAME targets that led to it.
func (e Evaluator) Answer(name Name, via []Name, answer netip.AddrPort) Verdict {
	verdict := e.CheckCNAMEs(e.Name(name), via)
	if !verdict.Allowed {
		return verdict
	}
	flow := tcpFlow(answer)
	opens := verdict
	opens.HTTPOnly = false // such a name earns no lease, but the proxy may dial it
	switch address := e.Flow(flow, e.LeaseFor(opens, flow.Addr)); {
	case address.Reason == ReasonDefault && !e.leasable(flow.Addr):
		return Verdict{Reason: ReasonInternal}
	case !address.Allowed:
		return address
	}
	return verdict
}

// Relay judges whether r may start, or go on, towards r.Peer. lease is that of r.Destination.
func (e Evaluator) Relay(r Relay, lease Lease) Verdict {
	route := e.Route(r, lease)
	peer := netip.AddrPortFrom(r.Peer, r.Destination.Port())
	switch {
	case !route.Allowed, !route.ByName && r.ByAddress:
		return route.Verdict
	case !route.ByName && !e.nameOnPort(r.Name, peer.Port()).allowsByRule():
		// The rule that chose the peer has gone, so the peer's address must be allowed by itself.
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
	return e.CheckCNAMEs(route.Verdict, r.Via)
}

func (e Evaluator) byAddress(to netip.AddrPort, lease Lease) Verdict {
	if e.Policy.defaultAllow {
		lease.Open = false // a name that only the default allows must not lift the check below
	}
	verdict := e.Flow(tcpFlow(to), lease)
	// An allow_out policy that names a host is proxied in every mode, and there its default opens no
	// internal address. One that names no host must not lose what the kernel would give it.
	guardsInternal := e.Policy.dialect == AllowOut && len(e.Policy.nameRules) > 0
	if verdict.Allowed && verdict.Reason == ReasonDefault && guardsInternal && e.Pod.Internal(to.Addr()) {
		return Verdict{Reason: ReasonInternal}
	}
	return verdict
}

func tcpFlow(to netip.AddrPort) Flow {
	return Flow{Addr: to.Addr().Unmap().WithZone(""), TCP: true, Port: to.Port()}
}
