package tenants

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"fastlet-egress/verify/lab"
)

func TestRoutes(t *testing.T) {
	t.Parallel()
	p := startPod(t, nil)
	p.API.Get("/sandbox-configs").OK(`{"configs":[]}`)
	p.config(http.MethodGet, "team", nil).Want(http.StatusNotFound)
	p.config(http.MethodDelete, "team", nil).Want(http.StatusNotFound)

	const config = `{"z":[12345678901234567890,1.50,null],"network_policy":{"egress_ip":["203.0.113.10"]},"a":{"<b>":"é&"}}`
	const stored = `{"id":"team","name":"Team ☃","description":"two\nlines","config":` + config + `}`
	p.put("team", "{}").Want(http.StatusCreated)
	p.config(http.MethodPut, "team", `{"name":"Team ☃","description":"two\nlines","config":`+config+`}`).OK(stored)
	p.put("Another.one_2", `{"allow_out":[]}`).Want(http.StatusCreated)

	for body, field := range map[string]string{
		"":                           "empty",
		`{"name":"x"}`:               "config",
		`{"name":7,"config":{}}`:     "name",
		`{"title":"x"}`:              "title",
		`{"config":{"network":{}}}`:  "config.network_policy",
		document(tenant("a.test")):   "config.network_policy: egress_ip[0]",
		document(naming("another")):  "sandbox_config_id",
		document(`{"dns":["a:53"]}`): "config.network_policy: dns[0]",
	} {
		p.config(http.MethodPut, "team", body).Want(http.StatusBadRequest, field)
	}
	for _, id := range []string{"", ".", "..", "%2e%2e", "..%2fescape", "a/b", "a//b", ".hidden", "a%20b", "a%00", "a%0a", "é", strings.Repeat("a", 129)} {
		for _, method := range []string{http.MethodPut, http.MethodGet, http.MethodDelete} {
			p.config(method, id, document("{}")).Want(http.StatusBadRequest, "id: ")
		}
	}
	p.config(http.MethodPost, "team", document("{}")).Want(http.StatusMethodNotAllowed)
	p.API.Call(http.MethodPut, "/sandbox-configs/team", document("{}"), "X-Sandbox-Uid: a").Want(http.StatusForbidden)

	p.Egress.Kill()
	p.Egress.Start()
	read := p.config(http.MethodGet, "team", nil).OK(stored)
	p.config(http.MethodPut, "team", read.Body).OK(stored)
	p.API.Get("/sandbox-configs").OK(`{"configs":[{"id":"Another.one_2"`, stored+"]}")

	p.config(http.MethodDelete, "Another.one_2", nil).Want(http.StatusNoContent)
	p.Egress.Restart()
	p.API.Get("/sandbox-configs").OK(`{"configs":[` + stored + `]}`)
}

func TestRunningSandboxesKeepTheirCopy(t *testing.T) {
	t.Parallel()
	p := startPod(t, nil)
	fastlet := p.Fastlet(100 * time.Millisecond)
	p.put("team", tenant(lab.Web)).Want(http.StatusCreated)
	old, rebound := fastlet.Create(p.Sandbox("old"), naming("team")), p.Sandbox("rebound").Activate(naming("team"))
	flow := old.Open("tcp", lab.Web, 443)

	p.put("team", tenant(lab.Web2)).OK()
	reachesOnly(old.Activate(naming("team")), lab.Web)
	reachesOnly(rebound.Reset("rebound").Activate(naming("team")), lab.Web2)
	newer := fastlet.Create(p.Sandbox("new"), naming("team"))

	p.config(http.MethodDelete, "team", nil).Want(http.StatusNoContent)
	p.Egress.Kill()
	p.Egress.Start()
	fastlet.Settle()
	flow.Continues()
	reachesOnly(old, lab.Web)
	reachesOnly(newer, lab.Web2)
	p.API.Get(old.PolicyPath()).OK(`"revision":1`, `"egress_ip":["`+lab.Web+`"]`)

	// A PUT is how a running sandbox takes the latest. A replay does not undo it.
	old.PutPolicy(naming("team")).Want(http.StatusBadRequest, "sandbox_config_id")
	p.put("team", tenant(lab.Web2)).Want(http.StatusCreated)
	old.PutPolicy(naming("team")).OK(lab.Web2)
	p.put("team", tenant(lab.Web)).OK()
	reachesOnly(old.Activate(naming("team")), lab.Web2)
}

