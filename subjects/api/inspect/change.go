package inspect

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/netip"

	"fastlet-egress/internal/policy"
)

// The advice in this file opens no more than the host and the port that were asked about.
// Where no rule can be that narrow, the advice says what else it opens.

// toAllowName says what would let a denied name resolve.
func (q *explainer) toAllowName() string {
	verdict := q.lookup.Verdict
	switch {
	case verdict.Reason == policy.ReasonDenyAlways && len(q.via) > 0:
		return fmt.Sprintf("narrow %s so that it leaves out the CNAME chain, for every sandbox, as no allow outranks it", verdict.Place)
	case verdict.Reason == policy.ReasonDenyAlways:
		return fmt.Sprintf("take %s out of %s, for every sandbox, as no allow outranks it", q.Name, verdict.Place)
	case verdict.Reason == policy.ReasonNoDNS && q.rules.Policy.Dialect() == policy.Tenant:
		return "list a server under dns, which then answers for any name, and the host's address under egress_ip"
	case verdict.Reason == policy.ReasonNoDNS && q.hasAllowRules():
		return "set allow_internet_access to true, which turns DNS on for the names in allow_out"
	case verdict.Reason == policy.ReasonNoDNS:
		return q.addAllow(string(q.Name)) + ", and only then set allow_internet_access to true"
	case q.byPlace[verdict.Place].HTTP != nil:
		return fmt.Sprintf("%s has http, which needs a mode that filters packets, and ports on which requests are read", verdict.Place)
	case verdict.Reason == policy.ReasonRule && len(q.via) > 0:
		return fmt.Sprintf("narrow %s so that it leaves out the CNAME chain", verdict.Place)
	case verdict.Reason == policy.ReasonRule:
		return q.toOverrule(verdict.Place, string(q.Name))
	}
	advice := q.addAllow(string(q.Name))
	for _, rule := range q.byPlace {
		if rule.Allow && rule.Target.Pattern == (policy.Pattern{Name: q.Name, Wildcard: true}) {
			return fmt.Sprintf("%s; %s matches only the names below it", advice, rule.Target)
		}
	}
	return advice
}

func (q *explainer) hasAllowRules() bool {
	for _, rule := range q.byPlace {
		if rule.Allow {
			return true
		}
	}
	return false
}

func (q *explainer) toOverrule(deny policy.Place, target string) string {
	rule := q.byPlace[deny]
	isOwn, isList := rule.Target.String() == target, q.rules.Policy.Dialect() == policy.AllowOut
	switch {
	case len(rule.Ports) > 0 && isOwn:
		return fmt.Sprintf("take %d out of the ports of %s", q.Port, deny)
	case len(rule.Ports) > 0:
		return fmt.Sprintf("narrow %s so that it leaves out %s on port %d, as no allow outranks a deny with ports", deny, target, q.Port)
	case isList && isOwn:
		return fmt.Sprintf("remove %s%s", deny, q.widening(target))
	case isList:
		return fmt.Sprintf("narrow %s so that it leaves out %s%s", deny, target, q.widening(target))
	case isOwn:
		return fmt.Sprintf("replace %s with %s%s", deny, q.allowRule(target), q.widening(target))
	}
	return fmt.Sprintf("put %s ahead of %s%s", q.allowRule(target), deny, q.widening(target))
}

func (q *explainer) addAllow(target string) string {
	switch dialect := q.rules.Policy.Dialect(); {
	case dialect == policy.OpenSandbox:
		return fmt.Sprintf("add the rule %s%s", q.allowRule(target), q.widening(target))
	case dialect == policy.AllowOut && q.rules.Policy.DefaultAllow():
		return fmt.Sprintf("add %q to allow_out, which makes the default deny%s", target, q.widening(target))
	default:
		return fmt.Sprintf("add %q to %s%s", target, dialect, q.widening(target))
	}
}

// whyNoPort says why an allow rule for target cannot be held to the port, or is empty if it can.
func (q *explainer) whyNoPort(target string) string {
	_, err := netip.ParseAddr(target)
	isName := err != nil && target != someAddress
	switch dialect := q.rules.Policy.Dialect(); {
	case q.rules.Pod.NamesOnly:
		return "MODE=dns judges only names"
	case dialect != policy.OpenSandbox:
		return dialect.String() + " has no ports"
	case q.Protocol != TCP:
		return "only TCP can be held to a port"
	case isName && q.rules.Policy.DefaultAllow():
		return "the default is allow"
	}
	return ""
}

func (q *explainer) widening(target string) string {
	if why := q.whyNoPort(target); why != "" {
		return fmt.Sprintf(" (this opens every port of the host, as %s)", why)
	}
	return ""
}

// allowRule writes a rule for the port that was asked about, and for the ports in also.
func (q *explainer) allowRule(target string, also ...policy.PortRange) string {
	rule := policy.Rule{Action: policy.Allow, Target: target}
	if q.whyNoPort(target) == "" {
		rule.Ports = policy.MergePorts(append(policy.PortsOf(q.Port), also...)...)
	}
	return ruleJSON(rule)
}

func ruleJSON(rule policy.Rule) string {
	text, _ := json.Marshal(rule) // plain data cannot fail
	return string(text)
}

