package policy

import (
	"encoding/json"
	"slices"
)

// draft is the amendment of a policy in OpenSandbox's dialect. Edits refer to the rules by
// their old places, so none shifts another.
type draft struct {
	Amendment
	policy *Policy
	rules  []RuleSummary // the valid ones, in order
	doc    Document

	ahead   map[int][]Rule // new rules, by the index that they go ahead of
	removed map[int]bool
}

func (p *Policy) amendRules(a Amendment) (*Policy, error) {
	d := draft{Amendment: a, policy: p, rules: p.Rules(), ahead: map[int][]Rule{}, removed: map[int]bool{}}
	if err := json.Unmarshal(p.document, &d.doc); err != nil {
		return nil, err
	}
	var err error
	switch isName := a.Target.IsName(); {
	case isName && a.Action == Allow:
		err = d.allowName()
	case isName && len(a.Ports) > 0:
		err = d.denyPortsOfName()
	case isName:
		d.denyName()
	case a.Action == Allow:
		d.allowAddresses()
	default:
		d.denyAddresses()
	}
	if err != nil {
		return nil, err
	}
	if len(d.ahead)+len(d.removed) == 0 {
		return p, nil
	}
	return d.compile()
}

func (d *draft) compile() (*Policy, error) {
	rules := []Rule{}
	for i, rule := range d.doc.Egress {
		rules = append(rules, d.ahead[i]...)
		if !d.removed[i] {
			rules = append(rules, rule)
		}
	}
	return compileDocument(Document{append(rules, d.ahead[len(d.doc.Egress)]...), d.doc.DefaultAction})
}

func (d *draft) insert(index int, rule Rule) { d.ahead[index] = append(d.ahead[index], rule) }
func (d *draft) add(rule Rule)               { d.insert(len(d.doc.Egress), rule) }
func (d *draft) remove(r RuleSummary)        { d.removed[r.Place.Number] = true }

// setPorts gives a rule that has ports other ones, or removes it if none are left.
func (d *draft) setPorts(r RuleSummary, ports Ports) {
	if slices.Equal(ports, r.Ports) {
		return
	}
	d.remove(r)
	if len(ports) > 0 {
		rule := d.doc.Egress[r.Place.Number]
		rule.Ports = ports
		d.insert(r.Place.Number, rule)
	}
}

// firstCovering finds the first rule that matches all of the target.
func (d *draft) firstCovering() (_ RuleSummary, found bool) {
	at := slices.IndexFunc(d.rules, func(r RuleSummary) bool { return r.Target.Covers(d.Target) })
	if at < 0 {
		return RuleSummary{}, false
	}
	return d.rules[at], true
}

func (d *draft) allowName() error {
	first, covered := d.firstCovering()
	switch {
	case first.HTTP != nil:
		return inexact("%s holds %s to HTTP rules, which an allow would lift; replace the whole policy", first.Place, d.Target)
	case covered && !first.Allow:
		return d.overruleDeny(first)
	case d.policy.defaultAllow, covered && len(first.Ports) == 0:
		return nil
	case !covered:
		d.add(d.Rule())
		return nil
	}
	open, exact := d.openPorts(first)
	switch {
	case len(d.Ports) == 0:
		d.giveOwnRule(first, nil)
	case len(d.Ports.Without(open)) == 0:
	case !exact:
		return d.errJoined(first)
	default:
		d.giveOwnRule(first, MergePorts(slices.Concat(open, d.Ports)...))
	}
	return nil
}

// overruleDeny puts an allow in the place of a deny of the same name, or ahead of a wider one. The deny has hidden
// the later rules for the target's names. Their denies move ahead of the allow, so that a name which was singled
// out stays denied. Their allows go, because they might be joined to an earlier rule and open more ports.
func (d *draft) overruleDeny(deny RuleSummary) error {
	if d.policy.defaultAllow && len(d.Ports) > 0 {
		return inexact("under default allow, a name that resolves is open on every port; leave the port out to allow all of %s", d.Target)
	}
	for _, r := range d.rules {
		if r.Place.Number < deny.Place.Number || !d.Target.Covers(r.Target) {
			continue
		}
		if r.HTTP != nil {
			return inexact("an allow would lift the HTTP rules of %s; replace the whole policy", r.Place)
		}
		switch {
		case !r.Allow && r.Target != d.Target:
			d.insert(deny.Place.Number, d.doc.Egress[r.Place.Number])
		case !r.Allow && d.Target.Pattern.HasStar():
			continue // it may keep the rules for an overlapping pattern from being joined
		}
		d.remove(r)
	}
	d.insert(deny.Place.Number, d.Rule())
	return nil
}

// openPorts returns the ports that first and the rules joined to it open for the target.
// exact is false if a deny between those rules may keep some of the ports from some of the target's names.
func (d *draft) openPorts(first RuleSummary) (open Ports, exact bool) {
	rank, _ := d.policy.names.covering(d.Target.Pattern)
	open, exact = first.Ports, true
	isOneName := !d.Target.Pattern.Wildcard && !d.Target.Pattern.HasStar()
	for _, joined := range d.policy.nameRules[rank].joined {
		for _, between := range d.policy.nameRules[rank:joined] {
			if !between.allow && between.pattern.Covers(d.Target.Pattern) {
				return open, exact
			}
			exact = exact && (between.allow || isOneName)
		}
		open = MergePorts(slices.Concat(open, d.policy.nameRules[joined].ports)...)
	}
	return open, exact
}

