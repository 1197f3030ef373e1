package inspect

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"fastlet-egress/internal/policy"
	"fastlet-egress/overlay"
)

func TestAdviceKeepsThePort(t *testing.T) {
	const none = "Command:}"
	explains(t, newCase(t, policy.Pod{}, typical),
		[]string{"other.test:22", `{"action":"allow","target":"other.test","ports":[22]}`, "Command:egress policy allow a other.test:22}"},
		[]string{"other.test:22 udp", "opens every port of the host", "Command:egress policy allow a other.test}"},
		[]string{"other.test:25", "then add 25 to reachable.ports.cap", none},
		[]string{"no.wild.test", `replace egress[0] with {"action":"allow","target":"no.wild.test","ports":[443]}`, "allow a no.wild.test:443}"},
		[]string{"198.51.100.1:22", `"ports":[22]} ahead of egress[9]`, "allow a 198.51.100.1:22}"},
		[]string{"db.test:5432", "allow a 192.168.1.5:5432}"},
		[]string{"web.test:80", "leaves out 203.0.113.10 on port 80", none},
		[]string{"evil.test", none},
		[]string{"web.test", "Command:egress policy deny a web.test}"})
	explains(t, newCase(t, policy.Pod{}, `{"egress":[{"action":"allow","target":"*.test","ports":[443]}]}`),
		[]string{"web.test:22", `put {"action":"allow","target":"web.test","ports":[22,443]} ahead of egress[0]`})

	c := newCase(t, policy.Pod{Sidecar: true}, `{}`)
	c.Subject.UID = "-it's $HOME"
	explains(t, c, []string{"[2001:db8::1]:22", `egress policy allow -- '-it'\''s $HOME' '[2001:db8::1]:22'`})
}

func TestExplainKnowsTheAuditRules(t *testing.T) {
	revision, _ := overlay.Parse(overlay.Files{"audit.deny.always": []byte("edge.test\n203.0.113.10\n"), "audit.reachable.ports.cap": []byte("443\n")})
	c := newCase(t, policy.Pod{}, `{"defaultAction":"allow"}`)
	c.Subject.Rules.Overlay = revision.Overlay
	explains(t, c,
		[]string{"cdn.test", "<true default>", "WouldDeny:audit.deny.always:1"},
		[]string{"web.test", "<true default>", "WouldDeny:audit.deny.always:2"},
		[]string{"open.test:22", "WouldDeny:audit.reachable.ports.cap"},
		[]string{"open.test", "WouldDeny: "},
		[]string{"172.30.0.1:8080", "WouldDeny: "})
}

func TestTheEffectOfAnAmendment(t *testing.T) {
	for _, row := range [][3]string{
		{`{}`, "allow web.test:443", "true"},
		{`{}`, "allow web.test:25", "false port_cap"},
		{`{}`, "allow web.test:400-500", "true port_cap"},
		{`{}`, "allow 10.0.0.0/8:443", "true deny.always:2"},
		{`{}`, "allow 10.96.0.0/16:443", "false deny.always:2"},
		{`{}`, "allow down.test:443", "true"},
		{`{"egress":[{"ports":[22]}]}`, "allow 203.0.113.0/24", "true egress[0] port_cap"},
		{`{"egress":[{"action":"allow","target":"a.example","ports":[22]}]}`, "allow *.example:443", "true egress[0]"},
		{`{"allow_out":["a.test"],"deny_out":["*.example"]}`, "allow a.example", "false deny_out[0]"},
		{`{"defaultAction":"allow"}`, "deny open.test", "false allow.always:1"},
		{`{"defaultAction":"allow"}`, "deny 198.51.100.0/24", "true allow.always:2"},
	} {
		action, destination, _ := strings.Cut(row[1], " ")
		a, err := policy.ParseAmendment(policy.Action(action), destination)
		if err != nil {
			t.Fatal(err)
		}
		amended, err := policy.MustParse(row[0]).Amend(a)
		if err != nil {
			t.Fatal(err)
		}
		effect := newCase(t, policy.Pod{}, amended.String()).effectOf(t.Context(), a)
		got := fmt.Sprint(effect.Holds)
		for _, exception := range slices.SortedFunc(slices.Values(effect.Exceptions), func(a, b Exception) int { return strings.Compare(a.Rule, b.Rule) }) {
			got += " " + exception.Rule
		}
		if got != row[2] {
			t.Errorf("%s, then %s: got %+v, want %s", row[0], row[1], effect, row[2])
		}
	}
}
