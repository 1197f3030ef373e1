package policy

import (
	"encoding/json"
	"fmt"
	"slices"
)

type listsDocument struct {
	AllowOut []string `json:"allow_out,omitzero"`
	DenyOut  []string `json:"deny_out,omitzero"`
	Internet *bool    `json:"allow_internet_access,omitempty"`
}

// readAllowOut reads Tensorlake's dialect, in which a deny always wins. The deny
// rules are added first, which has that effect in the evaluator.
func readAllowOut(fields object, p *Policy) error {
	var doc listsDocument
	var err error
	if doc.DenyOut, err = readDestinations(fields, "deny_out", false, p); err != nil {
		return err
	}
	if doc.AllowOut, err = readDestinations(fields, "allow_out", true, p); err != nil {
		return err
	}
	if doc.Internet, err = field[*bool](fields, "allow_internet_access", "true or false"); err != nil {
		return err
	}
	p.offline = doc.Internet != nil && !*doc.Internet
	p.defaultAllow = !p.offline && len(doc.AllowOut) == 0
	if len(doc.AllowOut) > len(p.inert) && p.deniesAllItAllows() {
		p.warnf("deny_out covers all of allow_out, and deny always wins here: nothing is reachable")
	}
	if doc.AllowOut == nil && doc.DenyOut == nil && doc.Internet == nil {
		// All three fields were null. The document would be "{}", which is default deny.
		doc.Internet = new(true)
	}
	p.document, err = json.Marshal(doc)
	return err
}

func readDestinations(fields object, name string, allow bool, p *Policy) ([]string, error) {
	list, err := stringList(fields, name)
	if err != nil {
		return nil, err
	}
	for i, text := range list {
		place := item(name, i)
		if err := p.countRule(place); err != nil {
			return nil, err
		}
		host, port, hasPort := cutPort(text)
		target, err := parsePolicyTarget(host)
		if err != nil {
			if err := p.invalidTarget(allow, text, fmt.Errorf("%s: %w", place, err)); err != nil {
				return nil, err
			}
			continue
		}
		p.addRule(place, allow, target, nil)
		if hasPort {
			p.warnf("%s: the port :%d is ignored; the rule covers every port of %s", place, port, target)
		}
	}
	return list, nil
}

func (p *Policy) deniesAllItAllows() bool {
	allAddresses := slices.ContainsFunc(p.addrRules, func(r addrRule) bool {
		return !r.allow && r.prefix.Bits() == 0 && r.prefix.Addr().Is4()
	})
	for _, r := range p.nameRules {
		if first, _ := p.names.covering(r.pattern); p.nameRules[first].allow && !allAddresses {
			return false
		}
	}
	index := indexAddresses(p.addrRules)
	for i, r := range p.addrRules {
		if _, overruled := index.overruledBy(i); r.allow && !overruled {
			return false
		}
	}
	return true
}

// ExactLeases reports whether leases last exactly their TTL for what is not TCP, and
// are checked on each such packet. TCP gets the grace and renewal of the other dialects.
func (p *Policy) ExactLeases() bool { return p.dialect == AllowOut }

// AlwaysDropsEstablished reports whether a change to this policy judges open
// flows again without being asked to.
func (p *Policy) AlwaysDropsEstablished() bool { return p.dialect == AllowOut }

// DeniesAddressesOf reports whether the addresses of name are to be looked up and denied.
func (e Evaluator) DeniesAddressesOf(name Name) bool {
	rank, exact := e.Policy.names.exact[name]
	return e.Policy.dialect == AllowOut && exact && !e.Policy.nameRules[rank].allow && e.Name(name).Reason == ReasonRule
}

// BlockedNames lists the names for which DeniesAddressesOf is true.
func (e Evaluator) BlockedNames() []Name {
	var names []Name
	for name := range e.Policy.names.exact {
		if !(Pattern{Name: name}).HasStar() && e.DeniesAddressesOf(name) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}
