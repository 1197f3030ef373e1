package policy_test

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"fastlet-egress/internal/policy"
)

func amendmentOf(text string) policy.Amendment {
	action, destination, _ := strings.Cut(text, " ")
	return must(policy.ParseAmendment(policy.Action(action), destination))
}

func TestAmend(t *testing.T) {
	const same, refused = "unchanged", "refused"
	for _, row := range [][3]string{
		{"deny; allow a.test", "allow b.test:22", "deny; allow a.test; allow b.test 22"},
		{"deny; allow *.test", "allow b.test:22", same},
		{"deny; allow a.test 22; allow a.test 80", "allow A.test.:443", "deny; allow a.test 22,80,443"},
		{"deny; allow *.test 22", "allow a.test:443", "deny; allow a.test 22,443; allow *.test 22"},
		{"deny; allow *.test 22; allow a.test 25", "allow a.test:443", "deny; allow a.test 22,443; allow *.test 22"},
		{"deny; deny a.test; allow *.test", "allow a.test:443", "deny; allow a.test 443; allow *.test"},
		{"deny; deny *.test; deny x.a.test", "allow *.a.test", "deny; deny x.a.test; allow *.a.test; deny *.test"},
		{"allow; deny a.test", "allow a.test:443", refused},
		{"allow; deny 10.0.0.0/8", "allow 10.0.0.1:5432", "allow; allow 10.0.0.1 5432; deny 10.0.0.0/8"},
		{"allow; deny 10.0.0.1 22,25", "allow 10.0.0.1:22", "allow; deny 10.0.0.1 25; allow 10.0.0.1 22"},
		{"deny; allow 2001:db8::1 22", "allow [2001:db8::1]:8000-8010", "deny; allow 2001:db8::1 22,8000-8010"},
		{"deny; allow *.test; allow a.test", "deny a.test", "deny; deny a.test; allow *.test"},
		{"deny; allow *.test 22,443", "deny a.test:22", "deny; allow a.test 443; allow *.test 22,443"},
		{"deny; allow a.test 22; allow *.test", "deny a.test:22", "deny; deny a.test; allow *.test"},
		{"deny; allow a.test", "deny a.test:22", refused},
		{"deny; allow a.test 22,443", "deny *.test:22", refused},
		{"deny; allow a.test 22; allow *.test 22,443", "deny *.test:22", refused},
		{"deny; allow a.test 25; allow *.test 22,443", "deny *.test:25", refused},
		{"deny; allow 10.0.0.1", "deny 10.0.0.0/8", "deny; deny 10.0.0.0/8; allow 10.0.0.1"},
		{`{"egress":[{"action":"allow","target":"a.test","http":[{}]}]}`, "allow a.test", refused},
		{`{"egress":[{"action":"allow","target":"://"}]}`, "allow a.test", `{"egress":[{"action":"allow","target":"://"},{"action":"allow","target":"a.test"}]}`},

		{`{"allow_out":["a.test"]}`, "allow b.test", `{"allow_out":["a.test","b.test"]}`},
		{`{"allow_out":["a.test"]}`, "allow b.test:443", refused},
		{`{"allow_out":["a.test"]}`, "deny a.test", `{"allow_out":["a.test"],"deny_out":["a.test"]}`},
		{`{"allow_out":["a.test"],"deny_out":["A.test:1"]}`, "allow a.test", `{"allow_out":["a.test"],"deny_out":[]}`},
		{`{"allow_out":["a.test"],"deny_out":["*.example"]}`, "allow a.example", same},
		{`{"allow_out":[]}`, "allow a.test", same},
		{`{"deny_out":["a.test","b.test"]}`, "allow a.test", `{"deny_out":["b.test"]}`},
		{`{"deny_out":["a.test"]}`, "allow a.test", refused},

		{`{"egress_ip":["192.0.2.0/30"]}`, "deny 192.0.2.1", `{"egress_ip":["192.0.2.0","192.0.2.2/31"]}`},
		{`{"egress_ip":["192.0.2.1"]}`, "deny 192.0.2.0/24", `{"egress_ip":[]}`},
		{`{"dns":["192.0.2.53"]}`, "allow 192.0.2.1", `{"dns":["192.0.2.53"],"egress_ip":["192.0.2.1"]}`},
		{`{"egress_ip":[]}`, "allow 192.0.2.1:80", refused},
		{`{"egress_ip":[]}`, "allow a.test", refused},
	} {
		before := must(policy.ParseLenient([]byte(document(row[0]))))
		after, err := before.Amend(amendmentOf(row[1]))
		got, want := fmt.Sprint(after, err), row[2]
		switch {
		case errors.Is(err, policy.ErrInexact):
			got = refused
		case after == before:
			got = same
		}
		if want != same && want != refused {
			want = fmt.Sprint(must(policy.ParseLenient([]byte(document(want)))), nil)
		}
		if got != want {
			t.Errorf("%s, then %s: got %s, want %s", row[0], row[1], got, want)
		}
	}
}

