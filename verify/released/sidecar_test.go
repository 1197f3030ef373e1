package released

import (
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"fastlet-egress/verify/lab"
)

const token = "secret"

var sidecar = profile{
	name: "sidecar",
	newPod: func(t *testing.T) *pod {
		p := newPod(t, lab.IPv6(), lab.LateBridge())
		p.headers = []string{"OPENSANDBOX-EGRESS-AUTH: " + token}
		maps.Copy(p.Egress.Settings, lab.Settings{
			"PROFILE": "sidecar", "TOKEN": token, "RULES": lab.DefaultDeny(), "NAMESERVER_EXEMPT": lab.Resolver2,
			"POLICY_FILE": filepath.Join(p.stored, "policy.json"), "SANDBOX_ID": "box-1",
		})
		return p
	},
	populate:      populateSidecar,
	useEverything: useSidecar,
	storedRoutes:  []string{"/policy"},
	checkEnforced: checkSidecar,
}

func populateSidecar(p *pod) {
	p.Egress.Start()
	p.call(http.MethodPost, "/policy", lab.DefaultDeny(lab.Allow("a.test"), lab.Allow(lab.Other, 443), lab.Allow(lab.Web6))).OK()
	p.Pod.Resolves("a.test", lab.Web)
	p.Eventually("the lease book is stored", func() bool {
		book, _ := os.ReadFile(filepath.Join(p.Egress.StateDir, "leases", "pod.json")) // missing at first
		return strings.Contains(string(book), "a.test")
	})
}

func checkSidecar(p *pod) {
	p.Pod.Passes(lab.Web, 443) // by the stored lease
	p.Pod.Passes(lab.Web6, 443)
	p.Pod.Passes(lab.Other, 443)
	p.Pod.Dropped(lab.Other, 80)
	p.Pod.Dropped(lab.Web2, 443)
	p.call(http.MethodPut, "/policy", lab.DefaultAllow()).OK()
	checkOperatorRules(p.Pod)
}

func useSidecar(p *pod) {
	p.Pod.Passes(lab.Web, 443)
	p.Pod.NXDomain("bad.test")
	p.Pod.Dropped(lab.Cluster, 443)
	p.noteRuleset()
	p.inspect("pod", "--token", token)

	p.noteReply("GET /policy with no token", p.API.Get("/policy"))
	p.call(http.MethodPatch, "/policy", []lab.Rule{lab.Allow("*.test")}) // earns a warning
	p.call(http.MethodDelete, "/policy", []string{"unknown.test"})
	p.call(http.MethodPut, "/policy?dropEstablished=true", lab.DefaultDeny(lab.Allow("b.test")))
	p.call(http.MethodPost, "/policy", "")
	p.noteMetrics()
}
