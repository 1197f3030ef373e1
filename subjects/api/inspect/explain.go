package inspect

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects"
)

// Exceptions are the settings that let a flow pass before any policy is asked.
type Exceptions struct {
	PodPorts        policy.Ports
	ExemptResolvers []netip.Addr
}

// Case is a subject whose flows are to be explained. Every verdict comes from
// its evaluator and its lease book; a Case only puts them into words.
type Case struct {
	Subject subjects.Description
	Exceptions

	// Resolve looks up an allowed name, at servers if there are any. If it is nil,
	// names are taken to have a public address that no rule mentions.
	Resolve func(ctx context.Context, name policy.Name, servers []netip.Addr, ipv6 bool) (policy.Resolution, error)
}

// explainer holds the state of one explanation.
type explainer struct {
	Case
	Target
	rules   policy.Evaluator
	now     time.Time
	byPlace map[policy.Place]policy.RuleSummary

	// shortName is the name that the client has, if the search list has made it into Target.Name.
	shortName policy.Name

	lookup     policy.Lookup // of the name, with its CNAME chain judged
	via        []policy.Name
	unresolved bool // the name has no known address, so a typical one is judged
}

// Explain judges a new flow as if the sandbox looked the name up first. It
// changes no lease, and resolves no name that is denied.
func (c Case) Explain(ctx context.Context, target Target) Explanation {
	q := c.explainer()
	e := q.explain(ctx, target)
	if c.Subject.State != subjects.Active {
		return e
	}
	e.Command = q.command(ctx, e)
	if e.Allowed {
		e.WouldDeny = q.auditRule(e)
	}
	return e
}

func (c Case) explainer() *explainer {
	q := &explainer{Case: c, rules: c.Subject.Rules, now: time.Now(), byPlace: map[policy.Place]policy.RuleSummary{}}
	if q.rules.Policy != nil {
		for _, rule := range q.rules.Policy.Rules() {
			q.byPlace[rule.Place] = rule
		}
	}
	return q
}

// explain forgets the explainer's last target, and judges another.
func (q *explainer) explain(ctx context.Context, target Target) Explanation {
	*q = explainer{Case: q.Case, Target: target, rules: q.rules, now: q.now, byPlace: q.byPlace}
	e := Explanation{Subject: q.Subject.UID, Host: target.host(), Port: target.Port, Protocol: target.Protocol, Layers: []Layer{}, Paths: []Path{}}
	if q.Subject.State != subjects.Active {
		q.explainClosed(&e)
		return e
	}
	q.explainActive(ctx, &e)
	if !e.Allowed && e.Rule == policy.ReasonDefault.String() {
		e.Notes = append(e.Notes, q.inertRules()...)
	}
	return e
}

// inertRules lists the invalid allow rules whose text has the host, as they were probably meant for it.
func (q *explainer) inertRules() (notes []string) {
	for _, err := range q.rules.Policy.InvalidTargets() {
		if strings.Contains(strings.ToLower(err.Error()), q.host()) {
			notes = append(notes, fmt.Sprintf("An invalid rule allows nothing: %v.", err))
		}
	}
	return notes
}

func (q *explainer) explainActive(ctx context.Context, e *Explanation) {
	addrs := []netip.Addr{q.Addr}
	if q.Name != "" {
		addrs = q.explainName(ctx, e)
		if !q.lookup.Allowed || e.Error != "" {
			return
		}
	}
	q.unresolved = len(addrs) == 0
	if q.unresolved {
		e.Notes = append(e.Notes, q.whyUnresolved())
	}
	e.Paths = q.paths(addrs)
	if q.hasHTTPRules() {
		e.Method, e.Path = q.Method, q.Path
	}
	allowed := slices.IndexFunc(e.Paths, func(p Path) bool { return p.Allowed })
	e.Decision = e.Paths[max(0, allowed)].Decision
	if e.Allowed && slices.ContainsFunc(e.Paths, func(p Path) bool { return !p.Allowed }) {
		e.Notes = append(e.Notes, "Only some of the addresses are allowed. A client that picks another may wait before it tries the next.")
	}
}

func (q *explainer) explainClosed(e *Explanation) {
	layer := Layer{LayerSubject, Deny, policy.ReasonInactive.String(), "bound, but not yet told that its data plane is ready"}
	e.Change = "nothing passes until the Fastlet sends the hook sandbox.data-plane-ready"
	switch {
	case q.Subject.State == subjects.Quarantined:
		layer.Rule, layer.Detail, e.Change = string(subjects.Quarantined), "an operator has closed it", "end the quarantine"
		e.Command = "egress release " + ShellWord(q.Subject.UID)
	case q.rules.Policy == nil:
		layer.Detail, e.Change = "its binding has no policy", "give the sandbox a network policy"
	}
	e.Rule, e.Layers = layer.Rule, append(e.Layers, layer)
	if path, open := q.bypass(q.Addr); q.Addr.IsValid() && q.rules.Pod.Sidecar && open && path.Allowed && q.Port != policy.PortDNS {
		path.Addresses = []netip.Addr{q.Addr}
		e.Decision, e.Paths = path.Decision, append(e.Paths, path)
	}
}