func TestParseAmendmentRefusesWhatItCannotRead(t *testing.T) {
	for _, text := range []string{"", ":443", "a.test:", "a.test:0", "a.test:https", "a.test:9-1", "https://a.test", "*", "[::1]:", "10.0.0.1-10.0.0.5"} {
		if a, err := policy.ParseAmendment(policy.Allow, text); err == nil {
			t.Errorf("%q was read as %+v", text, a)
		}
	}
}

// TestAnAmendmentChangesOnlyWhatWasAsked uses few targets, so that the rules often overlap.
func TestAnAmendmentChangesOnlyWhatWasAsked(t *testing.T) {
	families := [][]string{
		{"*.t", "*.a.t", "a.t", "b.a.t", "a*.t", "*b.t", "ab.t"},
		{"192.0.2.0/29", "192.0.2.0/30", "192.0.2.0/31", "192.0.2.0", "192.0.2.1", "192.0.2.4"},
	}
	hosts := []string{"a.t", "b.t", "ab.t", "aa.t", "c.t", "b.a.t", "c.a.t", "other", "192.0.2.0", "192.0.2.1", "192.0.2.2", "192.0.2.4", "192.0.2.5", "192.0.2.9"}
	passes := func(p *policy.Policy, host policy.Target, port uint16) bool {
		rules := policy.Evaluator{Pod: &policy.Pod{}, Overlay: &policy.Overlay{}, Policy: p}
		flow := policy.Flow{Addr: host.Addrs.From(), TCP: port != 0, Port: port}
		if !host.IsName() {
			return rules.Flow(flow, policy.Lease{}).Allowed
		}
		name := rules.Name(host.Pattern.Name)
		flow.Addr = netip.MustParseAddr("203.0.113.1")
		return name.Allowed && rules.Flow(flow, rules.LeaseFor(name, flow.Addr)).Allowed
	}
	rapid.Check(t, func(t *rapid.T) {
		targets := rapid.SampledFrom(families).Draw(t, "family")
		text := rapid.SampledFrom([]string{"deny", "deny", "allow"}).Draw(t, "default")
		for range rapid.IntRange(0, 6).Draw(t, "rules") {
			rule := rapid.SampledFrom([]string{"allow", "allow", "deny"}).Draw(t, "action") + " " + rapid.SampledFrom(targets).Draw(t, "target")
			if !strings.HasPrefix(rule, "deny") || !strings.HasSuffix(rule, "t") {
				rule += rapid.SampledFrom([]string{"", " 1", " 2", " 1,3"}).Draw(t, "ports")
			}
			text += "; " + rule
		}
		before := policy.MustParse(document(text))
		for _, action := range []string{"allow ", "deny "} {
			for _, target := range targets {
				for _, ports := range []string{"", ":1", ":2"} {
					a := amendmentOf(action + target + ports)
					after, err := before.Amend(a)
					if errors.Is(err, policy.ErrInexact) {
						continue
					}
					for _, hostText := range hosts {
						host := must(policy.ParseTarget(hostText))
						inTarget := a.Target.Addrs.Contains(host.Addrs.From()) || host.IsName() && a.Target.IsName() && a.Target.Pattern.Covers(host.Pattern)
						for port := range uint16(5) {
							asked, wanted := inTarget && (ports == "" || a.Ports.Contains(port)), a.Action == policy.Allow
							was, is := passes(before, host, port), passes(after, host, port)
							// These can always be done in full. A deny with ports, or a narrower rule, may stand in the way of the others.
							certain := !wanted && (ports == "" || !host.IsName()) || host == a.Target && (host.IsName() || port == 0)
							if is != was && (!asked || is != wanted) || asked && certain && is != wanted {
								t.Fatalf("%s, then %s%s%s gives %s: %s:%d went from %v to %v", text, action, target, ports, after, host, port, was, is)
							}
						}
					}
				}
			}
		}
	})
}
