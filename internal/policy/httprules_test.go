package policy_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"fastlet-egress/internal/policy"
)

const withHTTPRules = `{"egress":[` +
	`{"action":"allow","target":"*.git.test","http":[{"methods":["GET"]},{"methods":["POST"],"paths":["/us/repo.git/*","/p/us%2Frepo/*"]}]},` +
	`{"action":"deny","target":"old.git.test"},` +
	`{"action":"allow","target":"*.git.test","ports":[443],"http":[{"paths":["/ws"],"upgrade":true}]},` +
	`{"action":"allow","target":"plain.test"},{"action":"allow","target":"always.test","http":[{"methods":["GET"]}]}],"defaultAction":"deny"}`

func TestRequestsAreHeldToTheirHostsEntries(t *testing.T) {
	rules := evaluatorOf(withHTTPRules)
	if rules.Policy.String() != withHTTPRules {
		t.Errorf("reads back as %s", rules.Policy)
	}
	for _, c := range []struct {
		request policy.Request
		rule    string
		cause   error
	}{
		{policy.Request{Host: "a.git.test", Port: 443, Method: "GET", Path: "/them/repo.git/info"}, "egress[0]", nil},
		{policy.Request{Host: "a.git.test", Port: 80, Method: "POST", Path: "/us/repo.git/push"}, "egress[0]", nil},
		{policy.Request{Host: "a.git.test", Port: 443, Method: "POST", Path: "/p/us%2Frepo/issues"}, "egress[0]", nil},
		{policy.Request{Host: "a.git.test", Port: 443, Method: "POST", Path: "/them/repo.git/push"}, "egress[0]", policy.ErrNoHTTPEntry},
		{policy.Request{Host: "a.git.test", Port: 443, Method: "POST", Path: "/us/repo.git/..;/..;/them"}, "egress[0]", policy.ErrAmbiguousPath},
		{policy.Request{Host: "a.git.test", Port: 443, Method: "GET", Path: "/a/../b"}, "egress[0]", policy.ErrAmbiguousPath},
		{policy.Request{Host: "a.git.test", Port: 443, Method: "GET", Path: "/chat", Upgrade: true}, "egress[0]", policy.ErrNoUpgrade},
		{policy.Request{Host: "a.git.test", Port: 443, Method: "GET", Path: "/ws", Upgrade: true}, "egress[2]", nil},
		{policy.Request{Host: "a.git.test", Port: 443, Method: "CONNECT", Path: "/ws"}, "egress[0]", policy.ErrConnect},
		{policy.Request{Host: "a.git.test", Port: 80, Method: "PUT", Path: "/ws"}, "egress[0]", policy.ErrNoHTTPEntry},
		{policy.Request{Host: "old.git.test", Port: 443, Method: "PUT", Path: "/ws"}, "egress[0]", policy.ErrNoHTTPEntry},
	} {
		got, governed := rules.Request(c.request)
		if !governed || got.Allowed != (c.cause == nil) || !errors.Is(got.Cause, c.cause) || got.Rule() != c.rule {
			t.Errorf("%v: %v, %v; want %s, %v", c.request, got.Verdict, got.Cause, c.rule, c.cause)
		}
	}
	for host, allowed := range map[policy.Name]bool{"plain.test": true, "always.test": true, "other.test": false} {
		if got, governed := rules.Request(policy.Request{Host: host, Port: 443, Method: "DELETE", Path: "/.."}); governed || got.Allowed != allowed {
			t.Errorf("%s: %v, governed %t", host, got.Verdict, governed)
		}
	}
}

func TestAnHTTPRuleOpensNothingElse(t *testing.T) {
	rules := evaluatorOf(withHTTPRules)
	rules.Pod.Interception.ExtraPorts = policy.PortsOf(8443)
	name := rules.Name("a.git.test")
	if !name.Allowed || !slices.Equal(name.Ports, policy.PortsOf(80, 443, 8443)) || !rules.Proxied() {
		t.Errorf("%v on %v, proxied %t", name, name.Ports, rules.Proxied())
	}
	if keys := rules.LeaseKeys(addr("192.0.2.1"), rules.LeaseFor(name, addr("192.0.2.1"))); len(keys) > 0 {
		t.Errorf("its lookup opens %v", keys)
	}
	rules.Pod.NamesOnly = true
	if got := rules.Lookup("a.git.test"); got.Allowed || !strings.Contains(fmt.Sprint(rules.Warnings()), "MODE=dns") {
		t.Errorf("with no proxy it is %v, with the warnings %q", got.Verdict, rules.Warnings())
	}
}

