package inspect

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"fastlet-egress/internal/events"
	"fastlet-egress/internal/policy"
)

// maxSuggestedPorts is what one rule may have.
const maxSuggestedPorts = 256

// Suggest returns the tightest default-deny policy that covers a usage. What the
// operator's rules decide needs no rule, and gets none.
func Suggest(pod *policy.Pod, overlay *policy.Overlay, used events.Usage) Suggestion {
	closed := policy.Evaluator{Pod: pod, Overlay: overlay, Policy: policy.DenyAll}
	rules := []policy.Rule{}
	var unwritable, always, never []string
	needsRule := func(target string, verdict policy.Verdict) bool {
		switch {
		case verdict.Allowed:
			always = append(always, target)
		case verdict.Reason != policy.ReasonDefault:
			never = append(never, fmt.Sprintf("%s (%s)", target, verdict.Rule()))
		}
		return verdict.Reason == policy.ReasonDefault
	}

	for _, name := range slices.Sorted(slices.Values(used.Names)) {
		// The sandbox chose these names. One that would be read as a wildcard or as an
		// address must not become a rule.
		if parsed, err := policy.ParseName(string(name)); err != nil || parsed != name {
			unwritable = append(unwritable, policy.Quote(string(name)))
		} else if needsRule(string(name), closed.Name(name)) {
			rules = append(rules, policy.Rule{Action: policy.Allow, Target: string(name)})
		}
	}

	ports := map[netip.Addr][]uint16{}
	for _, dial := range used.Dials {
		if needsRule(dial.Addr.String(), closed.Flow(policy.Flow{Addr: dial.Addr, TCP: dial.Port != 0, Port: dial.Port}, policy.Lease{})) {
			ports[dial.Addr] = append(ports[dial.Addr], dial.Port)
		}
	}
	for _, addr := range slices.SortedFunc(maps.Keys(ports), netip.Addr.Compare) {
		rule := policy.Rule{Action: policy.Allow, Target: addr.String()}
		if !slices.Contains(ports[addr], 0) && len(ports[addr]) <= maxSuggestedPorts {
			// Single ports, not ranges, because OpenSandbox's server takes only those.
			for port := range policy.PortsOf(ports[addr]...).Each {
				rule.Ports = append(rule.Ports, policy.PortRange{Low: port, High: port})
			}
		}
		rules = append(rules, rule)
	}

	s := Suggestion{Policy: policy.Document{DefaultAction: policy.Deny, Egress: rules}, Overflowed: used.Overflowed}
	if used.Overflowed {
		s.Notes = append(s.Notes, fmt.Sprintf("the history overflowed after %d entries: the sandbox used more than this policy allows", len(used.Names)+len(used.Dials)))
	} else if len(used.Names)+len(used.Dials) == 0 {
		s.Notes = append(s.Notes, "the sandbox has used nothing since it was bound, or since egress started")
	}
	s.leftOut("allow.always has them", always)
	s.leftOut("no policy can allow them now", never)
	s.leftOut("no rule can spell them", unwritable)
	if text, err := json.Marshal(s.Policy); err == nil && len(text) > policy.MaxSize && !pod.Sidecar {
		s.Notes = append(s.Notes, fmt.Sprintf("the policy has %d bytes and a sandbox's may have %d; replace some names with wildcards", len(text), policy.MaxSize))
	}
	return s
}

func (s *Suggestion) leftOut(why string, targets []string) {
	if slices.Sort(targets); len(targets) > 0 {
		s.Notes = append(s.Notes, fmt.Sprintf("left out, as %s: %s", why, joinFirstFew(slices.Compact(targets))))
	}
}
