package policy_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"fastlet-egress/internal/policy"
)

func TestAllowRulesForOneTargetJoinTheirPorts(t *testing.T) {
	type rule struct {
		pattern string
		port    uint16 // zero for none
		deny    bool
	}
	anyRule := rapid.Custom(func(t *rapid.T) rule {
		r := rule{pattern: rapid.SampledFrom([]string{"a.b.test", "*.b.test", "a*.b.test", "c.b.test"}).Draw(t, "pattern")}
		r.port = rapid.Uint16Range(0, 6).Draw(t, "port")
		r.deny = r.port == 0 && rapid.Bool().Draw(t, "deny")
		return r
	})
	rapid.Check(t, func(t *rapid.T) {
		rules, text := rapid.SliceOfN(anyRule, 4, 12).Draw(t, "rules"), "deny"
		for _, r := range rules {
			text += fmt.Sprintf("; %s %s", map[bool]string{false: "allow", true: "deny"}[r.deny], r.pattern)
			if r.port != 0 {
				text += fmt.Sprint(" ", r.port)
			}
		}
		for _, name := range []string{"a.b.test", "ab.b.test", "c.b.test", "d.b.test"} {
			matching := slices.DeleteFunc(slices.Clone(rules), func(r rule) bool { return !matches(r.pattern, name) })
			var want []uint16
			for _, r := range matching {
				if r.deny || matching[0].port == 0 {
					break
				}
				if r.pattern == matching[0].pattern && r.port != 0 {
					want = append(want, r.port)
				}
			}
			if got := evaluatorOf(text).Name(policy.Name(name)).Ports; !slices.Equal(got, policy.PortsOf(want...)) {
				t.Fatalf("%s under %s: ports %v, want %v", name, text, got, want)
			}
		}
	})
}

func TestJoiningStopsAtTheLimitOfOneRule(t *testing.T) {
	rules := evaluatorOf("deny; " + series(257, "; ", func(i int) string { return fmt.Sprint("allow a.test ", 1+2*i) }))
	if got := len(rules.Name("a.test").Ports); got != 256 {
		t.Errorf("%d ports, want 256", got)
	}
	if got := rules.Warnings(); len(got) != 1 || !strings.HasPrefix(got[0], "egress[256]: ") {
		t.Errorf("warnings: %q", got)
	}
}

func TestAStarMatchesWithinItsLabel(t *testing.T) {
	rules := evaluatorOf("deny; allow results*.blob.test; allow *6b.blob.test")
	for name, want := range map[string]bool{
		"results.blob.test": true, "Results7.blob.test": true, `results\.x.blob.test`: true, "a6b.blob.test": true,
		"result.blob.test": false, "x.results7.blob.test": false, "results.x.blob.test": false, "blob.test": false, "results": false,
		`a\.b.blob.test`: false, // spelt a\046b
	} {
		if got := rules.Name(policy.NameFromDNS(name)); got.Allowed != want {
			t.Errorf("%s is %s", name, got)
		}
	}
	if got := evaluatorOf(`{"deny_out":["a*.b.test","c.b.test"]}`).BlockedNames(); !slices.Equal(got, []policy.Name{"c.b.test"}) {
		t.Errorf("the names to be looked up are %q", got)
	}
}
