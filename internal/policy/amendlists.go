package policy

import (
	"encoding/json"
	"slices"

	"go4.org/netipx"
)

// listed reports whether one of the policy's allow rules, or deny rules, covers a target.
func (p *Policy) listed(allow bool, target Target) bool {
	return slices.ContainsFunc(p.Rules(), func(r RuleSummary) bool { return r.Allow == allow && r.Target.Covers(target) })
}

// amendLists amends a policy of allow_out and deny_out. It never empties allow_out, and adds
// no first entry to it under default allow, because either would turn the default round.
func (p *Policy) amendLists(a Amendment) (*Policy, error) {
	var doc listsDocument
	if err := json.Unmarshal(p.document, &doc); err != nil {
		return nil, err
	}
	denied := p.listed(false, a.Target)
	open := p.defaultAllow || p.listed(true, a.Target)
	switch {
	case a.Action == Deny && denied, a.Action == Allow && open && !denied:
		return p, nil
	case len(a.Ports) > 0:
		return nil, inexact("allow_out and deny_out have no ports; leave the port out to %s every port of %s", a.Action, a.Target)
	case a.Action == Deny:
		doc.DenyOut = append(doc.DenyOut, a.Target.String())
		return compileDocument(doc)
	}

	doc.DenyOut = slices.DeleteFunc(doc.DenyOut, func(entry string) bool {
		host, _, _ := cutPort(entry)
		return canonicalTarget(host) == a.Target.String()
	})
	if !open {
		doc.AllowOut = append(doc.AllowOut, a.Target.String())
	}
	next, err := compileDocument(doc)
	switch {
	case err != nil:
		return nil, err
	case next.listed(false, a.Target):
		return p, nil // a wider deny always wins here
	case p.defaultAllow && len(p.nameRules) > 0 && len(next.nameRules) == 0:
		return nil, inexact("%s is its last name, and with no name its default would open internal addresses too; replace the whole policy", a.Target)
	}
	return next, nil
}

// amendTenant amends egress_ip. A denied range is cut out of the entries that overlap it.
func (p *Policy) amendTenant(a Amendment) (*Policy, error) {
	var doc tenantDocument
	if err := json.Unmarshal(p.document, &doc); err != nil {
		return nil, err
	}
	overlaps := func(r RuleSummary) bool { return r.Target.Addrs.Overlaps(a.Target.Addrs) }
	switch {
	case a.Target.IsName():
		return nil, inexact("egress_ip holds only addresses and CIDRs; give the address of %s", a.Target)
	case a.Action == Allow && p.listed(true, a.Target), a.Action == Deny && !slices.ContainsFunc(p.Rules(), overlaps):
		return p, nil
	case len(a.Ports) > 0:
		return nil, inexact("egress_ip has no ports; leave the port out to %s every port of %s", a.Action, a.Target)
	case a.Action == Allow:
		doc.EgressIP = append(doc.EgressIP, a.Target.String())
		return compileDocument(doc)
	}
	for _, r := range slices.Backward(p.Rules()) {
		if overlaps(r) {
			doc.EgressIP = slices.Replace(doc.EgressIP, r.Place.Number, r.Place.Number+1, cidrsWithout(r.Target.Addrs, a.Target.Addrs)...)
		}
	}
	return compileDocument(doc)
}

func cidrsWithout(all, part netipx.IPRange) (cidrs []string) {
	var rest netipx.IPSetBuilder
	rest.AddRange(all)
	rest.RemoveRange(part)
	set, _ := rest.IPSet() // fails only for invalid ranges
	for _, prefix := range set.Prefixes() {
		cidrs = append(cidrs, Target{Addrs: netipx.RangeOfPrefix(prefix)}.String())
	}
	return cidrs
}
