package inspect

import (
	"fmt"
	"net/netip"
	"slices"

	"fastlet-egress/internal/policy"
)

// path judges the flow to one address.
func (q *inquiry) path(addr netip.Addr) Path {
	if path, decided := q.bypass(addr); decided {
		return path
	}
	lease := q.lease(addr)
	verdict := q.rules.Flow(q.flow(addr), lease.Lease)
	proxy := silent(LayerProxy, "not in use for this subject")
	if q.rules.Proxied() {
		proxy.Detail = "takes only TCP"
		if q.Protocol == TCP {
			verdict, proxy = q.throughProxy(addr, lease.Lease)
		}
	}
	// A lease has no place of its own: it is there because of a name's rule.
	byLease := verdict.Reason == policy.ReasonLease || verdict.Reason == policy.ReasonAllowAlways || verdict.Reason == policy.ReasonRule
	if byLease && verdict.Place.File == "" && lease.cause.Allowed == verdict.Allowed && lease.cause.Place.File != "" {
		verdict.Place = lease.cause.Place
	} else if verdict.Reason == policy.ReasonLease && q.rules.Policy.DefaultAllow() {
		verdict.Reason = policy.ReasonDefault
	}
	return Path{
		Decision: Decision{verdict.Allowed, verdict.Rule(), q.change(addr, verdict, lease)},
		Layers:   []Layer{q.addressLayer(addr), q.portLayer(addr), q.leaseLayer(addr, lease), proxy},
	}
}

// bypass covers the flows that the kernel settles before it asks any policy.
func (q *inquiry) bypass(addr netip.Addr) (_ Path, decided bool) {
	settled := func(layer LayerName, verdict Verdict, rule, detail, change string) (Path, bool) {
		return Path{Decision: Decision{verdict == Allow, rule, change}, Layers: []Layer{{layer, verdict, rule, detail}}}, true
	}
	pod, isDNS := q.rules.Pod, q.Port == policy.PortDNS
	isThePod := slices.Contains(pod.Addrs, addr) || addr == q.Subject.Gateway
	switch {
	case !pod.Sidecar && addr.Is6():
		return settled(LayerAddress, Deny, "ipv6", "slots have no IPv6", "use an IPv4 address")
	case isDNS && slices.Contains(q.ExemptResolvers, addr):
		return settled(LayerPort, Allow, "NAMESERVER_EXEMPT", "queries to this resolver are not redirected", "take the address out of NAMESERVER_EXEMPT")
	case isDNS && (isThePod || pod.Sidecar && pod.Local(addr)):
		return settled(LayerPort, Allow, policy.ReasonDNSPort.String(), "this is the DNS proxy, which judges each name", "")
	case isDNS:
		return Path{}, false
	case pod.Sidecar && pod.Local(addr):
		return settled(LayerAddress, Allow, policy.ReasonLocal.String(), "loopback and the pod's own addresses are always reachable", "")
	case pod.NamesOnly:
		return settled(LayerAddress, Allow, "MODE=dns", "addresses and ports are not enforced in this mode", "deny the name, or set MODE=dns+nft to enforce addresses and ports")
	case isThePod && q.Protocol != ICMP && q.PodPorts.Contains(q.Port):
		return settled(LayerPort, Allow, "POD_PORTS", "a port of the pod that is open to every active sandbox", "take the port out of POD_PORTS")
	case addr == q.Subject.Gateway && q.Protocol == ICMP:
		return settled(LayerAddress, Allow, policy.ReasonLocal.String(), "a sandbox may always ping its gateway", "")
	}
	return Path{}, false
}

// addressLayer asks about a flow without ports, which only rules for addresses can match.
func (q *inquiry) addressLayer(addr netip.Addr) Layer {
	switch verdict := q.rules.Flow(policy.Flow{Addr: addr}, policy.Lease{}); verdict.Reason {
	case policy.ReasonLocal:
		return q.layer(LayerAddress, verdict, "the pod itself, or one of its sandboxes")
	case policy.ReasonDefault:
		if verdict.Allowed {
			return silent(LayerAddress, "no rule for the address; the default is allow")
		}
		return silent(LayerAddress, "no rule for the address; the default is deny")
	default:
		return q.layer(LayerAddress, verdict, "a rule covers the address")
	}
}

// portLayer shows what the port changes about that.
func (q *inquiry) portLayer(addr netip.Addr) Layer {
	verdict := q.rules.Flow(q.flow(addr), policy.Lease{})
	switch verdict.Reason {
	case policy.ReasonDNSPort:
		return q.layer(LayerPort, verdict, "port 53 never reaches the address: the DNS proxy answers in its place")
	case policy.ReasonDoT:
		return q.layer(LayerPort, verdict, "DNS over TLS or QUIC would get round the rules for names")
	case policy.ReasonDoH:
		return q.layer(LayerPort, verdict, "port 443 is blocked here, against DNS over HTTPS")
	case policy.ReasonPortCap:
		return q.layer(LayerPort, verdict, "outside reachable.ports.cap, which has "+joined(portRanges(q.rules.Overlay.PortCap)))
	}
	if len(q.written[verdict.Place].Ports) > 0 {
		return q.layer(LayerPort, verdict, "a rule covers the port")
	}
	if q.Protocol == TCP && q.rules.Overlay.PortCap.Contains(q.Port) {
		return silent(LayerPort, "within reachable.ports.cap")
	}
	return silent(LayerPort, "no rule for the port")
}

