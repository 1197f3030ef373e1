package released

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"testing"

	"fastlet-egress/verify/lab"
)

// bindings are the sandboxes and their inputs, in the order of their slots.
var bindings = []struct{ uid, input string }{
	{"names", lab.DefaultAllow()}, // a PUT narrows it to byName
	{"ports", lab.DefaultDeny(lab.Allow("a.test", 443), lab.Deny(lab.Other, 80), lab.Allow(lab.Other), lab.Allow(lab.Web2, 80))},
	{"lists", `{"allow_out":["*.test"],"deny_out":["b.test"],"allow_internet_access":true}`},
	{"tenant", fmt.Sprintf(`{"dns":[%q],"egress_ip":[%q]}`, lab.Resolver2, lab.Web)},
	{"config", `{"sandbox_config_id":"team"}`},
	{"open", lab.DefaultAllow()},
	{"quarantined", lab.DefaultAllow()},
	{"paused", lab.DefaultDeny(lab.Allow(lab.Web2))},
	{"starting", lab.DefaultAllow()}, // its data plane is not ready
}

var byName = lab.DefaultDeny(lab.Allow("a.test"), lab.Allow("internal.test"))

var fastSandbox = profile{
	name: "fast-sandbox",
	newPod: func(t *testing.T) *pod {
		p := newPod(t)
		p.Egress.Settings["POD_PORTS"] = "9000"
		for _, binding := range bindings {
			p.boxes[binding.uid] = p.Sandbox(binding.uid)
		}
		return p
	},
	populate:      populateFastSandbox,
	useEverything: useFastSandbox,
	storedRoutes: []string{
		"/policy/names", "/policy/ports", "/policy/lists", "/policy/tenant", "/policy/config", "/policy/open",
		"/policy/quarantined", "/policy/starting", "/sandbox-configs",
	},
	checkEnforced: checkFastSandbox,
}

func (p *pod) snapshotCall(box *lab.Sandbox, operation, file string) lab.Reply {
	return p.Act(box.Envelope(operation).With(nil, "attachment").With(filepath.Join(p.stored, file), "snapshot", "path"))
}

// bindAll makes the Fastlet's calls, which are also its replay after a restart.
func (p *pod) bindAll() {
	for _, binding := range bindings {
		if box := p.boxes[binding.uid]; binding.uid == "starting" {
			box.SetBinding(binding.input).OK()
		} else {
			box.Activate(binding.input)
		}
	}
}

func populateFastSandbox(p *pod) {
	p.Egress.Start()
	p.call(http.MethodPut, "/sandbox-configs/team", configDocument(lab.DefaultDeny(lab.Allow(lab.Web)))).Want(http.StatusCreated)
	p.bindAll()
	names := p.boxes["names"]
	names.PutPolicyDropping(byName).OK()
	p.API.Call(http.MethodPut, "/_egress/v1/subjects/quarantined/quarantine", nil).OK()
	p.snapshotCall(p.boxes["paused"], "POLICY_EXPORT", "snapshot.json").OK()

	names.Resolves("internal.test", "10.200.0.1")
	names.Resolves("always.test", "198.18.0.3")
	p.boxes["lists"].Lookup("b.test")
	for _, uid := range []string{"names", "ports", "lists"} {
		p.boxes[uid].Resolves("a.test", lab.Web)
		p.boxes[uid].AwaitStoredName("a.test")
	}
	p.boxes["lists"].AwaitStoredName("b.test")
}

func checkFastSandbox(p *pod) {
	// Stored subjects are enforced before the Fastlet's replay, which then changes nothing.
	p.boxes["config"].Passes(lab.Web, 443)
	p.boxes["starting"].Dropped(lab.Web, 443)
	p.bindAll()
	checkOperatorRules(p.boxes["open"].Host)

	// No name has been looked up in this pod, so the leases come from the stored books.
	names := p.boxes["names"]
	for _, leased := range []string{lab.Web, "10.200.0.1", "198.18.0.3"} {
		names.Passes(leased, 443)
	}
	names.Dropped(lab.Other, 443)
	names.Resolves("edge.cdn.test", lab.Web) // an alias of a.test
	names.PutPolicy(lab.DefaultDeny(lab.Allow("a.test"))).OK()
	names.Passes(lab.Web, 443)
	names.Dropped("10.200.0.1", 443)
	p.boxes["ports"].Passes(lab.Web, 443)
	p.boxes["ports"].Dropped(lab.Web, 80)
	p.boxes["lists"].Served("a.test", lab.Web, 443)
	p.boxes["tenant"].Passes(lab.Web, 443)
	p.boxes["tenant"].Dropped(lab.Web2, 443)

	p.boxes["quarantined"].Dropped(lab.Web, 443)
	p.API.Call(http.MethodDelete, "/_egress/v1/subjects/quarantined/quarantine", nil).OK()
	p.boxes["quarantined"].Passes(lab.Web, 443)

	p.boxes["paused"].PutPolicy(byName).Want(http.StatusConflict) // it is still sealed
	resumed := p.Sandbox("resumed")
	p.snapshotCall(resumed, "POLICY_IMPORT", "snapshot.json").OK()
	resumed.Activate(lab.DefaultAllow())
	resumed.Passes(lab.Web2, 443)
	resumed.Dropped(lab.Web, 443)

	p.boxes["starting"].Hook(lab.DataPlaneReady).OK()
	p.boxes["starting"].Passes(lab.Web, 443)
}

func useFastSandbox(p *pod) {
	names := p.boxes["names"]
	names.Passes(lab.Web, 443)
	names.NXDomain("bad.test")
	names.Dropped(lab.Cluster, 443)
	p.boxes["lists"].Served("a.test", lab.Web, 443)
	p.noteRuleset()
	p.inspect("names")

	p.get(lab.StatusPath)
	p.get("/policy/nobody")
	shadowed := lab.DefaultDeny(lab.Allow("*.test"), lab.Allow("a.test")) // earns a warning
	p.call(http.MethodPut, "/policy/open?dropEstablished=true", `{"expectedRevision":1,"policy":`+shadowed+`}`)
	p.call(http.MethodPut, "/policy/open", `{"revision":1,"policy":{}}`)
	p.call(http.MethodDelete, "/policy/open", nil)
	p.get("/policy/paused")
	p.get("/sandbox-configs/fleet")
	p.call(http.MethodPut, "/sandbox-configs/team", configDocument(shadowed))
	p.call(http.MethodDelete, "/sandbox-configs/team", nil)
	p.call(http.MethodDelete, "/sandbox-configs/fleet", nil)

	box := p.Sandbox("passing")
	p.noteReply("SET_BINDING", box.SetBinding(shadowed))
	p.noteReply(lab.RuntimeReady, box.Hook(lab.RuntimeReady))
	p.noteReply(lab.DataPlaneReady, box.Hook(lab.DataPlaneReady))
	for _, operation := range []string{"VAULT_EXPORT", "POLICY_EXPORT", "POLICY_IMPORT"} {
		p.noteReply(operation, p.snapshotCall(box, operation, "passing.json"))
	}
	p.noteReply("SET_BINDING with a null input", box.SetNullBinding())
	p.noteReply("REMOVE_BINDING", box.RemoveBinding())
	p.noteMetrics()

	// Only a record that cannot be read shows the status's degradedPolicies.
	p.Egress.Stop()
	must(p.t, os.WriteFile(filepath.Join(p.Egress.StateDir, "names.json"), []byte("{"), 0o600))
	p.Egress.Start()
	names.Activate(byName)
	p.get(lab.StatusPath)
}
