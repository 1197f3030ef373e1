package e2e

import (
	"context"
	"encoding/json"
	"net/http"
	"os"
	"path/filepath"
	"testing"

	"go.uber.org/zap"

	"fastlet-egress/subjects/api"
	"fastlet-egress/subjects/api/inspect"
	"fastlet-egress/verify/lab"
)

func TestEveryDocumentedResponseIsGiven(t *testing.T) {
	t.Parallel()
	s := loadSpec(t)
	l := lab.New(t)
	addNames(l)
	setFull := smallDisk(t, l)
	l.ConfigMap.Publish(lab.Rules{"config.fleet.json": someConfig})
	l.Egress.Start()
	box := l.Sandbox("a")

	s.wantMethods(l.API, "fast-sandbox")
	s.wantMethods(l.Metrics, "metrics")
	s.callEach(l.API, "fast-sandbox", http.StatusForbidden, "X-Sandbox-Uid: somebody")
	s.callEach(l.Metrics, "metrics", http.StatusOK)
	s.call(l.API, 200, "GET", "/healthz", "")
	callConfigRoutes(s, l)
	callSubjectRoutes(s, l, box)
	callOperatorRoutes(s, l, box)
	callWhileBroken(s, l, box, setFull)
	callSidecarRoutes(s)
	callVaultRoutes(s)
	callSidecarVaultRoutes(s)
	callWhileStarting(s, l)
	s.wantAllSeen()
}

const someConfig = `{"name":"CI","config":{"cpu":2,"network_policy":{"dns":["` + lab.Resolver2 + `"],"egress_ip":["198.18.0.0/15"]}}}`

func (s *spec) act(l *lab.Lab, want int, envelope lab.Envelope) {
	s.t.Helper()
	body, err := json.Marshal(envelope)
	noError(s.t, err)
	s.call(l.API, want, "POST", lab.ActionsPath, string(body))
}

func callConfigRoutes(s *spec, l *lab.Lab) {
	const path = "/sandbox-configs"
	s.call(l.API, 201, "PUT", path+"/ci", someConfig)
	s.call(l.API, 200, "PUT", path+"/ci", someConfig)
	s.call(l.API, 200, "GET", path+"/ci", "")
	s.call(l.API, 200, "GET", path, "")
	s.call(l.API, 200, "DELETE", path+"/ci?dryRun=true&misspelt", "")
	s.call(l.API, 204, "DELETE", path+"/ci", "")
	for _, method := range []string{"GET", "PUT", "DELETE"} {
		s.call(l.API, 400, method, path+"/-", someConfig)
		if method != "PUT" {
			s.call(l.API, 404, method, path+"/ci", "")
		}
		if method != "GET" {
			s.call(l.API, 409, method, path+"/fleet", someConfig)
		}
	}
}

func callSubjectRoutes(s *spec, l *lab.Lab, box *lab.Sandbox) {
	const path, denyAll = "/policy/a", `{"policy":{}}`
	snapshot := filepath.Join(l.Dir, "snapshot")
	s.call(l.API, 200, "GET", lab.StatusPath, "")
	s.act(l, 409, box.HookEnvelope(lab.RuntimeReady))
	s.act(l, 400, box.Envelope("EXPLODE"))
	s.act(l, 200, box.BindingEnvelope(nil))
	s.call(l.API, 201, "PUT", path, denyAll)
	s.act(l, 200, box.HookEnvelope(lab.DataPlaneReady))
	s.act(l, 404, transfer(box, "POLICY_IMPORT", snapshot))
	s.act(l, 200, transfer(box, "POLICY_EXPORT", snapshot))
	for _, method := range []string{"GET", "PUT", "DELETE"} {
		s.call(l.API, 400, method, "/policy/a%5Cb", denyAll)
		s.call(l.API, 404, method, "/policy/nobody", denyAll)
		s.call(l.API, 409, method, path, denyAll)
		s.call(l.API, 412, method, path, denyAll, "X-Fast-Sandbox-Incarnation: another")
	}
	s.act(l, 200, transfer(box, "POLICY_IMPORT", snapshot))
	for _, policy := range []string{`{"allow_out":["a.test:443"],"deny_out":[],"allow_internet_access":true}`, `{"sandbox_config_id":"fleet"}`} {
		s.call(l.API, 200, "PUT", path+"?dropEstablished=true", `{"policy":`+policy+`}`)
		s.call(l.API, 200, "GET", path, "")
	}
	s.call(l.API, 200, "DELETE", path+"?dryRun=true&misspelt", "")
	s.call(l.API, 204, "DELETE", path, "")
	s.act(l, 200, box.BindingEnvelope(new(lab.DefaultDeny(lab.Allow("a.test", 443), lab.Deny("a.test"), lab.Deny("", 25)))))
	s.act(l, 200, box.Reset("absent").Envelope("REMOVE_BINDING"))
}

