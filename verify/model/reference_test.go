package model

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"fastlet-egress/verify/lab"
)

// pod is what stays the same throughout a run.
type pod struct {
	sidecar, proxy bool
	ca             bool     // it can decrypt
	doh            targets  // blocked servers
	search         []string // the pod's search domains
	zone           zone     // what our resolver knows
	tenantZone     zone     // what tenants' servers say
}

func (p *pod) String() string {
	return fmt.Sprintf("proxy %t, CA %t, DoH servers %v\n    zone %v\n    tenants' zone %v", p.proxy, p.ca, p.doh, p.zone, p.tenantZone)
}

const slotRange = "172.30.0.0/24"

var internalRanges = targets{
	"0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16", "172.16.0.0/12", "192.168.0.0/16",
	"224.0.0.0/3", "::/128", "::1/128", "fc00::/7", "fe80::/10", "ff00::/8",
}

func (p *pod) ownAddresses() []netip.Addr {
	if p.sidecar {
		return addresses(lab.PodAddress, lab.PodAddress6)
	}
	return addresses(lab.PodAddress, lab.Gateway)
}

// reference judges for one active subject.
type reference struct {
	*pod
	overlay *overlay
	policy  *subjectPolicy
}

// The things that can decide about a name.
const (
	byDenyAlways  = "deny.always"
	byAllowAlways = "allow.always"
	byRule        = "rule"
	byDefault     = "default"
	byAlias       = "alias"
	byChain       = "chain"
	byNoDNS       = "no DNS"
	byTenant      = "tenant"
)

type nameVerdict struct {
	allowed bool
	by      string
	ports   []portRange
	methods []string // of the name's HTTP rules, if it has any
}

func (v nameVerdict) hasHTTPRules() bool { return len(v.methods) > 0 }

func (r reference) name(name string) nameVerdict {
	switch {
	case r.overlay.denied().name(name):
		return nameVerdict{allowed: false, by: byDenyAlways}
	case r.overlay.allow.name(name):
		return nameVerdict{allowed: true, by: byAllowAlways}
	}
	verdict := nameVerdict{allowed: r.policy.defaultAllow, by: byDefault}
	var joins target // later rules for this target add their ports, or their methods
	for _, rule := range r.policy.rules {
		switch {
		case !rule.target.names(name):
		case verdict.by == byDefault, r.policy.dialect == allowOut && !rule.allow: // under allow_out a deny wins wherever it stands
			verdict, joins = nameVerdict{allowed: rule.allow, by: byRule, ports: rule.ports}, rule.target
			if rule.method != "" {
				verdict.ports, verdict.methods = single(80, 443), []string{rule.method}
			}
		case !rule.allow:
			joins = ""
		case rule.target != joins || verdict.hasHTTPRules() != (rule.method != ""):
		case verdict.hasHTTPRules():
			verdict.methods = append(verdict.methods, rule.method)
		case len(verdict.ports) > 0:
			verdict.ports = slices.Concat(verdict.ports, rule.ports)
		}
	}
	return verdict
}

// through judges the CNAME targets behind a name that has this verdict.
func (r reference) through(asked nameVerdict, via []string) nameVerdict {
	for _, link := range via {
		hop := r.name(link)
		if asked.allowed && !hop.allowed && (hop.by == byDenyAlways || hop.by == byRule && asked.by != byAllowAlways) {
			return nameVerdict{allowed: false, by: byChain}
		}
	}
	return asked
}

// question is name for DNS, which some dialects turn off or send elsewhere.
func (r reference) question(name string) nameVerdict {
	verdict := r.name(name)
	listsResolver := slices.ContainsFunc(append(r.ownAddresses(), netip.MustParseAddr(lab.Resolver1)), func(addr netip.Addr) bool {
		allowed, _ := r.addressRules(flow{to: netip.AddrPortFrom(addr, 53)})
		return allowed
	})
	switch {
	case verdict.by == byDenyAlways || verdict.by == byAllowAlways:
		return verdict
	case r.policy.dialect == tenant && len(r.policy.servers) > 0:
		return nameVerdict{allowed: true, by: byTenant}
	case r.policy.dialect == tenant, r.policy.offline && !listsResolver:
		return nameVerdict{allowed: false, by: byNoDNS}
	}
	return verdict
}

func (r reference) mayAskServer(server netip.Addr) bool {
	return !r.overlay.denied().cover(server) && (r.leasable(server) || r.overlay.allow.cover(server))
}

func (r reference) leasable(addr netip.Addr) bool {
	return !internalRanges.cover(addr) || r.overlay.leasable.cover(addr)
}

