package policy

import (
	"slices"

	"go4.org/netipx"
)

// RuleSummary is one rule of a policy in any dialect, as explain and check show it.
type RuleSummary struct {
	Place  Place
	Allow  bool
	Target Target // zero for every address
	Ports  Ports
	HTTP   []HTTPEntry
}

func (r RuleSummary) String() string {
	text := string(Deny)
	if r.Allow {
		text = string(Allow)
	}
	if r.Target != (Target{}) {
		text += " " + r.Target.String()
	}
	if len(r.Ports) > 0 {
		text += " ports " + r.Ports.String()
	}
	if r.HTTP != nil {
		text += " with HTTP rules"
	}
	return text
}

// Rules lists the policy's rules, ordered by place.
func (p *Policy) Rules() []RuleSummary {
	var rules []RuleSummary
	for _, r := range p.nameRules {
		rules = append(rules, RuleSummary{r.place, r.allow, Target{Pattern: r.pattern}, r.ports, r.http})
	}
	for i, r := range p.addrRules {
		if i > 0 && p.addrRules[i-1].place == r.place { // a rule without a target is compiled once for each family
			rules[len(rules)-1].Target = Target{}
			continue
		}
		rules = append(rules, RuleSummary{r.place, r.allow, Target{Addrs: netipx.RangeOfPrefix(r.prefix)}, r.ports, nil})
	}
	slices.SortFunc(rules, func(a, b RuleSummary) int { return a.Place.Compare(b.Place) })
	return rules
}

// InternalRanges lists the addresses that are internal in every pod; see Pod.Internal.
func InternalRanges() []netipx.IPRange {
	ranges := make([]netipx.IPRange, len(internalNets))
	for i, net := range internalNets {
		ranges[i] = netipx.RangeOfPrefix(net)
	}
	return ranges
}
