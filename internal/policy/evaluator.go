package policy

import (
	"net/netip"
	"slices"
)

// The ports that are treated specially.
const (
	PortDNS   = 53
	PortHTTP  = 80
	PortHTTPS = 443
	PortDoT   = 853
)

// Evaluator makes the decisions for one active subject, under one revision of its
// policy and one of the operator's rules.
// No pointer may be nil.
type Evaluator struct {
	Pod     *Pod
	Overlay *Overlay
	Policy  *Policy

	// Vault is nil if the subject has no credential bindings, or interception is off.
	Vault BoundHosts
}

// Name judges a name. The first match wins: deny.always, allow.always, the
// subject's rules in order, its default.
func (e Evaluator) Name(name Name) Verdict {
	if place, ok := e.Overlay.Deny.MatchName(name); ok {
		return Verdict{Reason: ReasonDenyAlways, Place: place}
	}
	if place, ok := e.Overlay.Allow.MatchName(name); ok {
		return Verdict{Allowed: true, Reason: ReasonAllowAlways, Place: place}
	}
	switch verdict, found := e.Policy.matchName(name); {
	case verdict.HTTPOnly:
		return e.httpVerdict(verdict)
	case found:
		return verdict
	}
	return Verdict{Allowed: e.Policy.defaultAllow, Reason: ReasonDefault}
}

// Flow is where a sandbox wants to send. Port is zero for protocols without ports.
type Flow struct {
	Addr netip.Addr
	TCP  bool
	Port uint16
}

// Flow judges a new flow that is not redirected, given the lease that the
// subject holds for the flow's address. The kernel gives the same answer.
func (e Evaluator) Flow(f Flow, lease Lease) Verdict {
	if verdict, decided := e.fixedDenial(f); decided {
		return verdict
	}
	if place, ok := e.Overlay.Allow.MatchAddr(f.Addr); ok {
		return Verdict{Allowed: true, Reason: ReasonAllowAlways, Place: place}
	}
	if lease.Always {
		return Verdict{Allowed: true, Reason: ReasonAllowAlways}
	}
	r, found := decideAddress(e.Policy.addrRules, f)
	switch {
	case found && !r.allow:
		return Verdict{Reason: ReasonRule, Place: r.place}
	case lease.Blocked:
		return Verdict{Reason: ReasonRule}
	case found:
		return Verdict{Allowed: true, Reason: ReasonRule, Place: r.place}
	case lease.Open || f.TCP && lease.Ports.Contains(f.Port):
		return Verdict{Allowed: true, Reason: ReasonLease}
	}
	return Verdict{Allowed: e.Policy.defaultAllow, Reason: ReasonDefault}
}

// fixedDenial applies the denials that no policy, lease or allow.always lifts.
func (e Evaluator) fixedDenial(f Flow) (verdict Verdict, denied bool) {
	switch {
	case f.Port == PortDNS:
		return Verdict{Reason: ReasonDNSPort}, true
	case e.Pod.Local(f.Addr):
		return Verdict{Reason: ReasonLocal}, true
	case slices.Contains(e.Pod.ChainAddrs, EmbeddedIPv4(f.Addr)):
		return Verdict{Reason: ReasonChainedProxy}, true
	case f.Port == PortDoT:
		return Verdict{Reason: ReasonDoT}, true
	case f.TCP && f.Port == PortHTTPS && e.blocksDoH(f.Addr):
		return Verdict{Reason: ReasonDoH}, true
	case f.TCP && len(e.Overlay.PortCap) > 0 && !e.Overlay.PortCap.Contains(f.Port):
		return Verdict{Reason: ReasonPortCap}, true
	}
	if place, ok := e.Overlay.Deny.MatchAddr(f.Addr); ok {
		return Verdict{Reason: ReasonDenyAlways, Place: place}, true
	}
	return Verdict{}, false
}

func (e Evaluator) blocksDoH(addr netip.Addr) bool {
	_, listed := e.Pod.DoHServers.MatchAddr(addr)
	return e.Pod.BlockDoH && (listed || e.Pod.DoHServers.Len() == 0)
}

// Proxied reports whether the subject's TCP goes through the proxy.
func (e Evaluator) Proxied() bool {
	ownNames := len(e.Policy.nameRules) > 0
	if e.Policy.dialect == AllowOut && ownNames || e.Policy.hasHTTP {
		return !e.Pod.NamesOnly
	}
	return e.Pod.Proxy && (ownNames || e.Overlay.Deny.HasNames() || e.Overlay.Allow.HasNames())
}

// Lease is the access to one address that a subject's DNS lookups have given it.
// The zero value gives none.
type Lease struct {
	Always  bool  // from a name in allow.always, so it outranks the subject's rules
	Open    bool  // from a name that the subject's policy allows
	Ports   Ports // like Open, but for these TCP ports only
	Blocked bool  // the address belongs to a name in deny_out
}

// Join returns the union of two leases.
func (l Lease) Join(other Lease) Lease {
	ports := l.Ports
	if len(other.Ports) > 0 {
		ports = MergePorts(slices.Concat(l.Ports, other.Ports)...)
	}
	return Lease{l.Always || other.Always, l.Open || other.Open, ports, l.Blocked || other.Blocked}
}

// LeaseFor returns the lease that a subject gets when a name resolves to addr. name is
// the verdict that LookupViaCNAMEs gave for the lookup.
func (e Evaluator) LeaseFor(name Verdict, addr netip.Addr) Lease {
	switch {
	case !name.Allowed || !e.leasable(addr):
		return Lease{}
	case name.Reason == ReasonAllowAlways:
		return Lease{Always: true}
	case name.HTTPOnly:
		// A lease would admit connections that show no name. The proxy needs none to dial a name.
		return Lease{}
	case e.Policy.dialect == Tenant:
		return Lease{}
	}
	return Lease{Open: len(name.Ports) == 0, Ports: name.Ports}
}

func (e Evaluator) leasable(addr netip.Addr) bool {
	_, listed := e.Overlay.Leasable.MatchAddr(addr)
	return listed || !e.Pod.Internal(addr)
}
