package inspect

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"fastlet-egress/internal/events"
	"fastlet-egress/internal/policy"
)

// maxSuggestedPorts is what one rule may have.
const maxSuggestedPorts = 256

// parseDialect reads the name of a dialect in which a policy can be suggested.
func parseDialect(text string) (policy.Dialect, error) {
	switch strings.ReplaceAll(strings.ToLower(text), "-", "_") {
	case "", policy.OpenSandbox.String(), "opensandbox":
		return policy.OpenSandbox, nil
	case policy.AllowOut.String(), "tensorlake":
		return policy.AllowOut, nil
	}
	return 0, fmt.Errorf("%s: want %s or %s", policy.Quote(text), policy.OpenSandbox, policy.AllowOut)
}

// Suggest returns the tightest default-deny policy that covers a usage. What the
// operator's rules decide needs no rule, and gets none.
func Suggest(pod *policy.Pod, overlay *policy.Overlay, used events.Usage, dialect policy.Dialect) Suggestion {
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

	for _, name := range withServiceDomains(used.Names) {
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

	s := Suggestion{Overflowed: used.Overflowed}
	s.setPolicy(rules, dialect)
	if used.Overflowed {
		s.Notes = append(s.Notes, fmt.Sprintf("the history overflowed after %d entries: the sandbox used more than this policy allows", len(used.Names)+len(used.Dials)))
	} else if len(used.Names)+len(used.Dials) == 0 {
		s.Notes = append(s.Notes, "the sandbox has used nothing since it was bound, or since egress started")
	}
	s.leftOut("allow.always has them", always)
	s.leftOut("no policy can allow them now", never)
	s.leftOut("no rule can spell them", unwritable)
	if len(s.Policy) > policy.MaxSize && !pod.Sidecar {
		s.Notes = append(s.Notes, fmt.Sprintf("the policy has %d bytes and a sandbox's may have %d; replace some names with wildcards", len(s.Policy), policy.MaxSize))
	}
	return s
}

// withServiceDomains sorts names, and adds a.test for the SRV name _http._tcp.a.test. A client
// such as apt connects to the record's target but sends a.test as its Host or SNI. It never
// looks a.test up, so only a run through the proxy would show that name.
func withServiceDomains(names []policy.Name) []policy.Name {
	all := slices.Clone(names)
	for _, name := range names {
		service, rest, _ := strings.Cut(string(name), ".")
		if domain, isTCP := strings.CutPrefix(rest, "_tcp."); isTCP && strings.HasPrefix(service, "_") {
			all = append(all, policy.Name(domain))
		}
	}
	slices.Sort(all)
	return slices.Compact(all)
}

// setPolicy writes allow rules as a default-deny policy.
func (s *Suggestion) setPolicy(rules []policy.Rule, dialect policy.Dialect) {
	if dialect == policy.OpenSandbox {
		s.Policy, _ = json.Marshal(policy.Document{DefaultAction: policy.Deny, Egress: rules}) // plain data cannot fail
		return
	}
	if len(rules) == 0 {
		// An empty allow_out alone would allow everything.
		s.Policy = json.RawMessage(`{"allow_out":[],"allow_internet_access":false}`)
		return
	}
	var targets, widened []string
	for _, rule := range rules {
		targets = append(targets, rule.Target)
		if len(rule.Ports) > 0 {
			widened = append(widened, rule.Target)
		}
	}
	s.Policy, _ = json.Marshal(map[string][]string{"allow_out": targets}) // plain data cannot fail
	if len(widened) > 0 {
		s.Notes = append(s.Notes, "allow_out has no ports, so every port is open on "+joinFirstFew(widened))
	}
}

func (s *Suggestion) leftOut(why string, targets []string) {
	if slices.Sort(targets); len(targets) > 0 {
		s.Notes = append(s.Notes, fmt.Sprintf("left out, as %s: %s", why, joinFirstFew(slices.Compact(targets))))
	}
}