// explainName adds the name's layer, and returns its addresses.
func (q *explainer) explainName(ctx context.Context, e *Explanation) []netip.Addr {
	found := q.search(ctx)
	if found.name != q.Name {
		q.shortName, q.Name, e.FullName = q.Name, found.name, found.name
		e.Notes = append(e.Notes, q.searchNote(found))
	}
	q.lookup, q.via = found.lookup, found.via
	verdict := q.lookup.Verdict
	layer := q.layer(LayerHost, verdict, q.nameDetail())
	if len(q.lookup.Servers) > 0 && verdict.Allowed && verdict.Reason == policy.ReasonDefault {
		layer.Rule = "dns"
	}
	e.Layers, e.Rule = append(e.Layers, layer), layer.Rule
	switch {
	case !verdict.Allowed:
		e.Change = q.toAllowName()
		// Whoever opens the name should not need a second round to learn of the port.
		if port := q.portLayer(q.typicalPublicAddr()); port.Verdict == Deny && !q.rules.Pod.NamesOnly {
			e.Layers = append(e.Layers, port)
			if port.Rule == policy.ReasonPortCap.String() {
				e.Change += fmt.Sprintf("; then add %d to reachable.ports.cap, for every sandbox", q.Port)
			}
		}
	case found.err != nil:
		e.Error = fmt.Sprintf("the name is allowed, but looking it up fails: %v", found.err)
	}
	return found.addrs
}

func (q *explainer) whyUnresolved() string {
	switch {
	case q.Resolve == nil:
		return "The name was not resolved, so the rules for its addresses were not tried."
	case q.rules.Pod.Sidecar:
		return "The resolver has no address for the name, so a connection fails whatever the rules say."
	}
	return "The resolver has no IPv4 address for the name, so a connection fails whatever the rules say."
}

func (q *explainer) nameDetail() string {
	var detail string
	switch verdict := q.lookup.Verdict; {
	case !verdict.Allowed && len(q.via) > 0:
		return "a name on its CNAME chain is denied: " + joinFirstFew(q.via)
	case verdict.Reason == policy.ReasonNoDNS:
		return "the policy turns DNS off"
	case verdict.Reason == policy.ReasonAlias:
		detail = "an allowed name's CNAME led here a moment ago"
	case len(q.lookup.Servers) > 0:
		detail = "asked at the policy's own servers, " + joinFirstFew(q.lookup.Servers)
	case verdict.Reason == policy.ReasonDefault:
		detail = "no rule matches the name"
	default:
		detail = "the first rule that matches the name"
		if !verdict.HTTPOnly && verdict.Ports.Count() > q.byPlace[verdict.Place].Ports.Count() {
			detail = fmt.Sprintf("joined rules open TCP %s, and this is the first", verdict.Ports)
		}
	}
	if len(q.via) > 0 {
		detail += "; CNAME " + joinFirstFew(q.via)
	}
	return detail
}

// paths judges each address, and groups the addresses that get the same explanation.
func (q *explainer) paths(addrs []netip.Addr) (paths []Path) {
	if len(addrs) == 0 {
		path := q.path(q.typicalPublicAddr())
		path.Addresses = []netip.Addr{}
		return []Path{path}
	}
	slices.SortFunc(addrs, netip.Addr.Compare)
	for _, addr := range slices.Compact(addrs) {
		path := q.path(addr)
		at := slices.IndexFunc(paths, func(p Path) bool { return p.Decision == path.Decision && slices.Equal(p.Layers, path.Layers) })
		if at < 0 {
			at, paths = len(paths), append(paths, path)
		}
		paths[at].Addresses = append(paths[at].Addresses, addr)
	}
	return paths
}

// typicalPublicAddr samples public addresses, and returns one with the most common
// verdict. It stands in for an unresolved name, and nothing is sent to it.
func (q *explainer) typicalPublicAddr() (typical netip.Addr) {
	votes, most := map[string]int{}, 0
	for first := byte(11); first < 224; first += 20 {
		addr := netip.AddrFrom4([4]byte{first, 77, 77, 77})
		verdict := q.rules.Flow(q.flow(addr), policy.Lease{}).String()
		if votes[verdict]++; votes[verdict] > most {
			typical, most = addr, votes[verdict]
		}
	}
	return typical
}

// layer describes a verdict. It quotes a policy's rule, as "egress[3]" alone says little.
func (q *explainer) layer(name LayerName, verdict policy.Verdict, detail string) Layer {
	layer := Layer{name, Deny, verdict.Rule(), detail}
	if verdict.Allowed {
		layer.Verdict = Allow
	}
	if rule, ok := q.byPlace[verdict.Place]; ok {
		layer.Detail += " (" + rule.String() + ")"
	}
	return layer
}

func undecided(name LayerName, detail string) Layer {
	return Layer{Name: name, Verdict: None, Detail: detail}
}

// joinFirstFew lists the first items, and counts the rest.
func joinFirstFew[T any](items []T) string {
	const shown = 8
	var texts []string
	for _, item := range items[:min(len(items), shown)] {
		texts = append(texts, fmt.Sprint(item))
	}
	if len(items) > shown {
		texts = append(texts, fmt.Sprintf("and %d more", len(items)-shown))
	}
	return strings.Join(texts, ", ")
}