func (d *draft) errJoined(first RuleSummary) error {
	return inexact("a deny stands between %s and the rules that add ports to it; replace the whole policy", first.Place)
}

// giveOwnRule makes one rule decide for the target, in the place of first or ahead of it.
func (d *draft) giveOwnRule(first RuleSummary, ports Ports) {
	for _, r := range d.rules {
		if r.Target == d.Target && r.Allow && r.HTTP == nil {
			d.remove(r)
		}
	}
	d.insert(first.Place.Number, Rule{Action: Allow, Target: d.Target.String(), Ports: ports})
}

// denyPortsOfName takes ports away from the name's allow rule, because a deny rule for a name has none.
func (d *draft) denyPortsOfName() error {
	for _, r := range d.rules {
		if r.Target.Covers(d.Target) {
			break
		}
		opensPorts := len(r.Ports) == 0 || !slices.Equal(r.Ports.Without(d.Ports), r.Ports)
		if r.Allow && r.Target.IsName() && mayOverlap(r.Target.Pattern, d.Target.Pattern) && opensPorts {
			return inexact("%s would keep those ports open for %s; deny them for that name first", r.Place, r.Target)
		}
	}
	first, covered := d.firstCovering()
	switch {
	case covered && !first.Allow, !covered && !d.policy.defaultAllow:
		return nil
	case d.policy.defaultAllow || len(first.Ports) == 0 || first.HTTP != nil:
		return inexact("a name is denied as a whole, unless a rule allows it on some ports only; leave the port out to deny all of %s", d.Target)
	}
	open, exact := d.openPorts(first)
	switch left := open.Without(d.Ports); {
	case slices.Equal(left, open):
	case !exact:
		return d.errJoined(first)
	case len(left) > 0:
		d.giveOwnRule(first, left)
	case d.Target.Pattern.Wildcard || d.Target.Pattern.HasStar():
		return inexact("%s would have no port left; leave the port out to deny all of it", d.Target)
	default:
		d.denyName()
	}
	return nil
}

func (d *draft) denyName() {
	for _, r := range d.rules {
		if !r.Allow && r.Target.Covers(d.Target) {
			return
		}
		if r.Allow && r.Target.Pattern.Name != "" && mayOverlap(r.Target.Pattern, d.Target.Pattern) {
			break
		}
	}
	for _, r := range d.rules {
		// An HTTP rule stays. If it were the last, its removal would take the subject off the proxy.
		if r.Target == d.Target && r.HTTP == nil {
			d.remove(r)
		}
	}
	d.insert(0, Rule{Action: Deny, Target: d.Target.String()})
}

func mayOverlap(a, b Pattern) bool { return a.Covers(b) || b.Covers(a) || a.HasStar() && b.HasStar() }

// allowAddresses follows decideAddress. An allow lifts the later denies that are no narrower than itself,
// so the new rule goes ahead of the first such deny. No allow lifts a deny with ports.
func (d *draft) allowAddresses() {
	var denies, allows []RuleSummary // that cover the target; the allows stand ahead of the denies
	for _, r := range d.rules {
		switch {
		case !r.Target.Covers(d.Target):
		case r.Allow && len(denies) == 0:
			allows = append(allows, r)
		case !r.Allow && len(r.Ports) == 0:
			denies = append(denies, r)
		case !r.Allow && r.Target == d.Target:
			d.setPorts(r, r.Ports.Without(d.Ports))
		}
	}
	index := len(d.doc.Egress)
	isOwn := func(r RuleSummary) bool { return r.Target == d.Target }
	if len(denies) > 0 {
		index = denies[0].Place.Number
		allows = slices.DeleteFunc(allows, func(r RuleSummary) bool { return !isOwn(r) }) // a wider allow may lose to the deny
	}
	suffices := func(r RuleSummary) bool {
		return len(r.Ports) == 0 || len(d.Ports) > 0 && len(d.Ports.Without(r.Ports)) == 0
	}
	switch own := slices.IndexFunc(allows, isOwn); {
	case slices.ContainsFunc(allows, suffices):
	case len(d.Ports) > 0 && own >= 0:
		d.setPorts(allows[own], MergePorts(slices.Concat(allows[own].Ports, d.Ports)...))
	case len(d.Ports) > 0:
		d.insert(index, d.Rule())
	default:
		for _, r := range slices.Concat(allows, denies) {
			if isOwn(r) {
				d.remove(r)
			}
		}
		d.insert(index, d.Rule())
	}
}

// denyAddresses adds a deny that no allow lifts: one with ports anywhere, and any other first.
func (d *draft) denyAddresses() {
	allowAhead := false
	for _, r := range d.rules {
		allowAhead = allowAhead || r.Allow && (r.Target == Target{} || r.Target.Addrs.Overlaps(d.Target.Addrs))
		deniesAll := len(r.Ports) == 0 && !allowAhead
		deniesPorts := len(d.Ports) > 0 && len(d.Ports.Without(r.Ports)) == 0
		if !r.Allow && r.Target.Covers(d.Target) && (deniesAll || deniesPorts) {
			return
		}
	}
	for _, r := range d.rules {
		switch {
		case r.Target != d.Target:
		case len(d.Ports) == 0:
			d.remove(r)
		case r.Allow && len(r.Ports) > 0:
			d.setPorts(r, r.Ports.Without(d.Ports))
		}
	}
	if len(d.Ports) == 0 {
		d.insert(0, d.Rule())
	} else {
		d.add(d.Rule())
	}
}
