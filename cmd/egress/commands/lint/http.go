package lint

import (
	"fmt"
	"slices"

	"fastlet-egress/internal/policy"
)

// waysRoundHTTPRules warns of whatever else lets a sandbox reach a host that has HTTP rules.
func waysRoundHTTPRules(rules policy.Evaluator) (advice []string) {
	all := rules.Policy.Rules()
	first := slices.IndexFunc(all, func(r policy.RuleSummary) bool { return r.HTTP != nil })
	if first < 0 {
		return nil
	}
	add := func(at policy.Place, format string, args ...any) {
		advice = append(advice, at.String()+": "+fmt.Sprintf(format, args...))
	}
	if rules.Policy.DefaultAllow() {
		add(all[first].Place, "default allow gets round the HTTP rules, because the sandbox can connect by address or under another name")
	}
	for _, place := range rules.Overlay.Allow.Spans() {
		add(all[first].Place, "%s gets round the HTTP rules of any host whose address it allows", place)
		break
	}
	alwaysAllowed := patternsOf(&rules.Overlay.Allow, nil)
	for _, rule := range all {
		isAddressRule := rule.Target.Pattern.Name == ""
		opensWebPorts := len(rule.Ports) == 0 || len(rule.Ports.Intersect(rules.Pod.InterceptedPorts())) > 0
		if rule.Allow && isAddressRule && opensWebPorts {
			add(rule.Place, "this rule gets round the HTTP rules of any host whose address it allows")
		}
		if rule.HTTP == nil {
			continue
		}
		if always, found := outranking(rule, &rules.Overlay.Allow, alwaysAllowed); found {
			add(rule.Place, "%s outranks this rule for %s, whose requests are therefore not judged", always.Place, always.Target)
		}
	}
	return advice
}

// outranking finds a name in allow.always that covers a rule's target, or that the target covers.
func outranking(rule policy.RuleSummary, allow *policy.List, patterns []policy.RuleSummary) (policy.RuleSummary, bool) {
	if place, covered := allow.Covers(rule.Target.Pattern); covered {
		return policy.RuleSummary{Place: place, Target: rule.Target}, true
	}
	for _, always := range patterns {
		if rule.Target.Pattern.Covers(always.Target.Pattern) {
			return always, true
		}
	}
	return policy.RuleSummary{}, false
}
