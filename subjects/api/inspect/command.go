package inspect

import (
	"context"
	"net/netip"
	"regexp"
	"strings"

	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects/leases"
)

// command returns the "egress policy" command that reverses an explanation's verdict, or "" if
// none does so alone. It tries each amendment on a copy of the policy, so the command is known to work.
func (q *explainer) command(ctx context.Context, e Explanation) string {
	if q.Subject.UID == "" || q.rules.Policy == nil || e.Error != "" {
		return ""
	}
	action, addrs := policy.Allow, []netip.Addr{}
	if e.Allowed {
		action = policy.Deny
	}
	for _, path := range e.Paths {
		addrs = append(addrs, path.Addresses...)
	}
	for _, a := range q.amendments(action, addrs) {
		next, err := q.rules.Policy.Amend(a)
		if err != nil || next == q.rules.Policy {
			continue
		}
		if q.underPolicy(next, addrs).explain(ctx, q.judged()).Allowed != e.Allowed {
			return commandLine(q.Subject.UID, a)
		}
	}
	return ""
}

// amendments lists the edits that are worth trying, the narrowest first.
func (q *explainer) amendments(action policy.Action, addrs []netip.Addr) (list []policy.Amendment) {
	hosts := []string{q.host()}
	if q.Name != "" && len(addrs) == 1 {
		hosts = append(hosts, addrs[0].String())
	}
	for _, host := range hosts {
		whole, err := policy.ParseAmendment(action, host)
		if err != nil {
			continue
		}
		narrow := whole
		narrow.Ports = policy.PortsOf(q.Port)
		switch canNarrow := q.whyNoPort(host) == ""; {
		case !canNarrow:
			list = append(list, whole)
		case action == policy.Allow:
			list = append(list, narrow)
		default:
			list = append(list, narrow, whole)
		}
	}
	return list
}

// underPolicy returns an explainer for another policy. It sends no query, because the name may be denied now.
func (q *explainer) underPolicy(next *policy.Policy, addrs []netip.Addr) *explainer {
	c := q.Case
	c.Subject.Rules.Policy, c.Subject.Book = next, leases.NewBook(0)
	var answer policy.Resolution
	for _, addr := range addrs {
		answer.Addrs = append(answer.Addrs, policy.TimedAddr{Addr: addr})
	}
	for _, name := range q.via {
		answer.Chain = append(answer.Chain, policy.Hop{Target: name})
	}
	c.Resolve = func(context.Context, policy.Name, []netip.Addr, bool) (policy.Resolution, error) { return answer, nil }
	return c.explainer()
}

// judged is the target under the name that the search list has made of it.
func (q *explainer) judged() Target {
	target := q.Target
	target.Absolute = true
	return target
}

func commandLine(uid string, a policy.Amendment) string {
	words := []string{"egress", "policy", string(a.Action)}
	if strings.HasPrefix(uid, "-") || strings.HasPrefix(a.Destination(), "-") {
		words = append(words, "--")
	}
	return strings.Join(append(words, ShellWord(uid), ShellWord(a.Destination())), " ")
}

var plainWord = regexp.MustCompile(`^[A-Za-z0-9_./:@=,+-]+$`)

// ShellWord quotes text if a shell would act on it.
func ShellWord(text string) string {
	if plainWord.MatchString(text) {
		return text
	}
	return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'"
}
