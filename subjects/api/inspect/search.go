package inspect

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"fastlet-egress/internal/policy"
)

// attempt is the outcome of one lookup that the sandbox's resolver would make.
type attempt struct {
	name   policy.Name
	lookup policy.Lookup // with the CNAME chain judged
	via    []policy.Name
	addrs  []netip.Addr
	err    error
}

func (q *explainer) try(ctx context.Context, name policy.Name) attempt {
	a := attempt{name: name, lookup: q.Subject.Book.Lookup(q.rules, name, q.now)}
	a.err = a.lookup.Fault
	if !a.lookup.Allowed || a.err != nil || q.Resolve == nil {
		return a
	}
	var found policy.Resolution
	found, a.err = q.Resolve(ctx, name, a.lookup.Servers, q.rules.Pod.Sidecar)
	for _, answer := range found.Addrs {
		a.addrs = append(a.addrs, answer.Addr.Unmap())
	}
	a.via = found.Via()
	a.lookup.Verdict = q.rules.CheckCNAMEs(a.lookup.Verdict, a.via)
	return a
}

// search looks the target's name up as a client would: alone, and under each of the pod's
// search domains. It returns the lookup that decides what becomes of the connection.
func (q *explainer) search(ctx context.Context) attempt {
	names := []policy.Name{q.Name}
	switch {
	case q.Absolute || q.Resolve == nil:
	case q.isOneLabel():
		names = append(q.rules.Pod.SearchList(q.Name), q.Name)
	default:
		names = append(names, q.rules.Pod.SearchList(q.Name)...)
	}
	var alone attempt
	var denied []attempt
	for _, name := range names {
		a := q.try(ctx, name)
		switch {
		case a.lookup.Allowed && len(a.addrs) > 0:
			return a
		case a.err != nil && (name == q.Name || q.isOneLabel()):
			return a
		case name == q.Name:
			alone = a
		case !a.lookup.Allowed:
			denied = append(denied, a)
		}
	}
	return q.likeliestMeant(alone, denied)
}

// likeliestMeant chooses the lookup to explain when none gave an address. A denied name is
// never resolved, so which of the denied full names exists is unknown.
func (q *explainer) likeliestMeant(alone attempt, denied []attempt) attempt {
	singledOut := slices.IndexFunc(denied, func(a attempt) bool {
		return a.lookup.Place != policy.Place{} && !q.rules.Incidental(a.name, a.lookup.Verdict)
	})
	deniedByRule := !alone.lookup.Allowed && alone.lookup.Reason != policy.ReasonDefault
	switch {
	case deniedByRule:
		return alone
	case singledOut >= 0 && (alone.lookup.Allowed || q.isOneLabel()):
		return denied[singledOut]
	case len(denied) > 0 && q.isOneLabel():
		return denied[0]
	}
	return alone
}

func (t Target) isOneLabel() bool { return !strings.Contains(string(t.Name), ".") }

// searchNote says how a short name came to be judged as a full name.
func (q *explainer) searchNote(found attempt) string {
	if found.lookup.Allowed {
		return fmt.Sprintf("The pod's search list makes %s into %s.", q.shortName, found.name)
	}
	return fmt.Sprintf("No allowed name on the pod's search list has an address, and denied names are not resolved. If %s is not the name that you mean, explain one of: %s.",
		found.name, joinFirstFew(q.rules.Pod.SearchList(q.shortName)))
}