func TestAnHTTPRuleNeedsPortsThatAreRead(t *testing.T) {
	rules := evaluatorOf(`{"egress":[{"action":"allow","target":"a.test","ports":[8443],"http":[{}]}]}`)
	if err := rules.CheckHTTPPorts(); err == nil || !strings.HasPrefix(err.Error(), "egress[0].ports: ") || rules.Name("a.test").Allowed {
		t.Errorf("without the extra port: %v, and the name is %v", err, rules.Name("a.test"))
	}
	rules.Pod.Interception.ExtraPorts = policy.PortsOf(8443)
	if err := rules.CheckHTTPPorts(); err != nil || !slices.Equal(rules.Name("a.test").Ports, policy.PortsOf(8443)) {
		t.Errorf("with it: %v, on the ports %v", err, rules.Name("a.test").Ports)
	}
}

func TestBadAndDoubtfulHTTPRules(t *testing.T) {
	const allow = `"action":"allow","target":"a.test",`
	for rule, want := range map[string]string{
		`"target":"a.test","http":[{}]`:                     "egress[0].http: only an allow rule for a name",
		`"action":"allow","target":"192.0.2.1","http":[{}]`: "egress[0].http: only an allow rule for a name",
		`"action":"allow","ports":[443],"http":[{}]`:        "egress[0].http: only an allow rule for a name",
		allow + `"http":[]`:                                 "egress[0].http: want 1 to 256",
		allow + `"http":{}`:                                 "egress[0].http: want a list",
		allow + `"http":[null]`:                             "egress[0].http[0]: want an object",
		allow + `"http":[{"method":"GET"}]`:                 "egress[0].http[0].method: unknown field",
		allow + `"http":[{"methods":[]}]`:                   "egress[0].http[0].methods: the list is empty",
		allow + `"http":[{"methods":[null]}]`:               "egress[0].http[0].methods[0]: ",
		allow + `"http":[{},{"paths":["v1"]}]`:              "egress[0].http[1].paths[0]: ",
		allow + `"http":[{"upgrade":"yes"}]`:                "egress[0].http[0].upgrade: want true or false",
	} {
		if _, err := policy.ParseLenient([]byte(`{"egress":[{` + rule + `}]}`)); err == nil || !strings.HasPrefix(err.Error(), want) {
			t.Errorf("%s: %v; want %s", rule, err, want)
		}
	}
	for rules, want := range map[string]string{
		allow + `"http":[{"paths":["/repos/*/pulls"]}]`:                 "only a final",
		allow + `"http":[{"methods":["*"]}]`:                            "no wildcard",
		allow + `"ports":[443]},{` + allow + `"http":[{}]`:              "egress[1]: a.test can never match",
		allow + `"ports":[443],"http":[{}]},{` + allow + `"ports":[22]`: "egress[1]: a.test can never match",
	} {
		if got := evaluatorOf(`{"egress":[{` + rules + `}]}`).Warnings(); len(got) != 1 || !strings.Contains(got[0], want) {
			t.Errorf("%s: %q; want %s", rules, got, want)
		}
	}
}

func TestAnEditKeepsHTTPRules(t *testing.T) {
	const twoForOneHost = `{"action":"allow","target":"a.test","http":[{"methods":["GET"]}]},{"action":"allow","target":"a.test","http":[{"upgrade":true}]}`
	const other, narrower = `{"action":"deny","target":"b.test"}`, `{"action":"allow","target":"a.test","http":[{"paths":["/v1"]}]}`
	current := policy.MustParse(`{"egress":[` + twoForOneHost + `]}`)
	for added, want := range map[string]string{other: other + "," + twoForOneHost, narrower: narrower} {
		if got := must(current.Prepend([]json.RawMessage{json.RawMessage(added)})).String(); got != `{"egress":[`+want+`],"defaultAction":"deny"}` {
			t.Errorf("after %s: %s", added, got)
		}
	}
}