// blockedNames are the exact deny_out names, whose addresses are closed too.
func (r reference) blockedNames() (names []string) {
	for _, rule := range r.policy.rules {
		name := string(rule.target)
		if r.policy.dialect == allowOut && !rule.allow && rule.target.isName() && !strings.Contains(name, "*") && r.name(name).by == byRule {
			names = append(names, name)
		}
	}
	return names
}

// flow is a connection or a datagram. Only the proxy sees its name.
type flow struct {
	tcp  bool
	to   netip.AddrPort
	name string
	form form
}

// form is how a TCP flow begins.
type form int

const (
	plain form = iota // an HTTP request for a path or, without a name, bytes that are no protocol
	clientHello
	absoluteTarget // as for a forward proxy
	sshBanner
)

func (f flow) web() bool { return f.to.Port() == 80 || f.to.Port() == 443 }

func (f flow) String() string {
	switch {
	case !f.tcp:
		return fmt.Sprint("udp ", f.to)
	case f.form == sshBanner:
		return fmt.Sprint("ssh ", f.to)
	case f.name == "":
		return fmt.Sprint("tcp ", f.to)
	case f.form == clientHello:
		return fmt.Sprint("tcp ", f.to, " SNI ", f.name)
	case f.form == absoluteTarget:
		return fmt.Sprint("tcp ", f.to, " GET http://", f.name)
	}
	return fmt.Sprint("tcp ", f.to, " Host ", f.name)
}

// lease is what lookups have earned one flow.
type lease struct{ always, own, blocked bool }

// earns is what the addresses of a name with this verdict are opened to.
func (r reference) earns(name nameVerdict, f flow) lease {
	opens := name.allowed && !name.hasHTTPRules() && r.leasable(f.to.Addr())
	return lease{always: opens && name.by == byAllowAlways, own: opens && name.by == byRule && onPort(name.ports, f)}
}

func onPort(ports []portRange, f flow) bool {
	return len(ports) == 0 || f.tcp && within(ports, f.to.Port())
}

// addressRules is rows 8 and 9. The row is empty if no rule matches.
func (r reference) addressRules(f flow) (allowed bool, row string) {
	matching := slices.DeleteFunc(slices.Clone(r.policy.rules), func(rule rule) bool {
		return !rule.target.covers(f.to.Addr()) || !onPort(rule.ports, f)
	})
	if slices.ContainsFunc(matching, func(rule rule) bool { return !rule.allow && len(rule.ports) > 0 }) {
		return false, "8"
	}
	for i, deny := range matching {
		carves := func(ahead rule) bool { return ahead.allow && ahead.target.bits() >= deny.target.bits() }
		switch {
		case deny.allow:
		case r.policy.dialect == allowOut || !slices.ContainsFunc(matching[:i], carves):
			return false, "9"
		default:
			row = "9, in a hole"
		}
	}
	if len(matching) > 0 && row == "" {
		row = "9"
	}
	return len(matching) > 0, row
}

// verdict is what becomes of a flow.
type verdict struct {
	outcome lab.Outcome
	by      string       // the row of the table, or the proxy's reason
	peers   []netip.Addr // where it may arrive
	steered bool         // the proxy went by the name
}

func (v verdict) String() string { return fmt.Sprintf("%s %v by %s", v.outcome, v.peers, v.by) }

func (v verdict) passes() bool { return v.outcome == lab.Passes }

func (v verdict) agrees(other verdict) bool {
	return v.outcome == other.outcome && slices.Equal(v.peers, other.peers)
}

// table is the table of new flows, from row 3 on.
func (r reference) table(f flow, held lease) verdict {
	addr, port := f.to.Addr(), f.to.Port()
	decide := func(allowed bool, row string) verdict {
		if allowed {
			return verdict{outcome: lab.Passes, by: row, peers: []netip.Addr{addr}}
		}
		return verdict{outcome: lab.Dropped, by: row}
	}
	withinCap := len(r.overlay.portCap) == 0 || within(r.overlay.portCap, port)
	allowed, row := r.addressRules(f)
	switch {
	case target(slotRange).covers(addr) || slices.Contains(r.ownAddresses(), addr):
		return decide(false, "3")
	case port == 853 || f.tcp && (port == 443 && r.doh.cover(addr) || !withinCap):
		return decide(false, "5")
	case r.overlay.denied().cover(addr):
		return decide(false, "6")
	case r.overlay.allow.cover(addr):
		return decide(true, "7")
	case held.always:
		return decide(true, "7, leased")
	case row != "" && !allowed:
		return decide(false, row)
	case held.blocked:
		return decide(false, "blocked")
	case row != "":
		return decide(true, row)
	case held.own:
		return decide(true, "10")
	}
	return decide(r.policy.defaultAllow, "11")
}

