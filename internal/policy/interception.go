package policy

import (
	"fmt"
	"net/netip"
	"slices"
)

// Interception is what the settings say about decrypting connections and about the chained proxy.
type Interception struct {
	// Enabled lets vaults put credentials into requests.
	Enabled bool

	// HasCA says that there is a certificate authority to sign leaves with.
	HasCA bool

	// ExtraPorts carry HTTP and HTTPS, beside 80 and 443.
	ExtraPorts Ports

	// PassThrough holds the names that are never decrypted.
	PassThrough List

	// Chained sends what is allowed on the intercepted ports through another proxy, except to ChainBypass.
	Chained     bool
	ChainBypass List
}

// BoundHosts is what the evaluator needs to know of a subject's vault.
type BoundHosts interface {
	// Binds reports whether a credential binding covers a host, over TLS or in plain text.
	Binds(tls bool, host Name) bool
}

// InterceptedPorts are the ports on which requests can be read.
func (p *Pod) InterceptedPorts() Ports {
	return MergePorts(append(PortsOf(PortHTTP, PortHTTPS), p.Interception.ExtraPorts...)...)
}

// Intercepted reports whether the subject's TCP on the intercepted ports goes
// through the proxy, even if the subject is not Proxied.
func (e Evaluator) Intercepted() bool { return e.Vault != nil || e.Pod.Interception.Chained }

// Intercepts reports whether a port is one of InterceptedPorts.
func (p *Pod) Intercepts(port uint16) bool {
	return IsWebPort(port) || p.Interception.ExtraPorts.Contains(port)
}

// JudgesByAddress reports whether the subject's connections reach the proxy only because of a vault
// or the chained proxy. Those that the proxy does not read get the verdict that the kernel would give.
func (e Evaluator) JudgesByAddress() bool { return e.Intercepted() && !e.Proxied() }

// MustRead reports whether an HTTP rule could be evaded if the connection passed unread. That
// holds for all plain HTTP on the intercepted ports, because a later request may name another host.
func (e Evaluator) MustRead(r Relay) bool {
	if !e.Policy.HasHTTPRules() {
		return false
	}
	hasRules := r.Name != "" && e.Name(r.Name).HTTPOnly
	if !e.Pod.Intercepts(r.Destination.Port()) {
		return hasRules && r.Preamble == ProxyRequest
	}
	return hasRules || r.protocol() == HTTP1 || r.protocol() == HTTP2
}

func (e Evaluator) canRead(r Relay) bool {
	return e.Pod.Intercepts(r.Destination.Port()) && (r.protocol() == HTTP1 || r.protocol() == TLS && e.Pod.CanDecrypt(r.Name))
}

// isBound reports whether a credential binding may apply to the connection.
func (e Evaluator) isBound(r Relay) bool {
	secure, wrongPort := r.protocol() == TLS, uint16(PortHTTPS)
	if secure {
		wrongPort = PortHTTP
	}
	return e.Vault != nil && r.Name != "" && r.Destination.Port() != wrongPort && e.Vault.Binds(secure, r.Name)
}

// refuseUnread is the verdict on a connection that must be read and is not.
func (e Evaluator) refuseUnread(r Relay) Verdict {
	if r.Name == "" {
		return Verdict{Reason: ReasonRule}
	}
	name := e.Name(r.Name)
	if !name.Allowed {
		return name
	}
	if !name.HTTPOnly {
		name.Place = Place{}
	}
	return Verdict{Reason: ReasonRule, Place: name.Place}
}

// ListsAlone reports whether an allow rule of the policy has exactly this address as its target.
func (e Evaluator) ListsAlone(to netip.AddrPort) bool {
	return slices.ContainsFunc(e.Policy.addrRules, func(r addrRule) bool {
		return r.allow && r.prefix.IsSingleIP() && r.matches(tcpFlow(to))
	})
}

// Tunnel is how an allowed connection leaves through the chained proxy.
type Tunnel struct {
	Target string // of the CONNECT
	Named  bool   // Target has the host's name, which the chained proxy resolves itself
}

// Tunnel returns false if the connection to r.Peer goes directly. leased holds the names through
// which the subject has a lease for that address. The chained proxy is given a name only if the
// policy allows that name on that port, as it would otherwise reach a host that nobody has judged.
func (e Evaluator) Tunnel(r Relay, leased []Name) (_ Tunnel, chained bool) {
	peer := netip.AddrPortFrom(r.Peer, r.Destination.Port())
	settings := &e.Pod.Interception
	if !settings.Chained || !e.Pod.Intercepts(peer.Port()) {
		return Tunnel{}, false
	}
	namesPeer := r.Name != "" && r.Preamble != ProxyRequest
	_, bypassAddr := settings.ChainBypass.MatchAddr(r.Peer)
	_, bypassName := settings.ChainBypass.MatchName(r.Name)
	// A client can write any name, so a name lets only its own addresses bypass.
	if bypassAddr || namesPeer && bypassName && (r.ByName || slices.Contains(leased, r.Name)) {
		return Tunnel{}, false
	}
	if namesPeer && e.nameOnPort(r.Name, peer.Port()).Allowed {
		return Tunnel{Target: fmt.Sprintf("%s:%d", r.Name, peer.Port()), Named: true}, true
	}
	return Tunnel{Target: peer.String()}, true
}
