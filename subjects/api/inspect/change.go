package inspect

import (
	"cmp"
	"fmt"
	"net/netip"

	"fastlet-egress/internal/policy"
)

// toAllowName says what would let a denied name resolve.
func (q *explainer) toAllowName() string {
	verdict := q.lookup.Verdict
	switch {
	case verdict.Reason == policy.ReasonDenyAlways:
		return fmt.Sprintf("remove %s; no allow outranks deny.always", verdict.Place)
	case verdict.Reason == policy.ReasonNoDNS && q.rules.Policy.Dialect() == policy.Tenant:
		return "list a server under dns, or add the name to allow.always"
	case verdict.Reason == policy.ReasonNoDNS:
		return "set allow_internet_access to true, or list a resolver's address in allow_out"
	case q.byPlace[verdict.Place].HTTP != nil:
		return fmt.Sprintf("%s has http, which needs a mode that filters packets, and ports on which requests are read", verdict.Place)
	case verdict.Reason == policy.ReasonRule && len(q.via) > 0:
		return fmt.Sprintf("remove %s, or add %s to allow.always", verdict.Place, q.Name)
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

func (q *explainer) toOverrule(deny policy.Place, target string) string {
	if rule := q.byPlace[deny]; q.rules.Policy.Dialect() == policy.AllowOut || len(rule.Ports) > 0 || rule.Target.String() == target {
		return fmt.Sprintf("remove %s, or add %s to allow.always", deny, target)
	}
	return fmt.Sprintf("remove %s, or put %s ahead of it", deny, ruleJSON(policy.Allow, target))
}

func (q *explainer) addAllow(target string) string {
	switch q.rules.Policy.Dialect() {
	case policy.AllowOut:
		return fmt.Sprintf("add %q to allow_out", target)
	case policy.Tenant:
		return fmt.Sprintf("add %q to egress_ip", target)
	default:
		return fmt.Sprintf("add %s to egress", ruleJSON(policy.Allow, target))
	}
}

func ruleJSON(action policy.Action, target string) string {
	return fmt.Sprintf(`{"action":%q,"target":%q}`, action, target)
}

// advise returns the edit that would reverse the verdict on an address.
func (q *explainer) advise(addr netip.Addr, verdict policy.Verdict, lease leaseState) string {
	address := addr.String()
	if q.unresolved {
		address = "ADDRESS"
	}
	if verdict.Allowed {
		return q.toDeny(verdict)
	}
	switch verdict.Reason {
	case policy.ReasonLocal:
		if addr == q.Subject.Gateway && q.Protocol != ICMP {
			return fmt.Sprintf("add %d to POD_PORTS; no rule opens the pod itself", q.Port)
		}
		return "no rule opens a sibling or the pod itself; POD_PORTS can open ports of the pod"
	case policy.ReasonChainedProxy:
		return "nothing: connect to the host itself, and egress takes the connection through the chained proxy"
	case policy.ReasonDNSPort:
		return "nothing: lookups work, whichever server they are sent to, but the DNS proxy answers them"
	case policy.ReasonDoT:
		return "nothing: port 853 is always closed; use plain DNS"
	case policy.ReasonDoH:
		return "turn BLOCK_DOH_443 off, or list only the DoH servers in DOH_BLOCKLIST"
	case policy.ReasonPortCap:
		return fmt.Sprintf("add %d to reachable.ports.cap", q.Port) + q.nextObstacle(addr, func(o *policy.Overlay) { o.PortCap = nil })
	case policy.ReasonDenyAlways:
		return fmt.Sprintf("narrow %s so that it leaves out %s, as no allow outranks it", verdict.Place, address) +
			q.nextObstacle(addr, func(o *policy.Overlay) { o.Deny = policy.List{} })
	case policy.ReasonRule:
		if verdict.Place.File == "" {
			return "take the name that has this address out of deny_out"
		}
		if rule := q.byPlace[verdict.Place]; rule.Target.Pattern.Name != "" {
			return q.toOverrule(verdict.Place, string(cmp.Or(q.shortName, q.Name)))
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
	switch {
	case q.rules.Policy.Dialect() == policy.Tenant:
		return q.addAllow(address)
	case q.Name != "" && q.isInternal(addr):
		return fmt.Sprintf("%s, or add %s to leasable.cidrs", q.addAllow(address), address)
	case q.lookup.HTTPOnly:
		return fmt.Sprintf("take http off %s, or %s; with http it opens only HTTP and HTTPS on the ports %s", q.lookup.Place, q.addAllow(address), q.lookup.Ports)
	case q.lookup.Reason == policy.ReasonAlias:
		return q.addAllow(string(q.Name))
	case q.Name != "" && len(q.lookup.Ports) > 0 && q.Protocol == TCP:
		return fmt.Sprintf("add %d to the ports of %s", q.Port, q.lookup.Place)
	case q.Name != "" && len(q.lookup.Ports) > 0:
		return fmt.Sprintf("take the ports off %s; with them it opens only TCP", q.lookup.Place)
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
	return fmt.Sprintf("put %s first in egress, or %s", ruleJSON(policy.Deny, q.host()), advice)
}
