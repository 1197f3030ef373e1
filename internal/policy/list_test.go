package policy_test

import (
	"fmt"
	"maps"
	"slices"
	"testing"

	"go4.org/netipx"
	"pgregory.net/rapid"

	"fastlet-egress/internal/policy"
)

type writtenTarget struct {
	Place  policy.Place
	Target policy.Target
}

// joinedList builds each file apart, as the overlay does. It also returns the targets in order, with their places.
func joinedList(t *rapid.T, target *rapid.Generator[policy.Target]) (policy.List, []writtenTarget) {
	var lists []policy.List
	var written []writtenTarget
	for file, targets := range rapid.SliceOfN(rapid.SliceOfN(target, 0, 8), 0, 4).Draw(t, "files") {
		var builder, counter policy.ListBuilder
		counter.CountOnly()
		for i, target := range targets {
			place := policy.Place{File: fmt.Sprint(file), Number: i/2 + 1} // a hosts line has several names
			builder.Add(target, place.File, place.Number)
			counter.Add(target, place.File, place.Number)
			written = append(written, writtenTarget{Place: place, Target: target})
		}
		if builder.Size() != counter.Size() {
			t.Fatalf("counting alone gives %v, and building %v", counter.Size(), builder.Size())
		}
		lists = append(lists, builder.List())
	}
	return policy.JoinLists(lists...), written
}

func TestJoinedListsAgreeOnAddresses(t *testing.T) {
	ranges := rapid.Custom(func(t *rapid.T) policy.Target {
		addrs := netipx.RangeOfPrefix(anyPrefix.Draw(t, "prefix"))
		if from := anyAddr.Draw(t, "from"); addrs.Contains(from) {
			addrs = netipx.IPRangeFrom(from, addrs.To())
		}
		return policy.Target{Addrs: addrs}
	})
	rapid.Check(t, func(t *rapid.T) {
		list, written := joinedList(t, ranges)
		var union netipx.IPSetBuilder
		for _, w := range written {
			union.AddRange(w.Target.Addrs)
		}
		set, _ := union.IPSet()
		want := set.Ranges()
		if got := slices.Collect(list.Ranges()); !slices.Equal(got, want) {
			t.Fatalf("%v, want %v", got, want)
		}
		for i, addrs := range want {
			if got := slices.Collect(list.RangesFrom(addrs.From())); !slices.Equal(got, want[i:]) {
				t.Fatalf("from %s: %v, want %v", addrs.From(), got, want[i:])
			}
		}
		for _, addr := range rapid.SliceOfN(anyAddr, 16, 16).Draw(t, "addrs") {
			place, found := list.MatchAddr(addr)
			isThere := slices.ContainsFunc(written, func(w writtenTarget) bool { return w.Place == place && w.Target.Addrs.Contains(addr) })
			if found != set.Contains(addr) || found != isThere {
				t.Fatalf("%s: %v, %t", addr, place, found)
			}
			places := slices.Collect(maps.Values(maps.Collect(list.Overlapping(netipx.IPRangeFrom(addr, addr)))))
			if found && !slices.Equal(places, []policy.Place{place}) || !found && len(places) > 0 {
				t.Fatalf("%s overlaps %v, but matches %v", addr, places, place)
			}
		}
	})
}

func TestJoinedListsNameTheFirstPattern(t *testing.T) {
	matches := map[string][]policy.Name{
		"a.test": {"a.test"}, "ab.a.test": {"ab.a.test"}, "b.test": {"b.test"},
		"*.a.test": {"ab.a.test", "c.a.test", "c.ab.a.test"}, "*.ab.a.test": {"c.ab.a.test"}, "a*.a.test": {"ab.a.test"},
	}
	patterns := rapid.Map(rapid.SampledFrom(slices.Sorted(maps.Keys(matches))), func(text string) policy.Target {
		target, _ := policy.ParseTarget(text)
		return target
	})
	rapid.Check(t, func(t *rapid.T) {
		list, written := joinedList(t, patterns)
		wantPatterns, wantNames := map[policy.Pattern]policy.Place{}, map[policy.Name]policy.Place{}
		for _, w := range slices.Backward(written) {
			wantPatterns[w.Target.Pattern] = w.Place
			for _, name := range matches[w.Target.String()] {
				wantNames[name] = w.Place
			}
		}
		if got := maps.Collect(list.Patterns()); !maps.Equal(got, wantPatterns) {
			t.Fatalf("%v, want %v", got, wantPatterns)
		}
		for _, name := range []policy.Name{"test", "a.test", "b.test", "ab.a.test", "c.a.test", "c.ab.a.test", "c.b.test"} {
			if place, _ := list.MatchName(name); place != wantNames[name] {
				t.Fatalf("%s: %v, want %v", name, place, wantNames[name])
			}
		}
	})
}
