package inspect

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"net/netip"
	"slices"
	"strings"

	"fastlet-egress/internal/events"
	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects/api"
)

// SuggestOptions say how a suggested policy is written.
type SuggestOptions struct {
	Dialect   policy.Dialect
	Ports     bool // hold each name to the TCP ports that it was used on
	Wildcards bool // fold the names that share a parent
}

func (p Parts) suggest(r *http.Request) (Suggestion, error) {
	options, err := readSuggestOptions(r)
	if err != nil {
		return Suggestion{}, err
	}
	found, err := p.identify(r.FormValue("subject"))
	if err != nil {
		return Suggestion{}, err
	}
	if err := p.CollectFlows(); err != nil {
		return Suggestion{}, err
	}
	used := Used{Usage: p.Events.Usage(found.UID)}
	if options.Ports {
		used.Answers = answersOf(p.Events.Read(events.Query{Subject: found.UID}).Events)
	}
	suggestion := Suggest(p.Registry.Rules(policy.DenyAll), used, options)
	suggestion.Subject = found.UID
	return suggestion, nil
}

func readSuggestOptions(r *http.Request) (o SuggestOptions, err error) {
	if o.Dialect, err = parseDialect(r.FormValue("dialect")); err != nil {
		return o, api.Invalid("dialect: %w", err)
	}
	if o.Ports, err = policy.ParseSwitch(r.FormValue("ports")); err != nil {
		return o, api.Invalid("ports: %w", err)
	}
	if o.Wildcards, err = policy.ParseSwitch(r.FormValue("wildcards")); err != nil {
		return o, api.Invalid("wildcards: %w", err)
	}
	if o.Ports && o.Dialect == policy.AllowOut {
		return o, api.Invalid("ports: the dialect allow_out has none")
	}
	return o, nil
}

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

// Used is a subject's history.
type Used struct {
	events.Usage

	// Answers has the names that gave each address, as far as the lookups are still among the events.
	Answers map[netip.Addr][]policy.Name
}

func answersOf(kept []events.Event) map[netip.Addr][]policy.Name {
	answers := map[netip.Addr][]policy.Name{}
	for _, event := range kept {
		if event.Kind != events.Lookup || !event.Allowed {
			continue
		}
		for _, addr := range event.Addrs {
			if !slices.Contains(answers[addr], event.Name) {
				answers[addr] = append(answers[addr], event.Name)
			}
		}
	}
	return answers
}

// suggester holds the state of one call of Suggest.
type suggester struct {
	Suggestion
	closed policy.Evaluator

	unwritable, always, never []string // what is left out
}

// Suggest returns the tightest default-deny policy that covers a history. closed has the operator's
// rules and a policy that allows nothing. What the operator's rules decide needs no rule, and gets none.
func Suggest(closed policy.Evaluator, used Used, options SuggestOptions) Suggestion {
	s := &suggester{Suggestion: Suggestion{Overflowed: used.Overflowed}, closed: closed}
	if used.Overflowed {
		s.notef("the history overflowed after %d entries: the sandbox used more than this policy allows", len(used.Names)+len(used.Dials))
	} else if len(used.Names)+len(used.Dials) == 0 {
		s.notef("the sandbox has used nothing since it was bound, or since egress started")
	}
	rules := slices.Concat(s.nameRules(used, options), s.addressRules(used.Dials))
	s.setPolicy(rules, options.Dialect)
	s.noteList("left out, as allow.always has them", s.always)
	s.noteList("left out, as no policy can allow them now", s.never)
	s.noteList("left out, as no rule can spell them", s.unwritable)
	if len(s.Policy) > policy.MaxSize && !closed.Pod.Sidecar {
		s.notef("the policy has %d bytes and a sandbox's may have %d; replace some names with wildcards, as --wildcards does", len(s.Policy), policy.MaxSize)
	}
	return s.Suggestion
}

func (s *suggester) needsRule(target string, verdict policy.Verdict) bool {
	switch {
	case verdict.Allowed:
		s.always = append(s.always, target)
	case verdict.Reason != policy.ReasonDefault:
		s.never = append(s.never, fmt.Sprintf("%s (%s)", target, verdict.Rule()))
	}
	return verdict.Reason == policy.ReasonDefault
}

