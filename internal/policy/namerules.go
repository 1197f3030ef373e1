package policy

import "slices"

// nameRule is a policy's rule for a name pattern.
type nameRule struct {
	pattern Pattern
	allow   bool
	ports   Ports
	place   Place

	// joined has the ranks of the later allow rules for the same pattern that add their
	// ports to this rule's. allPorts is the union of them all.
	joined   []uint32
	allPorts Ports
}

func (p *Policy) addNameRule(r nameRule) {
	rank := uint32(len(p.nameRules))
	r.allPorts = r.ports
	if warning := r.pattern.Warning(); warning != "" && r.allow {
		p.warnf("%s: %s", r.place, warning)
	}
	if first, hidden := p.names.covering(r.pattern); hidden && !p.join(&p.nameRules[first], r, rank) {
		p.warnf("%s: %s can never match, because %s matches first", r.place, r.pattern, p.nameRules[first].place)
	}
	p.names.add(r.pattern, rank)
	if !r.allow {
		p.deniedNames.add(r.pattern, rank)
	}
	p.nameRules = append(p.nameRules, r)
}

// join adds the ports of later to those of first, and reports whether that opens any port.
// A joined rule may have no more port ranges than a written rule, because each range
// costs a set element for every leased address.
func (p *Policy) join(first *nameRule, later nameRule, rank uint32) bool {
	if first.pattern != later.pattern || len(first.ports) == 0 || len(later.ports.Without(first.allPorts)) == 0 {
		return false
	}
	_, deniedBetween := p.deniedNames.covering(later.pattern)
	union := MergePorts(slices.Concat(first.allPorts, later.ports)...)
	if deniedBetween || len(union) > maxPortsPerRule || len(first.joined) == maxPortsPerRule {
		return false
	}
	first.joined = append(first.joined, rank)
	first.allPorts = union
	return true
}

// matchName returns the verdict of the first rule that matches name.
func (p *Policy) matchName(name Name) (Verdict, bool) {
	rank, found := p.names.covering(Pattern{Name: name})
	if !found {
		return Verdict{}, false
	}
	r := &p.nameRules[rank]
	return Verdict{Allowed: r.allow, Reason: ReasonRule, Place: r.place, Ports: p.portsFor(r, name)}, true
}

// portsFor returns the ports that r opens for name: its own, and those of the joined
// rules that stand ahead of the first rule that denies name.
func (p *Policy) portsFor(r *nameRule, name Name) Ports {
	if len(r.joined) == 0 {
		return r.ports
	}
	denyRank, denied := p.deniedNames.covering(Pattern{Name: name})
	ahead, _ := slices.BinarySearch(r.joined, denyRank)
	if !denied || ahead == len(r.joined) {
		return r.allPorts
	}
	ports := slices.Clone(r.ports)
	for _, rank := range r.joined[:ahead] {
		ports = append(ports, p.nameRules[rank].ports...)
	}
	return MergePorts(ports...)
}