func callOperatorRoutes(s *spec, l *lab.Lab, box *lab.Sandbox) {
	const prefix = inspect.Prefix
	for _, uid := range []string{"twin-1", "twin-2"} {
		s.act(l, 200, l.Sandbox(uid).BindingEnvelope(new("{}")).With("twin", "sandbox", "name"))
	}
	box.Resolves("a.test", lab.Web)
	box.Passes(lab.Web, 443)
	box.NXDomain("b.test")
	box.Dropped(lab.Web, 25)
	s.call(l.API, 200, "GET", prefix+"subjects", "")
	s.call(l.API, 400, "GET", prefix+"subjects?misspelt", "")
	s.call(l.API, 200, "GET", prefix+"status", "")
	s.call(l.API, 200, "GET", prefix+"flows?since=1h", "")
	s.call(l.API, 200, "GET", prefix+"find?subject=nobody", "")
	s.call(l.API, 409, "GET", prefix+"find?subject=twin", "")
	s.call(l.API, 200, "GET", prefix+"events?wouldDeny=true&since=1d&to=a.test:443", "")
	for _, target := range []string{"status?misspelt", "flows?since=yesterday", "find"} {
		s.call(l.API, 400, "GET", prefix+target, "")
	}
	s.call(l.API, 200, "GET", prefix+"events?denied=true&after=0&tail=10", "")
	for _, query := range []string{"subject=a&target=b.test", "subject=a&target=" + lab.Other + "&protocol=icmp", "subject=twin-1&target=a.test"} {
		s.call(l.API, 200, "GET", prefix+"explain?"+query, "")
	}
	for who, want := range map[string]int{"a": 200, "nobody": 404, "twin": 409, "a?x&misspelt": 400} {
		for _, route := range []string{"subjects/", "explain?target=a.test&subject=", "events?subject=", "flows?subject=", "suggest?ports=true&subject=", "uses?subject="} {
			s.call(l.API, want, "GET", prefix+route+who, "")
		}
		s.call(l.API, want, "POST", prefix+"preview?subject="+who, `{"policy":{}}`)
	}
	for who, want := range map[string]int{"a": 200, "nobody": 404, "twin": 409} {
		s.call(l.API, want, "GET", prefix+"subjects/"+who+"/policy", "")
		s.editPolicy(l, want, who, "?dryRun=true")
	}
	s.call(l.API, 400, "GET", prefix+"subjects/a/policy?misspelt", "")
	s.editPolicy(l, 400, "a", "?dryRun=maybe")
	s.call(l.API, 412, "PUT", prefix+"subjects/a/policy", `{"policy":{},"expectedRevision":0}`)
	s.call(l.API, 412, "PATCH", prefix+"subjects/a/policy", `{"action":"deny","target":"a.test","expectedRevision":0}`)
	for _, method := range []string{"PUT", "DELETE"} {
		for who, want := range map[string]int{"a": 200, "nobody": 404, "twin": 409} {
			s.call(l.API, want, method, quarantinePath(who), "")
		}
		s.call(l.API, 400, method, quarantinePath("a")+"?dryRun=maybe", "")
	}
}

// editPolicy gives a subject three rules, and then one more, through the routes of the commands.
func (s *spec) editPolicy(l *lab.Lab, want int, who, query string, headers ...string) {
	s.t.Helper()
	path := inspect.Prefix + "subjects/" + who + "/policy" + query
	s.call(l.API, want, "PUT", path, `{"policy":{"egress":[{"target":"1.test"},{"target":"2.test"},{"target":"3.test"}]}}`, headers...)
	s.call(l.API, want, "PATCH", path, `{"action":"allow","target":"10.0.0.0/8:25"}`, headers...)
}