func TestAnUnknownConfigOpensNothing(t *testing.T) {
	t.Parallel()
	p := startPod(t, nil)
	box := p.Sandbox("a")
	box.SetBinding(naming("team")).Want(http.StatusBadRequest, "sandbox_config_id", "team")
	box.SetBinding(naming("../team")).Want(http.StatusBadRequest, "sandbox_config_id")
	box.Hook(lab.DataPlaneReady).Want(http.StatusConflict)
	box.Dropped(lab.Web, 443)

	p.put("team", lab.DefaultAllow()).Want(http.StatusCreated)
	box.SetBinding(`{"sandbox_config_id":"team","egress_ip":[]}`).Want(http.StatusBadRequest, "mixed")
	box.Activate(naming("team")).Passes(lab.Web, 443)

	// One that is damaged on the disk counts as unknown.
	p.Egress.Stop()
	if err := os.Truncate(filepath.Join(p.Egress.StateDir, "configs", "team.json"), 20); err != nil {
		t.Fatal(err)
	}
	p.Egress.Start()
	p.Sandbox("b").SetBinding(naming("team")).Want(http.StatusBadRequest)
	box.Activate(naming("team")).Passes(lab.Web, 443)
}

func TestConfigsInTheConfigMap(t *testing.T) {
	t.Parallel()
	const key = "config.fleet.v2.json"
	rules := lab.Rules{key: document(tenant(lab.Web)), lab.DenyAlways: "evil.test"}
	p := startPod(t, rules)
	p.config(http.MethodGet, "fleet.v2", nil).OK(`"readOnly":true`)
	p.put("fleet.v2", "{}").Want(http.StatusConflict)
	p.config(http.MethodDelete, "fleet.v2", nil).Want(http.StatusConflict)
	old, leased := p.Sandbox("old").Activate(naming("fleet.v2")), p.Sandbox("leased").Activate(lab.DefaultDeny(lab.Allow("a.test")))
	leased.Resolves("a.test", lab.Web)

	p.put("team", tenant(lab.Web)).Want(http.StatusCreated)
	rules[key], rules["config.team.json"] = document(tenant(lab.Web2)), document(tenant(lab.Web2))
	p.ConfigMap.Apply(rules)
	leased.Passes(lab.Web, 443)
	reachesOnly(old, lab.Web)
	p.Sandbox("new").Activate(naming("fleet.v2")).Passes(lab.Web2, 443)
	p.Sandbox("hidden").Activate(naming("team")).Passes(lab.Web2, 443)

	// A bad config refuses the whole revision, and the last good one outlasts a restart.
	bad := lab.Rules{key: document(tenant("10.0.0.0/33"))}
	if got := p.ConfigMap.Refuse(bad); !strings.Contains(got, key) || !strings.Contains(got, "egress_ip[0]") {
		t.Errorf("the refusal names no key or field: %s", got)
	}
	p.Egress.Restart()
	p.config(http.MethodGet, "fleet.v2", nil).OK(lab.Web2)
	leased.Activate(lab.DefaultDeny(lab.Allow("a.test"))).Passes(lab.Web, 443)

	p.ConfigMap.Apply(lab.Rules{lab.DenyAlways: "evil.test"})
	leased.Passes(lab.Web, 443)
	p.config(http.MethodGet, "fleet.v2", nil).Want(http.StatusNotFound)
	p.config(http.MethodGet, "team", nil).OK(`"` + lab.Web + `"`)
}

func TestCheckValidatesConfigs(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	const key = "config.team.json"
	l.ConfigMap.Publish(lab.Rules{key: document(tenant(lab.Web))})
	l.Pod.MustRun("egress", "check", l.ConfigMap.Dir)
	l.ConfigMap.Publish(lab.Rules{key: document(tenant("a.test"))})
	for _, path := range []string{l.ConfigMap.Dir, filepath.Join(l.ConfigMap.Dir, key)} {
		if got := l.Pod.Run("egress", "check", path); got.Status != 1 || !strings.Contains(got.String(), key) || !strings.Contains(got.String(), "egress_ip[0]") {
			t.Errorf("%s: %v", path, got)
		}
	}
}