// someAddress stands for the address of a name that has not been resolved.
const someAddress = "ADDRESS"

// advise returns the edit that would reverse the verdict on an address.
func (q *explainer) advise(addr netip.Addr, verdict policy.Verdict, lease leaseState) string {
	address := addr.String()
	if q.unresolved {
		address = someAddress
	}
	if verdict.Allowed {
		return q.toDeny(verdict)
	}
	switch verdict.Reason {
	case policy.ReasonLocal:
		if addr == q.Subject.Gateway && q.Protocol != ICMP {
			return fmt.Sprintf("add %d to POD_PORTS, for every sandbox; no rule opens the pod itself", q.Port)
		}
		return "no rule opens a sibling or the pod itself; POD_PORTS can open ports of the pod"
	case policy.ReasonChainedProxy:
		return "nothing: connect to the host itself, and egress takes the connection through the chained proxy"
	case policy.ReasonDNSPort:
		return "nothing: lookups work, whichever server they are sent to, but the DNS proxy answers them"
	case policy.ReasonDoT:
		return "nothing: port 853 is always closed; use plain DNS"
	case policy.ReasonDoH:
		return "list only the DoH servers in DOH_BLOCKLIST, for every sandbox"
	case policy.ReasonPortCap:
		return fmt.Sprintf("add %d to reachable.ports.cap, for every sandbox", q.Port) + q.nextObstacle(addr, func(o *policy.Overlay) { o.PortCap = nil })
	case policy.ReasonDenyAlways:
		return fmt.Sprintf("narrow %s so that it leaves out %s, as no allow outranks it", verdict.Place, address) +
			q.nextObstacle(addr, func(o *policy.Overlay) { o.Deny = policy.List{} })
	case policy.ReasonRule:
		if verdict.Place.File == "" {
			return "take the name that has this address out of deny_out"
		}
		if rule := q.byPlace[verdict.Place]; rule.Target.Pattern.Name != "" {
			return q.toOverrule(verdict.Place, string(cmp.Or(q.shortName, q.Name, lease.name)))
		}
		return q.toOverrule(verdict.Place, address)
	}
	return q.toAllowPastDefault(addr, address, lease)
}

// nextObstacle judges the flow again without the operator's rule that denied it. If it
// is still denied, the result says what else must change, so that one round of edits will do.
func (q *explainer) nextObstacle(addr netip.Addr, remove func(*policy.Overlay)) string {
	without, overlay := *q, *q.rules.Overlay
	remove(&overlay)
	without.rules.Overlay = &overlay
	if path := without.path(addr); !path.Allowed {
		return "; then " + path.Change
	}
	return ""
}

func (q *explainer) toAllowPastDefault(addr netip.Addr, address string, lease leaseState) string {
	hasPorts := q.Name != "" && len(q.lookup.Ports) > 0
	isOwn := q.byPlace[q.lookup.Place].Target.String() == string(q.Name)
	switch {
	case q.rules.Policy.Dialect() == policy.Tenant:
		return q.addAllow(address)
	case q.Name != "" && q.isInternal(addr):
		return q.addAllow(address) + "; a name alone opens no internal address outside leasable.cidrs"
	case q.lookup.HTTPOnly:
		return fmt.Sprintf("%s; %s has http, so it opens only HTTP and HTTPS on the ports %s", q.addAllow(address), q.lookup.Place, q.lookup.Ports)
	case q.lookup.Reason == policy.ReasonAlias:
		return q.addAllow(string(q.Name))
	case hasPorts && !isOwn:
		return fmt.Sprintf("put %s ahead of %s%s", q.allowRule(string(q.Name), q.lookup.Ports...), q.lookup.Place, q.widening(string(q.Name)))
	case hasPorts && q.Protocol == TCP:
		return fmt.Sprintf("add %d to the ports of %s", q.Port, q.lookup.Place)
	case hasPorts:
		return fmt.Sprintf("take the ports off %s%s", q.lookup.Place, q.widening(string(q.Name)))
	case lease.name != "" && lease.cause.Allowed && !q.isInternal(addr):
		return fmt.Sprintf("connect by the name %s, or %s", lease.name, q.addAllow(address))
	}
	return q.addAllow(address)
}

func (q *explainer) toDeny(verdict policy.Verdict) string {
	advice := fmt.Sprintf("add %s to deny.always, for every sandbox", q.host())
	switch dialect := q.rules.Policy.Dialect(); {
	case verdict.Reason == policy.ReasonAllowAlways && verdict.Place.File != "":
		return fmt.Sprintf("remove %s, which no policy outranks, or %s", verdict.Place, advice)
	case verdict.Reason == policy.ReasonAllowAlways:
		return advice
	case dialect == policy.AllowOut:
		return fmt.Sprintf("add %q to deny_out, or %s", q.host(), advice)
	case dialect == policy.Tenant:
		return fmt.Sprintf("narrow %s, or %s", verdict.Rule(), advice)
	}
	return fmt.Sprintf("put %s first in egress, or %s", ruleJSON(policy.Rule{Action: policy.Deny, Target: q.host()}), advice)
}
