package policy_test

import (
	"encoding/json"
	"strings"
	"testing"

	"fastlet-egress/internal/policy"
)

func TestAnInvalidAllowIsKeptAndOpensNothing(t *testing.T) {
	for text, place := range map[string]string{
		document("deny; allow https://a.test 443"):  "egress[0].target",
		document("deny; allow a.test:443"):          "egress[0].target",
		document("deny; allow *"):                   "egress[0].target",
		document("deny; allow 192.0.2.1-192.0.2.9"): "egress[0].target",
		`{"allow_out":["https://a.test"]}`:          "allow_out[0]",
		`{"egress_ip":["a.test"]}`:                  "egress_ip[0]",
	} {
		p, err := policy.ParseLenient([]byte(text))
		if err != nil || p.String() != text || p.Len() != 1 {
			t.Fatalf("%s: got %v, %v", text, p, err)
		}
		rules := evaluatorOf("{}")
		rules.Policy = p
		if rules.Name("a.test").Allowed || rules.Flow(flowOf("tcp 192.0.2.1:443"), policy.Lease{}).Allowed {
			t.Errorf("%s allows something", text)
		}
		if got := rules.Warnings(); len(got) != 1 || !strings.HasPrefix(got[0], place+": ") {
			t.Errorf("%s: warnings %q", text, got)
		}
		_, strict := policy.Parse([]byte(text))
		if err := p.CheckReplaces(policy.DenyAll); err == nil || strict == nil || err.Error() != strict.Error() {
			t.Errorf("%s as a new policy: %v; Parse says %v", text, err, strict)
		}
		if err := p.CheckReplaces(p); err != nil {
			t.Errorf("%s put back: %v", text, err)
		}
	}
}

func TestAnInvalidDenyIsAlwaysAnError(t *testing.T) {
	for _, text := range []string{document("allow; deny a.test:443"), `{"egress":[{"target":"*"}]}`, `{"deny_out":["https://a.test"]}`} {
		if p, err := policy.ParseLenient([]byte(text)); err == nil {
			t.Errorf("accepted %s", p)
		}
	}
}

func TestEditsKeepInertRulesAndAddNone(t *testing.T) {
	current := must(policy.ParseLenient([]byte(document("deny; allow https://a.test; allow b.test"))))
	for rule, accepted := range map[string]bool{
		`{"action":"allow","target":"c.test"}`:         true,
		`{"action":"allow","target":"https://a.test"}`: true,
		`{"action":"deny","target":"https://a.test"}`:  false,
		`{"action":"allow","target":"https://c.test"}`: false,
	} {
		next, err := current.Prepend([]json.RawMessage{json.RawMessage(rule)})
		if (err == nil) != accepted || accepted && strings.Count(next.String(), "https://a.test") != 1 {
			t.Errorf("%s: got %v, %v", rule, next, err)
		}
	}
	for target, left := range map[string]string{"b.test": "https://a.test", "https://a.test": "b.test"} {
		if got := must(current.Without([]string{target})).String(); got != document("deny; allow "+left) {
			t.Errorf("without %s: %s", target, got)
		}
	}
}
