package inspect

import (
	"fmt"
	"net/netip"
	"slices"

	"fastlet-egress/internal/policy"
)

// path judges the flow to one address.
func (q *explainer) path(addr netip.Addr) Path {
	if path, decided := q.bypass(addr); decided {
		return path
	}
	lease := q.lease(addr)
	verdict := q.rules.Flow(q.flow(addr), lease.Lease)
	proxy := undecided(LayerProxy, "not in use for this subject")
	if q.rules.Proxied() || q.rules.Intercepted() && q.rules.Pod.Intercepts(q.Port) {
		proxy.Detail = "takes only TCP"
		if q.Protocol == TCP {
			verdict, proxy = q.throughProxy(addr, lease.Lease)
		}
	}
	// A verdict that comes from a lease has no place. Show the place of the name rule
	// that led to the lease.
	byLease := verdict.Reason == policy.ReasonLease || verdict.Reason == policy.ReasonAllowAlways || verdict.Reason == policy.ReasonRule
	if byLease && verdict.Place.File == "" && lease.cause.Allowed == verdict.Allowed && lease.cause.Place.File != "" {
		verdict.Place = lease.cause.Place
	} else if verdict.Reason == policy.ReasonLease && q.rules.Policy.DefaultAllow() {
		verdict.Reason = policy.ReasonDefault
	}
	path := Path{
		Decision: Decision{Allowed: verdict.Allowed, Rule: verdict.Rule(), Change: q.advise(addr, verdict, lease)},
		Layers:   []Layer{q.addressLayer(addr), q.portLayer(addr), q.leaseLayer(addr, lease), proxy},
	}
	// The proxy refuses in the HTTP rule's name what it cannot read, and judgeRequest says why.
	if q.hasHTTPRules() && (path.Allowed || verdict.Place == q.lookup.Place) {
		q.judgeRequest(&path)
	}
	return path
}

// bypass covers the flows that the kernel settles before it asks any policy.
func (q *explainer) bypass(addr netip.Addr) (_ Path, decided bool) {
	decide := func(layer LayerName, verdict Verdict, rule, detail, change string) (Path, bool) {
		return Path{Decision: Decision{Allowed: verdict == Allow, Rule: rule, Change: change}, Layers: []Layer{{layer, verdict, rule, detail}}}, true
	}
	pod, isDNS := q.rules.Pod, q.Port == policy.PortDNS
	isThePod := slices.Contains(pod.Addrs, addr) || addr == q.Subject.Gateway
	switch {
	case !pod.Sidecar && addr.Is6():
		return decide(LayerAddress, Deny, "ipv6", "slots have no IPv6", "use an IPv4 address")
	case isDNS && slices.Contains(q.ExemptResolvers, addr):
		return decide(LayerPort, Allow, "NAMESERVER_EXEMPT", "queries to this resolver are not redirected", "take the address out of NAMESERVER_EXEMPT")
	case isDNS && (isThePod || pod.Sidecar && pod.Local(addr)):
		return decide(LayerPort, Allow, policy.ReasonDNSPort.String(), "this is the DNS proxy, which judges each name", "")
	case isDNS:
		return Path{}, false
	case pod.Sidecar && pod.Local(addr):
		return decide(LayerAddress, Allow, policy.ReasonLocal.String(), "loopback and the pod's own addresses are always reachable", "")
	case pod.NamesOnly:
		return decide(LayerAddress, Allow, "MODE=dns", "addresses and ports are not enforced in this mode", "deny the name, or set MODE=dns+nft to enforce addresses and ports")
	case isThePod && q.Protocol != ICMP && q.PodPorts.Contains(q.Port):
		return decide(LayerPort, Allow, "POD_PORTS", "a port of the pod that is open to every active sandbox", "take the port out of POD_PORTS")
	case addr == q.Subject.Gateway && q.Protocol == ICMP:
		return decide(LayerAddress, Allow, policy.ReasonLocal.String(), "a sandbox may always ping its gateway", "")
	}
	return Path{}, false
}

