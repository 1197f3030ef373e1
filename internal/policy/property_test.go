package policy_test

import (
	"fmt"
	"net/netip"
	"path"
	"slices"
	"strings"
	"testing"

	"go4.org/netipx"
	"pgregory.net/rapid"

	"fastlet-egress/internal/policy"
)

// Few addresses, so that rules overlap; among them the ends of both families.
var anyAddr = rapid.Custom(func(t *rapid.T) netip.Addr {
	base := addr(rapid.SampledFrom([]string{"0.0.0.0", "192.0.2.0", "255.255.255.240", "::", "2001:db8::", "ffff:ffff:ffff:ffff:ffff:ffff:ffff:fff0"}).Draw(t, "base"))
	for range rapid.IntRange(0, 15).Draw(t, "offset") {
		base = base.Next()
	}
	return base
})

var anyPrefix = rapid.Custom(func(t *rapid.T) netip.Prefix {
	a := anyAddr.Draw(t, "addr")
	hostBits := rapid.SampledFrom([]int{0, 1, 2, 3, 4, a.BitLen()}).Draw(t, "hostBits")
	return netip.PrefixFrom(a, a.BitLen()-hostBits).Masked()
})

var anyName = rapid.Map(rapid.SliceOfN(rapid.SampledFrom([]string{"a", "b", "ab"}), 1, 4), func(labels []string) string {
	return strings.Join(labels, ".")
})

var anyPattern = rapid.OneOf(anyName, rapid.Map(anyName, func(name string) string { return "*." + name }), anyStarPattern)

var anyStarPattern = rapid.Custom(func(t *rapid.T) string {
	return rapid.SampledFrom([]string{"a*", "*b", "a*b", "a*a", "ab*"}).Draw(t, "label") + "." + anyName.Draw(t, "parent")
})

// matches is the manual's table of targets, word for word.
func matches(pattern, name string) bool {
	if below, isWildcard := strings.CutPrefix(pattern, "*."); isWildcard {
		return strings.HasSuffix(name, "."+below)
	}
	return must(path.Match(strings.ReplaceAll(pattern, ".", "/"), strings.ReplaceAll(name, ".", "/")))
}

func checkPlanShape(t rapid.TB, plan policy.AddressPlan) {
	t.Helper()
	ranges := slices.SortedFunc(slices.Values(slices.Concat(plan.Allow, plan.Deny)), func(a, b netipx.IPRange) int { return a.From().Compare(b.From()) })
	for i, r := range ranges {
		if !r.IsValid() || i > 0 && !ranges[i-1].To().Less(r.From()) {
			t.Fatalf("the kernel would refuse these ranges: %v", ranges)
		}
	}
}

// byPlan reads a plan as the kernel does.
func byPlan(plan policy.AddressPlan, f policy.Flow) (allowed, decided bool) {
	byPort := func(r policy.PortRule) bool { return f.TCP && r.Addrs.Contains(f.Addr) && r.Ports.Contains(f.Port) }
	byAddr := func(r netipx.IPRange) bool { return r.Contains(f.Addr) }
	switch {
	case slices.ContainsFunc(plan.PortDenies, byPort):
		return false, true
	case slices.ContainsFunc(plan.Holes, byPort):
		return true, true
	case slices.ContainsFunc(plan.Deny, byAddr):
		return false, true
	}
	allowed = slices.ContainsFunc(plan.Allow, byAddr) || slices.ContainsFunc(plan.PortAllows, byPort)
	return allowed, allowed
}

type addressRule struct {
	allow  bool
	prefix netip.Prefix
	ports  []uint16
}

// byTheBook is rows 8 and 9, word for word.
func byTheBook(rules []addressRule, f policy.Flow) (allowed, decided bool) {
	rules = slices.DeleteFunc(slices.Clone(rules), func(r addressRule) bool {
		return !r.prefix.Contains(f.Addr) || len(r.ports) > 0 && (!f.TCP || !slices.Contains(r.ports, f.Port))
	})
	for i, r := range rules {
		carves := func(ahead addressRule) bool { return ahead.allow && ahead.prefix.Bits() >= r.prefix.Bits() }
		if !r.allow && (len(r.ports) > 0 || !slices.ContainsFunc(rules[:i], carves)) {
			return false, true
		}
	}
	return len(rules) > 0, len(rules) > 0
}

