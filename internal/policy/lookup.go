package policy

import (
	"net/netip"
	"slices"
	"time"
)

// MaxTTL caps how long an answer is believed: in the cache, by the client and
// as a lease.
const MaxTTL = 300 * time.Second

// Subject is an active subject at one instant, as DNS and the proxy see it.
type Subject struct {
	UID  string
	Addr netip.Addr

	// Activation changes whenever the subject stops being active, so that work begun for one
	// tenant of an address is never finished for the next.
	Activation uint64

	Rules Evaluator
}

// Lookup is the decision on a DNS question.
type Lookup struct {
	Verdict

	// Refuse asks for REFUSED in place of NXDOMAIN when the name is denied.
	Refuse bool

	// Servers, if not empty, are to be asked on port 53 in place of our resolvers.
	Servers []netip.Addr

	// Fault means that the name is allowed but cannot be looked up: SERVFAIL.
	Fault error
}

// Lookup judges a DNS question. It knows nothing of aliases, which may lift a
// denial whose reason is ReasonDefault.
func (e Evaluator) Lookup(name Name) Lookup {
	lookup := Lookup{Verdict: e.Name(name)}
	// REFUSED would end musl's walk along the search list, and makes a reverse lookup an error.
	lookup.Refuse = e.Policy.dialect == AllowOut && !e.Pod.UnderSearchDomain(name) && !isReverseByDefault(name, lookup.Verdict)
	switch {
	case lookup.Reason == ReasonDenyAlways || lookup.Reason == ReasonAllowAlways:
	case e.Policy.offline && !e.listsResolver(), e.Policy.dialect == Tenant && len(e.Policy.dnsServers) == 0:
		lookup.Verdict = Verdict{Reason: ReasonNoDNS}
	case e.Policy.dialect == Tenant:
		lookup.Allowed = true
		lookup.Servers = slices.DeleteFunc(slices.Clone(e.Policy.dnsServers), func(server netip.Addr) bool {
			return e.checkServer(server) != nil
		})
		if len(lookup.Servers) == 0 {
			lookup.Fault = e.CheckServers()
		}
	}
	return lookup
}

// listsResolver reports whether the policy allows the address of one of our
// resolvers, or of the pod, which is the resolver that sandboxes are given.
// The pod's loopback addresses are nothing that a sandbox could ask.
func (e Evaluator) listsResolver() bool {
	return slices.ContainsFunc(slices.Concat(e.Pod.Resolvers, e.Pod.Addrs), func(addr netip.Addr) bool {
		r, found := decideAddress(e.Policy.addrRules, Flow{Addr: addr})
		return found && r.allow && (!addr.IsLoopback() || slices.Contains(e.Pod.Resolvers, addr))
	})
}

// LookupViaCNAMEs judges a lookup of asked that led through the CNAME targets via.
func (e Evaluator) LookupViaCNAMEs(asked Name, via []Name) Verdict {
	return e.CheckCNAMEs(e.Lookup(asked).Verdict, via)
}

// CheckCNAMEs applies a name's CNAME targets to its verdict. A target in deny.always denies
// the name. So does a target that one of the subject's rules denies, unless the name
// is in allow.always.
func (e Evaluator) CheckCNAMEs(verdict Verdict, via []Name) Verdict {
	if !verdict.Allowed {
		return verdict
	}
	for _, target := range via {
		hop := e.Name(target)
		if hop.Reason == ReasonDenyAlways || !hop.Allowed && hop.Reason == ReasonRule && verdict.Reason != ReasonAllowAlways {
			return hop
		}
	}
	return verdict
}

// Resolution is the part of an upstream answer that policy cares about: the
// CNAME chain that starts at the asked name, and the addresses on it.
type Resolution struct {
	Name  Name
	Chain []Hop
	Addrs []TimedAddr
}

// Hop is one CNAME target. Expires is when its TTL, capped at MaxTTL, runs out.
type Hop struct {
	Target  Name
	Expires time.Time
}

// TimedAddr is one address. Expires is when its TTL, capped at MaxTTL, runs out.
type TimedAddr struct {
	Addr    netip.Addr
	Expires time.Time
}

// Via lists the CNAME targets in order.
func (r Resolution) Via() []Name {
	if len(r.Chain) == 0 {
		return nil
	}
	via := make([]Name, len(r.Chain))
	for i, hop := range r.Chain {
		via[i] = hop.Target
	}
	return via
}

// PublicRule is Rule as a sandbox may learn it: an item of its own policy, or
// "deny.always". It never gives a line of the operator's files, or a feed's name.
func (v Verdict) PublicRule() string {
	switch {
	case v.Reason == ReasonDenyAlways:
		return "deny.always"
	case v.Place.InList:
		return v.Place.String()
	}
	return v.Reason.String()
}
