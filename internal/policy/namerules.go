package policy

import "slices"

// nameRule is a policy's rule for a name pattern.
type nameRule struct {
	pattern Pattern
	allow   bool
	ports   Ports
	place   Place
	http    []HTTPEntry // nil unless this is an HTTP rule

	// joined has the ranks of the later allow rules for the same pattern that add their
	// ports, or their HTTP entries, to this rule's. allPorts is the union of all their ports.
	joined   []uint32
	allPorts Ports
}

func (p *Policy) addNameRule(r nameRule) {
	rank := uint32(len(p.nameRules))
	r.allPorts = r.openPorts()
	p.hasHTTP = p.hasHTTP || r.http != nil
	p.warnAboutLiterals(r)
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

// openPorts is the rule's ports. An HTTP rule without any has all, until Evaluator.Name narrows them.
func (r *nameRule) openPorts() Ports {
	if r.http != nil && len(r.ports) == 0 {
		return everyPort
	}
	return r.ports
}

var everyPort = Ports{}.Complement()

// join adds later's ports, or its HTTP entries, to those of first. It reports false if the
// rules cannot be joined, or if that would allow nothing more. A joined rule may have no more
// port ranges than a written rule, because each range costs set elements for every leased address.
func (p *Policy) join(first *nameRule, later nameRule, rank uint32) bool {
	bothHTTP := first.http != nil && later.http != nil
	addsPorts := first.http == nil && later.http == nil && len(first.ports) > 0 && len(later.ports.Without(first.allPorts)) > 0
	if first.pattern != later.pattern || !bothHTTP && !addsPorts {
		return false
	}
	_, deniedBetween := p.deniedNames.covering(later.pattern)
	union := MergePorts(slices.Concat(first.allPorts, later.openPorts())...)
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
	verdict := Verdict{Allowed: r.allow, Reason: ReasonRule, Place: r.place, Ports: r.allPorts, HTTPOnly: r.http != nil}
	if len(p.joinedFor(r, name)) < len(r.joined) {
		var ports []PortRange
		for _, rule := range p.rulesFor(name) {
			ports = append(ports, rule.openPorts()...)
		}
		verdict.Ports = MergePorts(ports...)
	}
	return verdict, true
}

// joinedFor returns the ranks of the rules joined to r that stand ahead of the first rule that denies name.
func (p *Policy) joinedFor(r *nameRule, name Name) []uint32 {
	if len(r.joined) == 0 {
		return nil
	}
	denyRank, denied := p.deniedNames.covering(Pattern{Name: name})
	if !denied {
		return r.joined
	}
	ahead, _ := slices.BinarySearch(r.joined, denyRank)
	return r.joined[:ahead]
}

// rulesFor lists the first rule that matches name, which must exist, and the rules that join it for that name.
func (p *Policy) rulesFor(name Name) []*nameRule {
	rank, _ := p.names.covering(Pattern{Name: name})
	rules := []*nameRule{&p.nameRules[rank]}
	for _, rank := range p.joinedFor(rules[0], name) {
		rules = append(rules, &p.nameRules[rank])
	}
	return rules
}