func (s *suggester) nameRules(used Used, options SuggestOptions) (rules []policy.Rule) {
	var names []policy.Name
	for _, name := range usedNames(used.Usage) {
		// The sandbox chose these names. One that would be read as a wildcard or as an
		// address must not become a rule.
		if parsed, err := policy.ParseName(string(name)); err != nil || parsed != name {
			s.unwritable = append(s.unwritable, policy.Quote(string(name)))
		} else if s.needsRule(string(name), s.closed.Name(name)) {
			names = append(names, name)
		}
	}
	patternOf := func(name policy.Name) policy.Pattern { return policy.Pattern{Name: name} }
	if options.Wildcards {
		patternOf = wildcardsFor(names, s.closed.Pod)
	}
	members := map[string][]policy.Name{}
	for _, name := range names {
		target := patternOf(name).String()
		members[target] = append(members[target], name)
	}
	ports := portsByName(used)
	for _, target := range slices.Sorted(maps.Keys(members)) {
		rule := policy.Rule{Action: policy.Allow, Target: target}
		if options.Ports {
			rule.Ports = ports.forRule(target, members[target])
		}
		if strings.HasPrefix(target, "*") {
			s.notef("%s stands for %s", target, joinFirstFew(members[target]))
		}
		rules = append(rules, rule)
	}
	s.noteList("open on every port, as they were used with more than TCP, with FTP or on too many ports", ports.unheld)
	s.noteList("given the ports of the other names, as no connection to them was seen", ports.guessed)
	return rules
}

func (s *suggester) addressRules(dials []events.Dial) (rules []policy.Rule) {
	ports := map[netip.Addr][]uint16{}
	for _, dial := range dials {
		flow := policy.Flow{Addr: dial.Addr, TCP: dial.Port != 0, Port: dial.Port}
		if s.needsRule(dial.Addr.String(), s.closed.Flow(flow, policy.Lease{})) {
			ports[dial.Addr] = append(ports[dial.Addr], dial.Port)
		}
	}
	for _, addr := range slices.SortedFunc(maps.Keys(ports), netip.Addr.Compare) {
		rules = append(rules, policy.Rule{Action: policy.Allow, Target: addr.String(), Ports: rulePorts(ports[addr])})
	}
	return rules
}

// usedNames sorts the names of a history, and adds a.test for the SRV name _http._tcp.a.test. A client
// such as apt connects to the record's target but sends a.test as its Host or SNI. It never
// looks a.test up, so only a run through the proxy would show that name.
func usedNames(used events.Usage) []policy.Name {
	all := slices.Clone(used.Names)
	for _, name := range used.Names {
		service, rest, _ := strings.Cut(string(name), ".")
		if domain, isTCP := strings.CutPrefix(rest, "_tcp."); isTCP && strings.HasPrefix(service, "_") {
			all = append(all, policy.Name(domain))
		}
	}
	for _, flow := range used.Flows {
		if flow.Name != "" { // its lookup may be older than this process, or have found the list of names full
			all = append(all, flow.Name)
		}
	}
	slices.Sort(all)
	return slices.Compact(all)
}

// setPolicy writes allow rules as a default-deny policy.
func (s *suggester) setPolicy(rules []policy.Rule, dialect policy.Dialect) {
	if dialect == policy.OpenSandbox {
		s.Policy, _ = json.Marshal(policy.Document{DefaultAction: policy.Deny, Egress: append([]policy.Rule{}, rules...)}) // plain data cannot fail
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
		s.notef("allow_out has no ports, so every port is open on %s", joinFirstFew(widened))
	}
}

func (s *suggester) notef(format string, args ...any) {
	s.Notes = append(s.Notes, fmt.Sprintf(format, args...))
}

func (s *suggester) noteList(what string, targets []string) {
	slices.Sort(targets)
	if len(targets) > 0 {
		s.notef("%s: %s", what, joinFirstFew(slices.Compact(targets)))
	}
}
