package nft_test

import (
	"fmt"
	"runtime"
	"strings"
	"testing"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/policy"
	"fastlet-egress/nft"
	"fastlet-egress/verify/lab"
)

func series(count int, rule func(int) lab.Rule) (rules []lab.Rule) {
	for n := range count {
		rules = append(rules, rule(n))
	}
	return rules
}

// cutHoles reopens five ports in a denied range, which each of the other rules cuts in two.
func cutHoles() string {
	hosts := series(1200, func(n int) lab.Rule { return lab.Allow(nth(n).String(), 1000+n) })
	return lab.DefaultDeny(append(append([]lab.Rule{lab.Allow("10.0.0.0/8", 1, 3, 5, 7, 9)}, hosts...), lab.Deny("10.0.0.0/8"))...)
}

func TestManyPortRulesTakeFewSetsAndRules(t *testing.T) {
	network := func(n int) string { return fmt.Sprintf("10.%d.%d.0/24", n>>7, n&127*2) }
	for name, c := range map[string]struct {
		policy          string
		address         string
		passes, dropped []int
	}{
		"holes": {cutHoles(), nth(7).String(), []int{1, 9, 1007}, []int{2, 1006, 1008}},
		"hosts with ports of their own": {
			lab.DefaultDeny(series(800, func(n int) lab.Rule { return lab.Allow(nth(n).String(), 1, 3, 5, 7, 1000+n) })...),
			nth(7).String(), []int{1, 7, 1007}, []int{2, 1008},
		},
		"networks with the same ports": {
			lab.DefaultAllow(series(800, func(n int) lab.Rule { return lab.Deny(network(n), 1, 3, 5, 7, 9) })...),
			"10.0.14.1", []int{2, 10}, []int{1, 9},
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			box := r.Sandbox("a")
			r.commit(put(subject(box, c.policy, 1)))
			r.expectPorts(lab.Passes, box, c.address, c.passes...)
			r.expectPorts(lab.Dropped, box, c.address, c.dropped...)

			sets := strings.Count(r.Nft("--terse", "list", "table", "inet", lab.Table), "set subj_")
			lines := strings.Count(r.Nft("list", "chain", "inet", lab.Table, "subj_s_a"), "\n")
			cost := nft.SubjectCost(policy.MustParse(c.policy))
			if sets > 6 || lines > 16 || cost.Total() > 2*budget.MiB {
				t.Errorf("%d sets and %d lines, at a cost of %s", sets, lines, cost.Total())
			}
		})
	}
}

// It is not parallel, because it measures the process's heap.
func TestSubjectCostCoversTheCompiledPolicy(t *testing.T) {
	liveHeap := func() int {
		runtime.GC()
		var stats runtime.MemStats
		runtime.ReadMemStats(&stats)
		return int(stats.HeapAlloc)
	}
	parse := func(text string) *policy.Policy {
		p, err := policy.ParseLenient([]byte(text))
		if err != nil {
			t.Fatal(err)
		}
		return p
	}
	for name, text := range map[string]string{
		"inert rules": lab.DefaultDeny(series(3000, func(n int) lab.Rule { return lab.Allow(fmt.Sprint("https://", n)) })...),
		"short names": `{"allow_out":["a"` + strings.Repeat(`,"*.b"`, 3000) + `]}`,
		"holes":       cutHoles(),
		"names":       lab.DefaultDeny(series(3000, func(n int) lab.Rule { return lab.Allow(fmt.Sprintf("*.n%d.test", n), 443) })...),
		"addresses":   lab.DefaultAllow(series(3000, func(n int) lab.Rule { return lab.Deny(nth(n).String()) })...),
		"dead rules":  lab.DefaultDeny(series(3000, func(int) lab.Rule { return lab.Allow("a.test") })...),
	} {
		policies, before := make([]*policy.Policy, 4), liveHeap()
		for i := range policies {
			policies[i] = parse(text)
		}
		used, estimate := (liveHeap()-before)/len(policies), policies[0].HeapBytes()
		t.Logf("%s: %d bytes used, %d estimated", name, used, estimate)
		if used > estimate || int(nft.SubjectCost(policies[0]).Heap) < estimate {
			t.Errorf("%s: the estimate is too low", name)
		}
	}
}