// addressLayer asks about a flow without ports, which only rules for addresses can match.
func (q *explainer) addressLayer(addr netip.Addr) Layer {
	switch verdict := q.rules.Flow(policy.Flow{Addr: addr}, policy.Lease{}); verdict.Reason {
	case policy.ReasonLocal:
		return q.layer(LayerAddress, verdict, "the pod itself, or one of its sandboxes")
	case policy.ReasonChainedProxy:
		return q.layer(LayerAddress, verdict, "the chained proxy's address, through which a sandbox could reach anything")
	case policy.ReasonDefault:
		if verdict.Allowed {
			return undecided(LayerAddress, "no rule for the address; the default is allow")
		}
		return undecided(LayerAddress, "no rule for the address; the default is deny")
	default:
		return q.layer(LayerAddress, verdict, "a rule covers the address")
	}
}

// portLayer reports the rules that depend on the port.
func (q *explainer) portLayer(addr netip.Addr) Layer {
	verdict := q.rules.Flow(q.flow(addr), policy.Lease{})
	switch verdict.Reason {
	case policy.ReasonDNSPort:
		return q.layer(LayerPort, verdict, "port 53 never reaches the address: the DNS proxy answers in its place")
	case policy.ReasonDoT:
		return q.layer(LayerPort, verdict, "DNS over TLS or QUIC would get round the rules for names")
	case policy.ReasonDoH:
		return q.layer(LayerPort, verdict, "port 443 is blocked here, against DNS over HTTPS")
	case policy.ReasonPortCap:
		return q.layer(LayerPort, verdict, "outside reachable.ports.cap, which has "+joinFirstFew(portRanges(q.rules.Overlay.PortCap)))
	}
	if len(q.byPlace[verdict.Place].Ports) > 0 {
		return q.layer(LayerPort, verdict, "a rule covers the port")
	}
	if q.Protocol == TCP && q.rules.Overlay.PortCap.Contains(q.Port) {
		return undecided(LayerPort, "within reachable.ports.cap")
	}
	return undecided(LayerPort, "no rule for the port")
}

func portRanges(ports policy.Ports) (single []policy.Ports) {
	for i := range ports {
		single = append(single, ports[i:i+1])
	}
	return single
}

// leaseState is the lease that an address would have once the sandbox has looked the name up.
type leaseState struct {
	policy.Lease
	held  policy.Lease   // the part that the lease book has now
	name  policy.Name    // the name that led to the lease, if it is known
	cause policy.Verdict // the verdict on that name
}

func (q *explainer) lease(addr netip.Addr) leaseState {
	s := leaseState{held: q.Subject.Book.LeaseFor(q.flow(addr), q.now)}
	known, named := q.Subject.Book.Name(addr)
	var earned policy.Lease
	// An alias's leases belong to the name that was first asked.
	if q.Name != "" && (q.lookup.Reason != policy.ReasonAlias || !named) {
		s.name, s.cause = q.Name, q.lookup.Verdict
		earned = q.rules.LeaseFor(s.cause, addr)
	}
	s.Lease = s.held.Join(earned)
	throughAnother := !q.opens(earned) && q.opens(s.held) || s.held.Blocked || s.held.Always && !earned.Always
	if named && (s.name == "" || throughAnother) {
		s.name, s.cause = known, q.rules.Name(known)
	}
	return s
}

func (q *explainer) opens(lease policy.Lease) bool {
	return lease.Always || lease.Open || q.Protocol == TCP && lease.Ports.Contains(q.Port)
}

// isInternal reports whether addr is internal and outside leasable.cidrs, so that no name opens it.
func (q *explainer) isInternal(addr netip.Addr) bool {
	return !q.rules.LeaseFor(policy.Verdict{Allowed: true, Reason: policy.ReasonAllowAlways}, addr).Always
}

func (q *explainer) leaseLayer(addr netip.Addr, s leaseState) Layer {
	through := ""
	if s.name != "" {
		through = " through " + string(s.name)
	}
	droppedName, droppedByReload := q.Subject.Book.DroppedByReload(q.rules, q.flow(addr), q.now)
	switch {
	case s.Blocked && !s.Always:
		return Layer{LayerLease, Deny, s.cause.Rule(), "closed as the address of a denied name" + through}
	case q.rules.Policy.DefaultAllow() && !s.Always:
		return undecided(LayerLease, "not needed under default allow")
	case q.opens(s.held):
		return Layer{LayerLease, Allow, s.rule(), "held now" + through}
	case q.opens(s.Lease):
		return Layer{LayerLease, Allow, s.rule(), "none yet; the sandbox's own lookup earns one"}
	case s.cause.HTTPOnly:
		return undecided(LayerLease, "a rule with http earns none, so that only requests through the proxy get to the host")
	case droppedByReload:
		return undecided(LayerLease, fmt.Sprintf("a reload dropped the lease through %s, which keep.leases would have kept; a new lookup would be needed", droppedName))
	case len(s.Ports) > 0:
		return undecided(LayerLease, fmt.Sprintf("opens only TCP %s%s", s.Ports, through))
	case s.name != "" && q.isInternal(addr):
		return undecided(LayerLease, "a name never opens an internal address outside leasable.cidrs")
	case q.rules.Policy.Dialect() == policy.Tenant:
		return undecided(LayerLease, "names earn none under a tenant policy")
	case s.name != "":
		return undecided(LayerLease, "the lease"+through+" has ended; a new lookup would be needed")
	}
	return undecided(LayerLease, "no lookup has led to this address")
}

