package lint

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"go4.org/netipx"

	"fastlet-egress/internal/policy"
	"fastlet-egress/overlay"
)

// metadataAddr is where the clouds hand out the node's credentials.
var metadataAddr = netip.AddrFrom4([4]byte{169, 254, 169, 254})

// adviseOnRules warns of rules that are valid but probably do not do what was meant.
func (r *Result) adviseOnRules() {
	o := r.Overlay
	warn := func(at policy.Place, format string, args ...any) { r.warn(at.File, at.Number, format, args...) }
	for _, list := range []*policy.List{&o.Allow, &o.Leasable} {
		for addrs, place := range list.Spans() {
			if advice := shadowed(policy.Target{Addrs: addrs}, &o.Deny); advice != "" {
				warn(place, "%s", advice)
			}
		}
	}
	for _, w := range patternsOf(&o.Allow, nil) {
		if advice := shadowed(w.Target, &o.Deny); advice != "" {
			warn(w.Place, "%s", advice)
		}
	}

	// The operator cannot edit a feed, so its wildcards get no warning each.
	ownWildcard := func(p policy.Pattern, at policy.Place) bool {
		return p.Wildcard && !strings.HasPrefix(at.File, overlay.KeyDeny+".")
	}
	for _, w := range slices.Concat(patternsOf(&o.Deny, ownWildcard), patternsOf(&o.Allow, ownWildcard)) {
		apex := w.Target.Pattern.Name
		_, denied := o.Deny.MatchName(apex)
		if _, allowed := o.Allow.MatchName(apex); !denied && !allowed && hasApex(w.Target) {
			warn(w.Place, "%s", lacksApex(w.Target))
		}
	}

	if o.PortCap.Contains(policy.PortDoT) && !o.PortCap.Contains(policy.PortDoT+1) {
		r.warn(overlay.KeyPortCap, 0, "port %d, DNS over TLS, stays closed although it is listed", policy.PortDoT)
	}
	wholeDenyList := r.Kind != RuleFile || r.shownAs[overlay.KeyDeny] == overlay.KeyDeny
	if _, denied := o.Deny.MatchAddr(metadataAddr); !denied && wholeDenyList {
		if place, allowed := o.Allow.MatchAddr(metadataAddr); allowed {
			warn(place, "opens the metadata address %s to every sandbox", metadataAddr)
		} else {
			r.warn(overlay.KeyDeny, 0, "no rule for the metadata address %s: any sandbox under default allow can reach it", metadataAddr)
		}
	}
}

// patternsOf lists a list's names by place. A nil keep keeps all.
func patternsOf(list *policy.List, keep func(policy.Pattern, policy.Place) bool) (found []policy.RuleSummary) {
	for pattern, place := range list.Patterns() {
		if keep == nil || keep(pattern, place) {
			found = append(found, policy.RuleSummary{Place: place, Target: policy.Target{Pattern: pattern}})
		}
	}
	slices.SortFunc(found, func(a, b policy.RuleSummary) int {
		if order := a.Place.Compare(b.Place); order != 0 {
			return order
		}
		return cmp.Compare(a.Target.String(), b.Target.String())
	})
	return found
}

// hasApex reports whether t is a wildcard whose parent name could be a host. It is
// false for "*.test", because nobody connects to a top-level domain.
func hasApex(t policy.Target) bool {
	return t.Pattern.Wildcard && strings.Contains(string(t.Pattern.Name), ".")
}

func lacksApex(t policy.Target) string {
	return fmt.Sprintf("%s does not match %s itself; add that if it is meant too", t, t.Pattern.Name)
}

// shadowed returns a warning if the deny list covers all of an allowed target, with
// the edit that would uncover it. Otherwise it returns "".
func shadowed(allow policy.Target, deny *policy.List) string {
	if allow.IsName() {
		if place, covered := deny.Covers(allow.Pattern); covered {
			return fmt.Sprintf("%s has no effect, because %s denies it and a deny always wins", allow, place)
		}
		return ""
	}
	var places []policy.Place
	rests := map[policy.Place]*netipx.IPSetBuilder{}
	next := allow.Addrs.From() // the first address that is not known to be denied
	for addrs, place := range deny.Overlapping(allow.Addrs) {
		if next.Less(addrs.From()) {
			return ""
		}
		next = addrs.To().Next()
		if rests[place] == nil {
			places = append(places, place)
			rests[place] = &netipx.IPSetBuilder{}
		}
		rests[place].AddRange(addrs)
	}
	if next.IsValid() && !allow.Addrs.To().Less(next) {
		return ""
	}

	const shown = 3
	var steps []string
	for _, place := range places[:min(len(places), shown)] {
		rests[place].RemoveRange(allow.Addrs)
		if rest := cidrs(rests[place]); len(rest) > 0 {
			steps = append(steps, fmt.Sprintf("replace %s with %s", place, strings.Join(rest, " ")))
		} else {
			steps = append(steps, "remove "+place.String())
		}
	}
	if len(places) > shown {
		steps = append(steps, fmt.Sprintf("%d more", len(places)-shown))
	}
	return fmt.Sprintf("%s has no effect, because %s denies it and a deny always wins; to carve it out, %s", allow, places[0], strings.Join(steps, ", and "))
}

func cidrs(addrs *netipx.IPSetBuilder) (texts []string) {
	set, _ := addrs.IPSet() // fails only for invalid ranges
	for _, prefix := range set.Prefixes() {
		texts = append(texts, prefix.String())
	}
	return texts
}

// adviseOnPolicy adds to the warnings that the API would give.
func adviseOnPolicy(rules policy.Evaluator, aboutMetadata bool) []string {
	advice := rules.Warnings()
	add := func(at policy.Place, text string) { advice = append(advice, at.String()+": "+text) }
	for _, w := range rules.Policy.Rules() {
		if w.Allow && w.Target != (policy.Target{}) {
			if text := shadowed(w.Target, &rules.Overlay.Deny); text != "" {
				add(w.Place, text)
				continue
			}
		}
		if apex := rules.Name(w.Target.Pattern.Name); hasApex(w.Target) && apex.Reason == policy.ReasonDefault && apex.Allowed != w.Allow {
			add(w.Place, lacksApex(w.Target))
		}
		if limit := rules.Overlay.PortCap; w.Allow && len(limit) > 0 {
			// If the cap closes all of the ports, Warnings has said so already.
			if outside := w.Ports.Without(limit); len(outside) > 0 && outside.Count() < w.Ports.Count() {
				add(w.Place, fmt.Sprintf("reachable.ports.cap keeps these of its ports closed: %s", outside))
			}
		}
	}
	advice = append(advice, waysRoundHTTPRules(rules)...)
	if verdict := rules.Flow(policy.Flow{Addr: metadataAddr, TCP: true, Port: policy.PortHTTP}, policy.Lease{}); verdict.Allowed && aboutMetadata {
		advice = append(advice, fmt.Sprintf("%s: lets the sandbox reach the metadata address %s, unless deny.always holds it", verdict.Rule(), metadataAddr))
	}
	return advice
}
