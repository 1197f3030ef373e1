package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"fastlet-egress/verify/lab"
)

func TestPolicyRevisions(t *testing.T) {
	t.Parallel()
	l := started(t)
	box := l.Sandbox("a")
	put := func(body string) lab.Reply { return l.API.Call(http.MethodPut, box.PolicyPath(), body) }
	remove := func() lab.Reply { return l.API.Call(http.MethodDelete, box.PolicyPath(), nil) }

	box.SetNullBinding().OK()
	remove().Want(http.StatusNotFound)
	put(`{"policy":{},"expectedRevision":1}`).Want(http.StatusPreconditionFailed)
	box.PutPolicy(lab.DefaultAllow()).Want(http.StatusCreated, `"revision":1`)
	wantClosed(t, box) // held for the hook
	box.Hook(lab.DataPlaneReady).OK()
	box.Passes(lab.Web, 443)

	l.ConfigMap.Apply(lab.Rules{lab.DenyAlways: "operator.test"})
	const readBack = `{"revision":2,"policy":{"egress":[{"action":"deny","target":"B.test"},{"action":"allow","target":"*.test"},` +
		`{"action":"deny","target":"","ports":[25]}],"defaultAction":"deny"}}`
	put(`{"expectedRevision":1,"policy":{"egress":[{"target":" B.test "},{"action":" ALLOW","target":"*.test"},{"ports":[25]}]}}`).OK(readBack)
	l.API.Get(box.PolicyPath()).OK(readBack)
	put(readBack).OK(`"revision":3`)

	put(readBack).Want(http.StatusPreconditionFailed)
	put(`{"policy":{},"expectedRevision":4}`).Want(http.StatusPreconditionFailed)
	for body, named := range map[string]string{
		``: "", `{`: "", `[]`: "", `{}`: "policy", `{"policy":null}`: "policy", `{"policy":"{}"}`: "policy",
		`{"policy":{}} {}`: "", `{"policy":{},"force":true}`: "force", `{"defaultAction":"allow"}`: "defaultAction",
		`{"policy":{},"expectedRevision":-1}`:             "expectedRevision",
		`{"policy":{},"revision":3,"expectedRevision":2}`: "disagree",
		`{"policy":` + policyOfSize(64<<10+100) + `}`:     "policy",
	} {
		put(body).Want(http.StatusBadRequest, named)
	}
	l.API.Call(http.MethodPut, box.PolicyPath()+"?dropEstablished=ture", policyBody("{}")).Want(http.StatusBadRequest, "dropEstablished")
	wantPolicy(t, l, box, 3, "deny", "B.test", "*.test", "")

	box.PutPolicy(policyOfSize(64<<10 - 100)).OK()
	box.Passes("198.18.2.2", 443)
	remove().Want(http.StatusNoContent)
	wantPolicy(t, l, box, 5, "deny")
	box.Dropped("198.18.2.2", 443)
	box.PutPolicy(lab.DefaultAllow()).OK()
	box.Passes(lab.Web, 443) // it stayed active
}

// policyOfSize allows addresses that do not merge, up to just under a size in bytes.
func policyOfSize(size int) string {
	var rules []string
	for i, total := 0, 0; total < size-70; i++ {
		rules = append(rules, fmt.Sprintf(`{"action":"allow","target":"198.18.%d.%d"}`, i/100, i%100*2))
		total += len(rules[i]) + 1
	}
	return `{"egress":[` + strings.Join(rules, ",") + `]}`
}

func TestHundredsOfPortRules(t *testing.T) {
	t.Parallel()
	l := started(t)
	box := l.Sandbox("a").Activate("{}")
	for _, ports := range [][]int{{443, 1, 3, 5}, {443, 1, 3, 5, 7}} { // the most that become rules, and the fewest that become a set
		var rules []lab.Rule
		for i := range 280 {
			rules = append(rules, lab.Allow(fmt.Sprintf("198.18.%d.%d", i/100, i%100), ports...))
		}
		box.PutPolicy(lab.DefaultDeny(append(rules, lab.Deny("198.18.0.0/17"))...)).OK()
		box.Passes("198.18.2.79", 443)
		wantDrop(t, tcpTo(box, "198.18.2.79", 80), tcpTo(box, "198.18.2.80", 443))
	}
}

func TestPolicyRouteGuards(t *testing.T) {
	t.Parallel()
	l := started(t)
	box := l.Sandbox("a").Activate(lab.DefaultAllow())
	l.Sandbox("b").Activate("{}")
	for _, method := range []string{http.MethodGet, http.MethodPut, http.MethodDelete} {
		call := func(path string, headers ...string) lab.Reply {
			return l.API.Call(method, path, policyBody("{}"), headers...)
		}
		for _, uid := range []string{"", ".", "..", "%2e%2e", "a/b", "a/", "b/../a", "a%2Fb", "a%5Cb", "a%00", "a%0A", strings.Repeat("u", 129)} {
			call("/policy/" + uid).Want(http.StatusBadRequest)
		}
		call("/policy/nobody").Want(http.StatusNotFound)
		call("/policy/a", "X-Sandbox-Uid: b").Want(http.StatusForbidden)
		call("/policy/a", "X-Sandbox-Uid: a", "X-Fast-Sandbox-Incarnation: earlier").Want(http.StatusPreconditionFailed)
		if to := call("/policy").Want(http.StatusPermanentRedirect).Header.Get("Location"); to != "/policy/" {
			t.Errorf("/policy leads to %q", to)
		}
	}
	l.API.Call(http.MethodPost, lab.ActionsPath, box.Envelope("REMOVE_BINDING"), "X-Sandbox-Uid: a").Want(http.StatusForbidden)
	l.API.Call(http.MethodGet, "/policy/a", nil, "X-Sandbox-Uid: a", "X-Fast-Sandbox-Incarnation: "+box.Fence.RuntimeInstanceID).OK()
	wantPolicy(t, l, box, 1, "allow")

	for path, allowed := range map[string]string{"/policy/a": "PUT", lab.ActionsPath: "POST", lab.StatusPath: "GET"} {
		wantText(t, l.API.Call(http.MethodPatch, path, "[]").Want(http.StatusMethodNotAllowed).Header.Get("Allow"), allowed)
	}
	l.API.Get("/vault/a").Want(http.StatusNotFound)
	l.API.Get("/_fastlet/v2/actions/status").Want(http.StatusNotFound)
}

func TestChangeKeepsExactlyTheLeasesStillAllowed(t *testing.T) {
	t.Parallel()
	l := started(t)
	l.World.Zone.Add("shared.test", lab.Web)
	l.World.Zone.Add("c.test", lab.Other)
	l.World.Zone.Alias("www.test", "c.test")
	box := l.Sandbox("a").Activate(lab.DefaultDeny(lab.Allow("*.test")))
	for _, name := range []string{"a.test", "shared.test", "b.test", "www.test"} {
		box.Lookup(name)
	}
	box.Passes(lab.Other, 443)

	box.PutPolicy(lab.DefaultDeny(lab.Allow("shared.test"), lab.Allow("b.test", 80), lab.Deny("c.test"), lab.Allow("www.test"))).OK()
	wantPass(t, append(bothTo(box, lab.Web), tcpTo(box, lab.Web2, 80))...)
	wantDrop(t, append(bothTo(box, lab.Web2), bothTo(box, lab.Other)...)...)

	box.PutPolicy(lab.DefaultDeny(lab.Allow("*.test"))).OK()
	wantPass(t, bothTo(box, lab.Web2)...)
	wantDrop(t, bothTo(box, lab.Other)...) // a dropped lease needs a new lookup
}