func TestPlanAndEvaluatorFollowTheRuleOrder(t *testing.T) {
	anyRule := rapid.Custom(func(t *rapid.T) addressRule {
		ports := rapid.SampledFrom([][]uint16{nil, nil, nil, {1}, {2}, {1, 2}}).Draw(t, "ports")
		return addressRule{rapid.Bool().Draw(t, "allow"), anyPrefix.Draw(t, "prefix"), ports}
	})
	rapid.Check(t, func(t *rapid.T) {
		written, text := rapid.SliceOfN(anyRule, 4, 24).Draw(t, "rules"), "deny"
		for _, r := range written {
			text += fmt.Sprintf("; %s %s %s", map[bool]string{true: "allow", false: "deny"}[r.allow], r.prefix, strings.Trim(fmt.Sprint(r.ports), "[]"))
		}
		rules := policy.Evaluator{Pod: &policy.Pod{}, Overlay: &policy.Overlay{}, Policy: policy.MustParse(document(text))}
		checkPlanShape(t, rules.Policy.Addresses())
		for _, to := range rapid.SliceOfN(anyAddr, 24, 24).Draw(t, "to") {
			for _, f := range []policy.Flow{{Addr: to, Port: 1}, {Addr: to, TCP: true, Port: 1}, {Addr: to, TCP: true, Port: 2}, {Addr: to, TCP: true, Port: 3}} {
				want, decides := byTheBook(written, f)
				if got, decided := byPlan(rules.Policy.Addresses(), f); got != want || decided != decides {
					t.Fatalf("%+v: the plan says allowed %t, decided %t", f, got, decided)
				}
				if got := rules.Flow(f, policy.Lease{}); !rules.Pod.Local(to) && (got.Allowed != want || (got.Reason == policy.ReasonRule) != decides) {
					t.Fatalf("%+v: the evaluator says %s", f, got)
				}
			}
		}
	})
}

func TestTheFirstMatchingPatternDecides(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		patterns := rapid.SliceOfN(anyPattern, 1, 12).Draw(t, "patterns")
		list, rules := listOf("list", patterns...), evaluatorOf("deny; allow "+strings.Join(patterns, "; allow "))
		for _, name := range rapid.SliceOfN(anyName, 16, 16).Draw(t, "names") {
			want := slices.IndexFunc(patterns, func(p string) bool { return matches(p, name) })
			if place, found := list.MatchName(policy.Name(name)); found != (want >= 0) || place.Number != want+1 {
				t.Fatalf("%s: the list says %v, want line %d", name, place, want+1)
			}
			if got := rules.Name(policy.Name(name)); got.Allowed != (want >= 0) || got.Allowed && got.Place.Number != want {
				t.Fatalf("%s: %s, want item %d", name, got, want)
			}
		}
	})
}

func TestAListIsTheUnionOfItsRanges(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var builder policy.ListBuilder
		var union netipx.IPSetBuilder
		var lines []netipx.IPRange
		for _, prefix := range rapid.SliceOfN(anyPrefix, 0, 12).Draw(t, "prefixes") {
			r := netipx.RangeOfPrefix(prefix)
			if from := anyAddr.Draw(t, "from"); prefix.Contains(from) {
				r = netipx.IPRangeFrom(from, r.To())
			}
			lines = append(lines, r)
			builder.Add(policy.Target{Addrs: r}, "list", len(lines))
			union.AddRange(r)
		}
		list, want := builder.List(), must(union.IPSet())
		if got := slices.Collect(list.Ranges()); !slices.Equal(got, want.Ranges()) {
			t.Fatalf("%v, want %v", got, want.Ranges())
		}
		for _, a := range rapid.SliceOfN(anyAddr, 16, 16).Draw(t, "addrs") {
			if place, found := list.MatchAddr(a); found != want.Contains(a) || found && !lines[place.Number-1].Contains(a) {
				t.Fatalf("%s: %v, %t", a, place, found)
			}
		}
	})
}

func TestPortsAndTheirComplement(t *testing.T) {
	edges := []uint16{1, 2, 3, 4, 5, 6, 65532, 65533, 65534, 65535}
	anyRange := rapid.Map(rapid.SliceOfN(rapid.SampledFrom(edges), 2, 2), func(ends []uint16) policy.PortRange {
		return must(policy.ParsePortRange(fmt.Sprintf("%d - %d", slices.Min(ends), slices.Max(ends))))
	})
	rapid.Check(t, func(t *rapid.T) {
		ranges := rapid.SliceOfN(anyRange, 0, 4).Draw(t, "ranges")
		set := policy.MergePorts(ranges...)
		for _, port := range edges {
			want := slices.ContainsFunc(ranges, func(r policy.PortRange) bool { return r.Low <= port && port <= r.High })
			if set.Contains(port) != want || set.Complement().Contains(port) == want {
				t.Fatalf("%d in %v, and its complement %v", port, set, set.Complement())
			}
		}
		other := policy.MergePorts(rapid.SliceOfN(anyRange, 0, 4).Draw(t, "other")...)
		both, rest := set.Intersect(other), set.Without(other)
		for _, port := range edges {
			if both.Contains(port) != (set.Contains(port) && other.Contains(port)) || rest.Contains(port) != (set.Contains(port) && !other.Contains(port)) {
				t.Fatalf("%v and %v have %v in common, which leaves %v", set, other, both, rest)
			}
		}
		if both.Count()+rest.Count() != set.Count() {
			t.Fatalf("%v and %v do not add up to %v", both, rest, set)
		}
		if again := set.Complement().Complement(); !slices.Equal(again, set) {
			t.Fatalf("%v is not in its shortest form, %v", set, again)
		}
	})
}