func portRanges(ports policy.Ports) (single []policy.Ports) {
	for i := range ports {
		single = append(single, ports[i:i+1])
	}
	return single
}

// standing is what an address has from the book, and from the lookup that the sandbox would make.
type standing struct {
	policy.Lease
	held  policy.Lease
	name  policy.Name    // that earned it, if known
	cause policy.Verdict // of that name
}

func (q *inquiry) lease(addr netip.Addr) standing {
	s := standing{held: q.Subject.Book.Lease(addr, q.now)}
	known, named := q.Subject.Book.Name(addr)
	var earned policy.Lease
	// An alias's leases belong to the name that was first asked.
	if q.Name != "" && (q.lookup.Reason != policy.ReasonAlias || !named) {
		s.name, s.cause = q.Name, q.lookup.Verdict
		earned = q.rules.Earns(s.cause, addr)
	}
	s.Lease = s.held.Join(earned)
	throughAnother := !q.opens(earned) && q.opens(s.held) || s.held.Blocked || s.held.Always && !earned.Always
	if named && (s.name == "" || throughAnother) {
		s.name, s.cause = known, q.rules.Name(known)
	}
	return s
}

func (q *inquiry) opens(lease policy.Lease) bool {
	return lease.Always || lease.Open || q.Protocol == TCP && lease.Ports.Contains(q.Port)
}

// internal reports whether it is only the address that keeps an allowed name from opening it.
func (q *inquiry) internal(addr netip.Addr) bool {
	return !q.rules.Earns(policy.Verdict{Allowed: true, Reason: policy.ReasonAllowAlways}, addr).Always
}

func (q *inquiry) leaseLayer(addr netip.Addr, s standing) Layer {
	through := ""
	if s.name != "" {
		through = " through " + string(s.name)
	}
	switch {
	case s.Blocked && !s.Always:
		return Layer{LayerLease, Deny, s.cause.Rule(), "closed as the address of a denied name" + through}
	case q.rules.Policy.DefaultAllow() && !s.Always:
		return silent(LayerLease, "not needed under default allow")
	case q.opens(s.held):
		return Layer{LayerLease, Allow, s.rule(), "held now" + through}
	case q.opens(s.Lease):
		return Layer{LayerLease, Allow, s.rule(), "none yet; the sandbox's own lookup earns one"}
	case len(s.Ports) > 0:
		return silent(LayerLease, fmt.Sprintf("opens only TCP %s%s", s.Ports, through))
	case s.name != "" && q.internal(addr):
		return silent(LayerLease, "a name never opens an internal address outside leasable.cidrs")
	case q.rules.Policy.Dialect() == policy.Tenant:
		return silent(LayerLease, "names earn none under a tenant policy")
	case s.name != "":
		return silent(LayerLease, "the one"+through+" has ended; a new lookup would be needed")
	}
	return silent(LayerLease, "no lookup has led to this address")
}

func (s standing) rule() string {
	if s.cause.Allowed && s.cause.Place.File != "" {
		return s.cause.Rule()
	}
	return policy.ReasonLease.String()
}

// throughProxy takes a client on a web port to show the name it was given. On
// other ports it may or may not, and either way that works will do.
func (q *inquiry) throughProxy(addr netip.Addr, lease policy.Lease) (policy.Verdict, Layer) {
	to := netip.AddrPortFrom(addr, q.Port)
	if gate := q.rules.Flow(q.flow(addr), policy.Lease{Always: lease.Always}); !gate.Allowed && gate.Reason != policy.ReasonDefault {
		return q.rules.Connection(to, q.Name, lease).Verdict, silent(LayerProxy, "the kernel drops it first")
	}
	nameless := q.rules.Connection(to, "", lease).Verdict
	if q.Name == "" {
		detail := "with no SNI or Host, judged by its address"
		if policy.WebPort(q.Port) {
			detail += "; no lease counts on this port"
		}
		return nameless, q.layer(LayerProxy, nameless, detail)
	}
	route := q.rules.Connection(to, q.Name, lease)
	named := q.rules.Relay(policy.Relay{Destination: to, Name: q.Name, Via: q.via, Peer: addr, ByName: route.ByName, ByAddress: !route.ByName}, lease)
	switch {
	case !named.Allowed && nameless.Allowed && !policy.WebPort(q.Port):
		return nameless, q.layer(LayerProxy, nameless, "only if the client sends no SNI or Host; with this one it is "+named.String())
	case route.ByName:
		return named, q.layer(LayerProxy, named, "by its SNI or Host, which the proxy resolves itself")
	}
	return named, q.layer(LayerProxy, named, "no rule allows this SNI or Host on this port, so the address decides and no lease counts")
}
