package policy

import (
	"fmt"
	"net/netip"
	"slices"
)

// maxWarnings keeps a reply short, because the Fastlet reads only its start.
const maxWarnings = 20

func (p *Policy) warnf(format string, args ...any) {
	p.warnings = append(p.warnings, fmt.Sprintf(format, args...))
}

func (p *Policy) warnAboutDeadAddressRules() {
	index := indexAddresses(p.addrRules)
	for i, r := range p.addrRules {
		// A rule without a target is compiled once for each family. Warn only once.
		if i > 0 && p.addrRules[i-1].place == r.place {
			continue
		}
		if winner, overruled := index.overruledBy(i); overruled {
			p.warnf("%s: %s can never match, because %s overrules it", r.place, r.prefix, winner)
		}
	}
}

// addrIndex finds rules by prefix and action, so that no rule is compared with all the others.
type addrIndex struct {
	rules []addrRule
	ranks map[addrKey][]int
}

type addrKey struct {
	prefix netip.Prefix
	allow  bool
}

func indexAddresses(rules []addrRule) addrIndex {
	index := addrIndex{rules, map[addrKey][]int{}}
	for rank, r := range rules {
		key := addrKey{r.prefix, r.allow}
		index.ranks[key] = append(index.ranks[key], rank)
	}
	return index
}

// overruledBy finds the first rule of the opposite action that wins wherever the one at rank matches.
func (x addrIndex) overruledBy(rank int) (Place, bool) {
	r, first := x.rules[rank], len(x.rules)
	for bits := range r.prefix.Bits() + 1 {
		for _, other := range x.ranks[addrKey{netip.PrefixFrom(r.prefix.Addr(), bits).Masked(), !r.allow}] {
			if other < first && x.rules[other].overrules(r, other < rank) {
				first = other
				break
			}
		}
	}
	if first == len(x.rules) {
		return Place{}, false
	}
	return x.rules[first].place, true
}

// overrules reports whether r wins wherever other matches. other has the opposite
// action, and its addresses lie within r's. ahead says that r is written first.
func (r addrRule) overrules(other addrRule, ahead bool) bool {
	switch {
	case r.allow:
		return ahead && r.prefix == other.prefix && len(r.ports) == 0 && len(other.ports) == 0
	case len(r.ports) > 0:
		return len(other.ports) > 0 && len(other.ports.Without(r.ports)) == 0
	}
	return ahead
}

// unresolvableName finds an allow rule for a name in a policy that turns DNS off.
func (e Evaluator) unresolvableName() (Place, bool) {
	// Without a running pod the resolvers are unknown, and any allowed address may be one.
	allowsAddresses := slices.ContainsFunc(e.Policy.addrRules, func(r addrRule) bool { return r.allow })
	if e.Policy.dialect != AllowOut || len(e.Pod.Resolvers) == 0 && allowsAddresses {
		return Place{}, false
	}
	for _, r := range e.Policy.nameRules {
		if !r.allow {
			continue
		}
		// The operator's rules decide their names whether DNS is on or off.
		if reason := e.Lookup(r.pattern.Name).Reason; reason != ReasonAllowAlways && reason != ReasonDenyAlways {
			return r.place, reason == ReasonNoDNS
		}
	}
	return Place{}, false
}

// Warnings lists the rules that have no effect, alone or under this overlay.
func (e Evaluator) Warnings() []string {
	var warnings []string
	for _, r := range e.Policy.inert {
		warnings = append(warnings, fmt.Sprintf("%v; this rule allows nothing", r.err))
	}
	if place, found := e.unresolvableName(); found {
		warnings = append(warnings, fmt.Sprintf("%s: names can never resolve, because allow_internet_access is false and allow_out has no resolver's address", place))
	}
	if first := slices.IndexFunc(e.Policy.nameRules, func(r nameRule) bool { return r.http != nil }); first >= 0 && e.Pod.NamesOnly {
		warnings = append(warnings, fmt.Sprintf("%s: HTTP rules cannot be enforced under MODE=dns, so their names are denied", e.Policy.nameRules[first].place))
	}
	warnings = append(warnings, e.Policy.warnings...)
	outsideCap := func(place Place, ports Ports) {
		if limit := e.Overlay.PortCap; len(limit) > 0 && len(ports) > 0 && len(ports.Intersect(limit)) == 0 {
			warnings = append(warnings, fmt.Sprintf("%s: can never match, because its ports lie outside reachable.ports.cap", place))
		}
	}
	for _, r := range e.Policy.nameRules {
		outsideCap(r.place, r.ports)
	}
	for _, r := range e.Policy.addrRules {
		if r.allow {
			outsideCap(r.place, r.ports)
		}
	}
	if e.Pod.NamesOnly && len(e.Policy.addrRules) > 0 {
		warnings = append(warnings, fmt.Sprintf("%s: rules for addresses and ports have no effect under MODE=dns", e.Policy.addrRules[0].place))
	}
	warnings = slices.Compact(warnings)
	if len(warnings) > maxWarnings {
		warnings = append(warnings[:maxWarnings], fmt.Sprintf("and %d more", len(warnings)-maxWarnings))
	}
	return warnings
}