func callWhileBroken(s *spec, l *lab.Lab, box *lab.Sandbox, setFull func(bool)) {
	// A folder with something in it cannot be deleted as a file is.
	for _, stored := range []struct{ path, body, file string }{
		{"/sandbox-configs/stuck", someConfig, "configs/stuck.json"}, {quarantinePath("twin-1"), "", "quarantine/twin-1.json"},
	} {
		l.API.Call("PUT", stored.path, stored.body)
		file := filepath.Join(l.Egress.StateDir, stored.file)
		noError(s.t, os.Remove(file))
		noError(s.t, os.MkdirAll(filepath.Join(file, "content"), 0o700))
		s.call(l.API, 500, "DELETE", stored.path, "")
	}
	setFull(true)
	s.act(l, 500, box.BindingEnvelope(new("{}")))
	s.call(l.API, 500, "PUT", "/policy/a", `{"policy":{}}`)
	s.call(l.API, 500, "DELETE", "/policy/a", "")
	s.editPolicy(l, 500, "a", "")
	s.call(l.API, 500, "PUT", "/sandbox-configs/ci", someConfig)
	// A full disk still takes an empty marker file, so the folder itself has to fail.
	markers := filepath.Join(l.Egress.StateDir, "quarantine")
	noError(s.t, os.RemoveAll(markers))
	noError(s.t, os.WriteFile(markers, nil, 0o600))
	s.call(l.API, 500, "PUT", quarantinePath("a"), "")

	defer seizeTable(s.t, l)()
	s.call(l.API, 200, "GET", lab.StatusPath, "")
	s.call(l.API, 503, "GET", "/healthz", "")
	s.callEach(l.Metrics, "metrics", http.StatusServiceUnavailable)
}

func callSidecarRoutes(s *spec) {
	const token = api.TokenHeader + ": secret"
	const rule, three = `{"action":"allow","target":"a.test"}`, `[{"target":"1.test"},{"target":"2.test"},{"target":"3.test"}]`
	good := map[string]string{"PUT": `{"egress":[` + rule + `]}`, "POST": "{}", "PATCH": "[" + rule + "]", "DELETE": `["a.test"]`}
	tooMany := map[string]string{"PUT": `{"egress":` + three + `}`, "POST": `{"egress":` + three + `}`, "PATCH": three}
	l := lab.New(s.t)
	setFull := smallDisk(s.t, l)
	l.Egress.Start(lab.Settings{"PROFILE": "sidecar", "TOKEN": "secret", "MAX_RULES": "2"})
	s.wantMethods(l.API, "sidecar", token)
	s.callEach(l.API, "sidecar", http.StatusUnauthorized)
	for _, path := range []string{"/healthz", "/policy", inspect.Prefix + "subjects", inspect.Prefix + "subjects/pod"} {
		s.call(l.API, 200, "GET", path, "", token)
	}
	for method, body := range good {
		s.call(l.API, 200, method, "/policy?dropEstablished=true", body, token)
		s.call(l.API, 400, method, "/policy", "[", token)
	}
	for method, body := range tooMany {
		s.call(l.API, 413, method, "/policy", body, token)
	}
	s.call(l.API, 200, "PUT", "/policy", `{"egress":[{"target":"1.test"},{"target":"2.test"}]}`, token)
	s.editPolicy(l, 413, "pod", "", token)

	l.Egress.Restart(lab.Settings{"MODE": "dns", "POLICY_FILE": filepath.Join(l.Egress.StateDir, "policy")})
	s.call(l.API, 200, "PUT", "/policy", good["PUT"], token)
	s.call(l.API, 501, "PUT", inspect.Prefix+"subjects/pod/policy?dropEstablished=true", `{"policy":{}}`, token)
	s.call(l.API, 501, "PATCH", inspect.Prefix+"subjects/pod/policy?dropEstablished=true", `{"action":"deny","target":"a.test"}`, token)
	setFull(true)
	for method, body := range good {
		s.call(l.API, 501, method, "/policy?dropEstablished=true", body, token)
		s.call(l.API, 500, method, "/policy", body, token)
	}
}

// callWhileStarting uses a server that is never given its routes, as in a process that waits for its rules.
func callWhileStarting(s *spec, l *lab.Lab) {
	const address = "127.0.0.1:19000"
	var server *api.Server
	noError(s.t, l.Pod.Do(func() (err error) {
		server, err = api.Listen(address, nil, zap.NewNop())
		return err
	}))
	ctx, stop := context.WithCancel(s.t.Context())
	stopped := make(chan error)
	go func() { stopped <- server.Serve(ctx) }()
	for _, tag := range []string{"fast-sandbox", "sidecar"} {
		s.callEach(l.Pod.Client(address), tag, http.StatusServiceUnavailable)
	}
	stop()
	noError(s.t, <-stopped)
}
