package sidecar

import (
	"errors"
	"fmt"
	"net/http"
	"reflect"
	"strings"
	"sync"
	"testing"

	opensandbox "github.com/alibaba/OpenSandbox/sdks/sandbox/go"

	"fastlet-egress/verify/lab"
)

const enforcing = `{"status":"ok","mode":"enforcing","enforcementMode":"dns+nft"}`

func TestBodies(t *testing.T) {
	t.Parallel()
	s := newSidecar(t)
	s.ConfigMap.Publish(lab.Rules{lab.AllowAlways: "other.test"})
	s.Egress.Start()
	if got := s.API.Get("/healthz").OK(); got.Body != "ok" {
		t.Errorf("/healthz: %q", got.Body)
	}
	s.replies(s.call(http.MethodGet, nil), `{"status":"ok","mode":"deny_all","enforcementMode":"dns+nft","policy":{"egress":null,"defaultAction":"deny"}}`)
	s.replies(s.call(http.MethodPost, `{"defaultAction":" ALLOW "}`), `{"status":"ok","mode":"allow_all","enforcementMode":"dns+nft"}`)
	s.Pod.Passes(lab.Web, 443)
	s.replies(s.call(http.MethodPut, `{"defaultAction":"allow","egress":[
		{"action":"Deny","target":" Good.test "},{"ports":[25]},{"target":"198.51.100.0/24","ports":[443,80]},{"target":"198.51.100.0/24","ports":[22]}]}`), enforcing)
	s.call(http.MethodGet, nil).OK(`"policy":{"egress":[{"action":"deny","target":"Good.test"},{"action":"deny","target":"","ports":[25]},`)

	// New rules go first, and the first of those with one target and the same ports stays.
	s.replies(s.call(http.MethodPatch, "\ufeff"+`[{"action":"allow","target":"good.TEST"},{"action":"deny","target":"good.test"},
		{"action":"allow","target":"198.51.100.0/24","ports":[80,443]}]`), enforcing)
	s.hasPolicy(`{"defaultAction":"allow","egress":[{"action":"allow","target":"good.TEST"},{"action":"allow","target":"198.51.100.0/24","ports":[80,443]},
		{"action":"deny","target":"","ports":[25]},{"action":"deny","target":"198.51.100.0/24","ports":[22]}]}`)

	s.replies(s.call(http.MethodDelete, `["198.51.100.0/24","","absent.test"]`), enforcing)
	s.hasPolicy(lab.DefaultAllow(lab.Allow("good.TEST")))
	s.replies(s.call(http.MethodDelete, `["absent.test"]`), `{"status":"ok","mode":"enforcing","enforcementMode":"dns+nft","reason":"no matching targets found"}`)
	s.dropping(http.MethodDelete, `["absent.test"]`).OK(`"droppedEstablished":0`, "no matching targets found")
	s.replies(s.API.Call(http.MethodDelete, "/policy?dropEstablished=false", `["GOOD.test."]`), `{"status":"ok","mode":"allow_all","enforcementMode":"dns+nft"}`)

	s.replies(s.call(http.MethodPost, " \n"), `{"status":"ok","mode":"deny_all","reason":"policy reset to default deny-all"}`)
	s.Pod.Dropped(lab.Web, 443)
	for _, denyAll := range []string{"null", "{}"} {
		s.replies(s.call(http.MethodPut, denyAll), `{"status":"ok","mode":"deny_all","enforcementMode":"dns+nft"}`)
	}
}

func manyRules(count int) []lab.Rule {
	rules := make([]lab.Rule, count)
	for i := range rules {
		rules[i] = lab.Allow(fmt.Sprintf("h%d.test", i))
	}
	return rules
}

func TestRefusalsChangeNothing(t *testing.T) {
	t.Parallel()
	s := start(t, onlyGood, lab.Settings{"MAX_RULES": "3"})
	s.Pod.Resolves("good.test", lab.Web)
	const bad, tooMany = http.StatusBadRequest, http.StatusRequestEntityTooLarge
	for _, c := range []struct {
		method, query string
		body          any
		status        int
		mentions      string
	}{
		{"PUT", "", `{"defaultAction":`, bad, ""},
		{"PUT", "", `{} {}`, bad, ""},
		{"PUT", "", `[]`, bad, "object"},
		{"POST", "", `{"defaultAction":"alow"}`, bad, "defaultAction"},
		{"POST", "", `{"egress":[{"action":"allow","target":"a.test","port":443}]}`, bad, "port"},
		{"POST", "", `{"sandbox_config_id":"unknown"}`, bad, "sandbox_config_id"},
		{"POST", "", `{"dns":["127.0.0.1"]}`, bad, "dns[0]"},
		{"POST", "", strings.Repeat(" ", 1<<20) + "{}", bad, "1048576"},
		{"PATCH", "", "", bad, "empty"},
		{"PATCH", "", `[]`, bad, "empty"},
		{"PATCH", "", `null`, bad, "empty"},
		{"PATCH", "", `[null]`, bad, "[0]"},
		{"PATCH", "", `{"action":"allow","target":"a.test"}`, bad, "list"},
		{"PATCH", "", `[{"action":"allow","target":"a.test"},{"action":"permit","target":"b.test"}]`, bad, "[1].action"},
		{"PATCH", "", `[{"action":"allow","target":"10.0.0.0/33"}]`, bad, "[0].target"},
		{"PATCH", "?dropEstablished=ture", `[{"target":"good.test"}]`, bad, "dropEstablished"},
		{"DELETE", "", "", bad, "empty"},
		{"DELETE", "", `[]`, bad, "empty"},
		{"DELETE", "", `[{"target":"good.test"}]`, bad, "string"},
		{"PUT", "", lab.DefaultDeny(manyRules(4)...), tooMany, "MAX_RULES"},
		{"PUT", "", lab.DefaultDeny(manyRules(20000)...), tooMany, "rules"},
		{"PATCH", "", manyRules(3), tooMany, "MAX_RULES"},
		{"OPTIONS", "", nil, http.StatusMethodNotAllowed, ""},
	} {
		got := s.API.Call(c.method, "/policy"+c.query, c.body)
		if got.Status != c.status || !strings.Contains(got.Body, c.mentions) || !strings.HasPrefix(got.Header.Get("Content-Type"), "text/plain") {
			t.Errorf("%s %s %.60v: got %v, want %d with %q as plain text", c.method, c.query, c.body, got, c.status, c.mentions)
		}
	}
	if got := s.call("OPTIONS", nil).Header.Get("Allow"); !strings.Contains(got, "PATCH") {
		t.Errorf("Allow: %s", got)
	}
	s.API.Call(http.MethodPost, "/credential-vault", "{}").Want(http.StatusPreconditionFailed)
	s.API.Get(lab.StatusPath).Want(http.StatusNotFound)
	s.hasPolicy(onlyGood)
	s.Pod.Passes(lab.Web, 443)

	// The limit counts after merging.
	s.call(http.MethodPatch, append(manyRules(2), lab.Allow("good.test"), lab.Allow("h0.test"))).OK()
	s.Egress.Restart(lab.Settings{"MAX_RULES": "0"})
	s.call(http.MethodPatch, manyRules(5000)).OK()
	s.Egress.Restart(lab.Settings{"MAX_RULES": lab.Unset})
	s.call(http.MethodPut, lab.DefaultDeny(manyRules(4096)...)).OK()
	s.call(http.MethodPatch, []lab.Rule{lab.Allow("one-more.test")}).Want(tooMany)
}