func (p *subjectPolicy) hasNames() bool {
	return slices.ContainsFunc(p.rules, func(rule rule) bool { return rule.target.isName() })
}

func (p *subjectPolicy) hasHTTPRules() bool {
	return slices.ContainsFunc(p.rules, func(rule rule) bool { return rule.method != "" })
}

func (r reference) proxied() bool {
	ownNames := r.policy.hasNames()
	operatorNames := slices.ContainsFunc(slices.Concat(r.overlay.denied(), r.overlay.allow), target.isName)
	return ownNames && r.policy.dialect == allowOut || r.policy.hasHTTPRules() || r.proxy && (ownNames || operatorNames)
}

func (r reference) newFlow(f flow, held lease) verdict {
	if f.tcp && r.proxied() {
		return r.connection(f, held)
	}
	return r.table(f, held)
}

func reset(why string) verdict { return verdict{outcome: lab.Reset, by: "proxy: " + why} }

// connection is the proxy's table, and then the HTTP rules. Every probe with a name sends a GET.
func (r reference) connection(f flow, held lease) verdict {
	v, name := r.route(f, held), r.name(f.name)
	switch {
	case !v.passes() || !name.hasHTTPRules():
	case !f.web() && f.form == absoluteTarget:
		return reset("a forward proxy would get round the HTTP rule")
	case !f.web():
	case f.form == clientHello && !r.ca:
		return reset("HTTP rule without a CA")
	case !slices.Contains(name.methods, "GET"):
		return reset("HTTP rule")
	default:
		v.by += ", and an HTTP rule"
	}
	return v
}

func (r reference) route(f flow, held lease) verdict {
	if gate := r.table(f, lease{always: held.always}); !gate.passes() && gate.by != "11" {
		return gate
	}
	if f.name == "" {
		if f.web() && f.form != sshBanner {
			held = lease{blocked: held.blocked}
		}
		return r.byAddress(f, held, "nameless")
	}
	name := r.nameOnPort(f)
	via, answers := r.zone.resolve(f.name, f.to.Addr().Is6())
	unleased := r.table(f, lease{})
	switch {
	case !name.allowed && name.by != byDefault:
		return reset("denied name")
	case f.form == absoluteTarget && name.allowed:
		return r.byAddress(f, lease{always: held.always, own: held.own}, "forward proxy")
	case name.by == byDefault:
		return r.byAddress(f, lease{}, "no rule")
	case unleased.passes() && unleased.by != "11":
		return r.byAddress(f, lease{}, "the client's address")
	case !r.through(name, via).allowed:
		return verdict{lab.Reset, "proxy: denied chain", nil, true}
	case !f.web() && r.byAddress(f, held, "").passes():
		return verdict{lab.Passes, "proxy: dialled early", []netip.Addr{f.to.Addr()}, true}
	}
	name.methods = nil // the proxy may dial the addresses of such a name, though they earn no lease
	answers = slices.DeleteFunc(answers, func(answer netip.Addr) bool {
		to := flow{tcp: true, to: netip.AddrPortFrom(answer, f.to.Port())}
		v := r.table(to, r.earns(name, to))
		return !v.passes() || v.by == "11" && !r.leasable(answer)
	})
	if len(answers) == 0 {
		return verdict{lab.Reset, "proxy: no answer left", nil, true}
	}
	return verdict{lab.Passes, "proxy: allowed name", answers, true}
}

// nameOnPort leaves a name whose rule lists other ports to the default.
func (r reference) nameOnPort(f flow) nameVerdict {
	if name := r.name(f.name); onPort(name.ports, f) {
		return name
	}
	return nameVerdict{allowed: r.policy.defaultAllow, by: byDefault}
}

func (r reference) byAddress(f flow, held lease, why string) verdict {
	v := r.table(f, held)
	switch {
	case !v.passes():
		return reset(why)
	case v.by == "11" && r.policy.dialect == allowOut && r.policy.hasNames() && internalRanges.cover(f.to.Addr()):
		return reset("internal")
	}
	v.by = "proxy: " + why
	return v
}

func addresses(texts ...string) []netip.Addr {
	addrs := make([]netip.Addr, len(texts))
	for i, text := range texts {
		addrs[i] = netip.MustParseAddr(text)
	}
	return addrs
}
