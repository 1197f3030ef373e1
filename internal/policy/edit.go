package policy

import (
	"encoding/json"
	"errors"
	"slices"
	"strings"
)

// Prepend returns the policy with more rules ahead of its own. Of the rules with
// the same target and ports, only the first stays. The index in an error, as in
// "rules[2]", refers to the new rules.
func (p *Policy) Prepend(rules []json.RawMessage) (*Policy, error) {
	doc, err := p.editable(len(rules))
	if err != nil {
		return nil, err
	}
	all := make([]Rule, len(rules))
	added := Policy{lenient: true}
	for i, raw := range rules {
		if all[i], err = readRule(raw, item("rules", i), &added); err != nil {
			return nil, err
		}
	}
	if err := added.CheckReplaces(p); err != nil {
		return nil, err
	}
	doc.Egress = withoutRepeats(all, doc.Egress)
	return compileDocument(doc)
}

// withoutRepeats concatenates lists of rules, and drops a rule if an earlier one has the same
// target and ports. HTTP rules within one list all stay, because they are joined. A new HTTP
// rule replaces the old ones, so that a host can be narrowed.
func withoutRepeats(lists ...[]Rule) (kept []Rule) {
	type key struct{ target, ports string }
	type firstRule struct {
		list   int
		isHTTP bool
	}
	seen := map[key]firstRule{}
	for list, rules := range lists {
		for _, r := range rules {
			k, this := key{canonicalTarget(r.Target), MergePorts(r.Ports...).String()}, firstRule{list, r.HTTP != nil}
			if first, repeated := seen[k]; !repeated || this.isHTTP && first == this {
				seen[k] = this
				kept = append(kept, r)
			}
		}
	}
	return kept
}

// Without returns the policy without the rules for these targets, whatever their
// ports. It returns p itself if there is no such rule. The target "" selects the
// rules that have only ports.
func (p *Policy) Without(targets []string) (*Policy, error) {
	doc, err := p.editable(len(targets))
	if err != nil {
		return nil, err
	}
	unwanted := map[string]bool{}
	for _, target := range targets {
		unwanted[canonicalTarget(target)] = true
	}
	before := len(doc.Egress)
	doc.Egress = slices.DeleteFunc(doc.Egress, func(r Rule) bool { return unwanted[canonicalTarget(r.Target)] })
	if len(doc.Egress) == before {
		return p, nil
	}
	return compileDocument(doc)
}

func (p *Policy) editable(items int) (doc Document, err error) {
	switch {
	case items == 0:
		return doc, errors.New("want a list that is not empty")
	case p.dialect != OpenSandbox:
		return doc, errors.New("only a policy of defaultAction and egress can be edited rule by rule; replace this one whole")
	}
	return doc, json.Unmarshal(p.document, &doc)
}

// canonicalTarget gives one text for all the spellings of a target. Otherwise
// removing "a.test" would leave "a.test." open.
func canonicalTarget(text string) string {
	text = strings.TrimSpace(text)
	if target, err := ParseTarget(text); err == nil {
		return target.String()
	}
	return text
}

func compileDocument[D Document | listsDocument | tenantDocument](doc D) (*Policy, error) {
	data, err := json.Marshal(doc)
	if err != nil {
		return nil, err
	}
	return ParseLenient(data)
}
