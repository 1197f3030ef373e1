package inspect

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"fastlet-egress/internal/events"
	"fastlet-egress/internal/policy"
)

func TestSuggest(t *testing.T) {
	dial := func(addr string, port uint16) events.Dial {
		return events.Dial{Addr: netip.MustParseAddr(addr), Port: port}
	}
	s := suggest(testOverlay(t), events.Usage{
		Names: []policy.Name{"web.test", "open.test", "evil.test", "a.test", policy.NameFromDNS("*.test."), policy.NameFromDNS("10.0.0.1.")},
		Dials: []events.Dial{
			dial("2001:db8::1", 443), dial("203.0.113.2", 443), dial("203.0.113.2", 22), dial("203.0.113.3", 80), dial("203.0.113.3", 0),
			dial("198.51.100.99", 443), dial("10.96.0.10", 443),
		},
	}, policy.OpenSandbox)
	const want = `{"egress":[{"action":"allow","target":"a.test"},{"action":"allow","target":"web.test"},` +
		`{"action":"allow","target":"203.0.113.2","ports":[22,443]},{"action":"allow","target":"203.0.113.3"},` +
		`{"action":"allow","target":"2001:db8::1","ports":[443]}],"defaultAction":"deny"}`
	if got, _ := json.Marshal(s.Policy); string(got) != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
	hasNotes(t, s, "allow.always has them: 198.51.100.99, open.test", "10.96.0.10 (deny.always:2), evil.test (deny.always:1)", `no rule can spell them: "10.0.0.1"`)
}

func TestSuggestAtItsLimits(t *testing.T) {
	hasNotes(t, suggest(&policy.Overlay{}, events.Usage{}, policy.OpenSandbox), "used nothing")

	used := events.Usage{Overflowed: true}
	for i := range uint16(maxSuggestedPorts + 1) {
		used.Dials = append(used.Dials, events.Dial{Addr: netip.MustParseAddr("203.0.113.2"), Port: 1000 + i})
		used.Names = append(used.Names, policy.Name(fmt.Sprint(strings.Repeat("label.", 40), "n", i)))
	}
	s := suggest(&policy.Overlay{}, used, policy.OpenSandbox)
	hasNotes(t, s, "overflowed", "replace some names with wildcards")
	text, _ := json.Marshal(s.Policy)
	if _, err := policy.Parse(text); err != nil {
		t.Error(err)
	}
}

func TestSuggestInBothDialects(t *testing.T) {
	apt := events.Usage{
		Names: []policy.Name{"_http._tcp.deb.test", "mirror.test"},
		Dials: []events.Dial{{Addr: netip.MustParseAddr("203.0.113.2"), Port: 22}},
	}
	for _, dialect := range []policy.Dialect{policy.OpenSandbox, policy.AllowOut} {
		suggested := func(used events.Usage) policy.Evaluator {
			s := suggest(&policy.Overlay{}, used, dialect)
			return policy.Evaluator{Pod: &policy.Pod{}, Overlay: &policy.Overlay{}, Policy: policy.MustParse(string(s.Policy))}
		}
		rules := suggested(apt)
		for name, want := range map[policy.Name]bool{"_http._tcp.deb.test": true, "deb.test": true, "mirror.test": true, "other.test": false} {
			if got := rules.Lookup(name); got.Allowed != want || rules.Policy.Dialect() != dialect {
				t.Errorf("%s is %s under %s", name, got.Verdict, rules.Policy)
			}
		}
		if idle := suggested(events.Usage{}).Policy; idle.DefaultAllow() {
			t.Errorf("an idle sandbox gets %s, which allows everything", idle)
		}
	}
	hasNotes(t, suggest(&policy.Overlay{}, apt, policy.AllowOut), "every port is open on 203.0.113.2")
}

func hasNotes(t *testing.T, s Suggestion, texts ...string) {
	t.Helper()
	for _, text := range texts {
		if !strings.Contains(strings.Join(s.Notes, "\n"), text) {
			t.Errorf("%q is not in %q", text, s.Notes)
		}
	}
}

func TestSuggestPortsAndWildcards(t *testing.T) {
	flow := func(name policy.Name, addr, protocol string, port uint16) events.Flow {
		return events.Flow{Target: events.Target{Name: name, Addr: netip.MustParseAddr(addr), Protocol: protocol, Port: port}}
	}
	used := Used{
		Usage: events.Usage{
			Names: []policy.Name{
				"a.cdn.example.org", "b.cdn.example.org", "deep.c.cdn.example.org", "example.org", "git.test", "idle.test", "quic.test", "twin.test",
				"us.github.io", "them.github.io", "iam.amazonaws.com", "sts.amazonaws.com", "a.co.uk", "b.co.uk", "a.prod.svc.test", "b.prod.svc.test",
			},
			Flows: []events.Flow{
				flow("a.cdn.example.org", "203.0.113.1", "tcp", 443), flow("b.cdn.example.org", "203.0.113.1", "tcp", 80),
				flow("git.test", "203.0.113.2", "tcp", 22), flow("quic.test", "203.0.113.3", "udp", 443), flow("ftp.test", "203.0.113.4", "tcp", 21),
			},
		},
		Answers: map[netip.Addr][]policy.Name{netip.MustParseAddr("203.0.113.2"): {"twin.test", "git.test"}},
	}
	closed := closedUnder(&policy.Overlay{})
	closed.Pod.SearchDomains = []policy.Name{"svc.test"}
	s := Suggest(closed, used, SuggestOptions{Ports: true, Wildcards: true})
	got := map[string]string{}
	for _, rule := range policy.MustParse(string(s.Policy)).Rules() {
		if got[rule.Target.String()] = rule.Ports.String(); rule.Target.Pattern.Wildcard && rule.Target.Pattern.Name != "cdn.example.org" {
			t.Errorf("%s would allow strangers' hosts", rule.Target)
		}
	}
	for target, want := range map[string]string{
		"*.cdn.example.org": "80, 443", "git.test": "22", "twin.test": "22", "idle.test": "22, 80, 443", "quic.test": "", "ftp.test": "",
	} {
		if ports, listed := got[target]; !listed || ports != want {
			t.Errorf("%s has the ports %q (listed: %v), want %q", target, ports, listed, want)
		}
	}
	hasNotes(t, s, "*.cdn.example.org stands for a.cdn.example.org, b.cdn.example.org, deep.c.cdn.example.org", "too many ports: ftp.test, quic.test")
}

func closedUnder(overlay *policy.Overlay) policy.Evaluator {
	return policy.Evaluator{Pod: &policy.Pod{}, Overlay: overlay, Policy: policy.DenyAll}
}

func suggest(overlay *policy.Overlay, used events.Usage, dialect policy.Dialect) Suggestion {
	return Suggest(closedUnder(overlay), Used{Usage: used}, SuggestOptions{Dialect: dialect})
}