func (s leaseState) rule() string {
	if s.cause.Allowed && s.cause.Place.File != "" {
		return s.cause.Rule()
	}
	return policy.ReasonLease.String()
}

// throughProxy judges a proxied connection. On ports 80 and 443 it assumes that the client
// sends the name as its SNI or Host. On other ports the client may send no name, so the
// connection counts as allowed if it passes either with the name or without.
func (q *explainer) throughProxy(addr netip.Addr, lease policy.Lease) (policy.Verdict, Layer) {
	to := netip.AddrPortFrom(addr, q.Port)
	if gate := q.rules.Flow(q.flow(addr), policy.Lease{Always: lease.Always}); !gate.Allowed && gate.Reason != policy.ReasonDefault {
		return q.rules.Connection(to, q.Name, lease).Verdict, undecided(LayerProxy, "the kernel drops it first")
	}
	if q.SSH {
		verdict := q.rules.Route(policy.Relay{Destination: to, Preamble: policy.Greeting}, lease).Verdict
		return verdict, q.layer(LayerProxy, verdict, "SSH sends no name, so its address is judged, and a lease counts on any port")
	}
	nameless := q.rules.Connection(to, "", lease).Verdict
	if q.Name == "" {
		detail := "with no SNI or Host, judged by its address"
		if policy.IsWebPort(q.Port) && !q.rules.JudgesByAddress() {
			detail += "; no lease counts on this port, except for SSH"
		}
		return nameless, q.layer(LayerProxy, nameless, detail)
	}
	name := q.Name
	if q.shortName != "" {
		// The client sends the name that it has. Its lookup has leased the address under the full name.
		name = q.rules.FullName(q.shortName, addr, []policy.Name{q.Name})
	}
	relay := policy.Relay{Destination: to, Name: name, Protocol: policy.HTTP1, Via: q.via, Peer: addr}
	if q.TLS {
		relay.Protocol = policy.TLS
	}
	route := q.rules.Route(relay, lease)
	relay.ByName, relay.ByAddress = route.ByName, !route.ByName
	named := q.rules.Relay(relay, lease)
	switch {
	case !named.Allowed && q.rules.MustRead(relay) && !route.Read && q.rules.Name(name).HTTPOnly && named.Place == q.lookup.Place:
		return named, q.layer(LayerProxy, named, "its requests must be read, and cannot be")
	case q.rules.JudgesByAddress() && !route.Read:
		return named, q.layer(LayerProxy, named, "no credential is bound to the host, so the address and its lease decide")
	case named.Allowed && route.Read && q.rules.Vault != nil && q.rules.Vault.Binds(q.TLS, name):
		return named, q.layer(LayerProxy, named, "a credential is bound to the host, so the proxy reads its requests")
	case !named.Allowed && nameless.Allowed && !policy.IsWebPort(q.Port):
		return nameless, q.layer(LayerProxy, nameless, "only if the client sends no SNI or Host; with this one it is "+named.String())
	case route.ByName:
		return named, q.layer(LayerProxy, named, "by its SNI or Host, which the proxy resolves itself")
	case named.Allowed && named.Reason != policy.ReasonDefault:
		return named, q.layer(LayerProxy, named, "a rule allows the address itself, so the proxy dials the address that the client chose")
	case !named.Allowed && named.Place != policy.Place{}:
		return named, q.layer(LayerProxy, named, fmt.Sprintf("a rule denies %s, which the client sends as its SNI or Host", name))
	}
	return named, q.layer(LayerProxy, named, "no rule allows this SNI or Host on this port, so the address decides and no lease counts")
}