func TestConcurrentPatchesAllCount(t *testing.T) {
	t.Parallel()
	s := start(t, onlyGood)
	s.Pod.Resolves("good.test", lab.Web)
	var wg sync.WaitGroup
	rules := manyRules(20)
	for _, rule := range rules {
		wg.Go(func() { s.call(http.MethodPatch, []lab.Rule{rule}) })
	}
	wg.Wait()
	now := s.call(http.MethodGet, nil)
	for _, rule := range rules {
		now.OK(`"` + rule.Target + `"`)
	}
	s.Pod.Passes(lab.Web, 443)
}

func TestToken(t *testing.T) {
	t.Parallel()
	const token, header = "s3cret-token", "OPENSANDBOX-EGRESS-AUTH: "
	s := start(t, onlyGood, lab.Settings{"TOKEN": token})
	for _, method := range []string{"GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"} {
		for _, wrong := range []string{"X-None: 1", header + token[:5], header + token + "x", header + strings.ToUpper(token), "Authorization: Bearer " + token} {
			s.API.Call(method, "/policy", lab.DefaultAllow(), wrong).Want(http.StatusUnauthorized, "unauthorized")
		}
	}
	for _, path := range []string{"/_egress/v1/subjects", "/healthz/../policy", "/credential-vault"} {
		s.API.Get(path).Want(http.StatusUnauthorized)
	}
	s.API.Get("/healthz").OK()
	s.API.Call(http.MethodGet, "/policy", nil, header+token).OK("good.test")
	if log := s.Egress.Log(); strings.Contains(log, token) || strings.Contains(log, "NO TOKEN") {
		t.Errorf("the log shows the token, or misses it:\n%s", log)
	}
}

func TestOpenSandboxSDK(t *testing.T) {
	t.Parallel()
	s := start(t, onlyGood, lab.Settings{"TOKEN": "secret"})
	fromOutside := opensandbox.WithHTTPClient(&http.Client{Transport: &http.Transport{DialContext: s.World.DialContext, DisableKeepAlives: true}})
	url := "http://" + lab.HostPort(lab.PodAddress, 18080)
	client := opensandbox.NewEgressClient(url, "secret", fromOutside)
	fails := func(status int, err error) {
		t.Helper()
		if refusal, ok := errors.AsType[*opensandbox.APIError](err); !ok || refusal.StatusCode != status {
			t.Errorf("got %v, want status %d", err, status)
		}
	}

	rules := []opensandbox.NetworkRule{{Action: "allow", Target: "other.test"}, {Action: "deny", Ports: []int{25}}}
	s.Pod.NXDomain("other.test")
	_, err := client.PatchPolicy(t.Context(), rules)
	must(t, err)
	s.Pod.Get("https://other.test/").OK()
	s.Pod.Dropped(lab.Other, 25)

	_, err = client.DeletePolicy(t.Context(), []string{"good.test"})
	must(t, err)
	s.Pod.NXDomain("good.test")
	got, err := client.GetPolicy(t.Context())
	want := &opensandbox.PolicyStatusResponse{
		Status: "ok", Mode: "enforcing", EnforcementMode: modeNFT, Policy: &opensandbox.NetworkPolicy{DefaultAction: "deny", Egress: rules},
	}
	if err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v; want %+v", got, err, want)
	}

	_, err = client.PatchPolicy(t.Context(), []opensandbox.NetworkRule{{Action: "permit", Target: "a.test"}})
	fails(http.StatusBadRequest, err)
	_, err = client.GetCredentialVault(t.Context())
	fails(http.StatusNotFound, err)
	_, err = opensandbox.NewEgressClient(url, "wrong", fromOutside).GetPolicy(t.Context())
	fails(http.StatusUnauthorized, err)
}
