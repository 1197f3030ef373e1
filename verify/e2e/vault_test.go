package e2e

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"fastlet-egress/verify/lab"
)

const secret = "s3cret-token"

func startedWithVaults(t *testing.T) *lab.Lab {
	t.Helper()
	l := lab.New(t)
	l.World.Zone.Add("a.test", lab.Web)
	l.Intercept()
	l.Egress.Start(lab.Settings{"LOG_LEVEL": "debug"})
	return l
}

// sentToken makes a request, and returns the token that the origin got with it.
func sentToken(l *lab.Lab, box *lab.Sandbox) string {
	box.Get("https://a.test/").OK()
	return strings.TrimPrefix(l.World.LastHeader("a.test").Get("Authorization"), "Bearer ")
}

func TestVaultRoutes(t *testing.T) {
	t.Parallel()
	l := startedWithVaults(t)
	box, document := l.Sandbox("a"), lab.BearerVault(secret, "a.test")
	call := func(method, body string, headers ...string) lab.Reply {
		return l.API.Call(method, box.VaultPath(), body, headers...)
	}
	expecting := func(field string) string { return "{" + field + "," + document[1:] }

	call(http.MethodPost, "{").Want(http.StatusBadRequest)
	call(http.MethodPost, document).Want(http.StatusNotFound)
	box.SetBinding(lab.DefaultDeny(lab.Allow("a.test"))).OK() // a denying subject is checked against its pending policy
	for _, method := range []string{http.MethodGet, http.MethodDelete} {
		call(method, "").Want(http.StatusNotFound)
	}
	call(http.MethodPut, expecting(`"expectedRevision":0`)).Want(http.StatusPreconditionFailed)
	call(http.MethodPost, lab.BearerVault(secret, "b.test")).Want(http.StatusBadRequest, `binding "api": match.hosts`)
	wantNoText(t, call(http.MethodPost, document).Want(http.StatusCreated, `"revision":1`, `"sourceType":"inline"`).Body, secret)
	call(http.MethodPost, document).Want(http.StatusConflict)
	call(http.MethodPatch, "{}").Want(http.StatusMethodNotAllowed)
	call(http.MethodGet, "", "X-Fast-Sandbox-Incarnation: another").Want(http.StatusPreconditionFailed)
	call(http.MethodGet, "", "X-Sandbox-Uid: b").Want(http.StatusForbidden)
	l.API.Get("/vault/..%2Fa").Want(http.StatusBadRequest)
	for _, path := range []string{"/vault-state/a", "/credential-vault"} {
		l.API.Call(http.MethodGet, path, nil, "X-Sandbox-Uid: a").Want(http.StatusNotFound)
	}

	stored := call(http.MethodGet, "", "X-Sandbox-Uid: a").OK(secret).Body
	call(http.MethodPut, stored).OK(`"revision":2`)
	call(http.MethodPut, stored).Want(http.StatusPreconditionFailed)
	call(http.MethodPut, expecting(`"expectedRevision":2,"revision":1`)).Want(http.StatusBadRequest)
	box.Hook(lab.DataPlaneReady).OK()
	wantText(t, sentToken(l, box), secret)

	call(http.MethodDelete, "").Want(http.StatusNoContent)
	wantNoText(t, sentToken(l, box), secret)
	call(http.MethodPut, document).Want(http.StatusCreated, `"revision":1`)
	l.Egress.Stop()
	wantNoText(t, l.Egress.FullLog(), secret)
}

func TestVaultOutlastsAKillAndAPause(t *testing.T) {
	t.Parallel()
	l := startedWithVaults(t)
	policy, snapshot := lab.DefaultDeny(lab.Allow("a.test")), filepath.Join(t.TempDir(), "vault.json")
	box := l.Sandbox("a").Activate(policy)
	box.PutVault(lab.BearerVault(secret, "a.test")).Want(http.StatusCreated)
	l.API.Get(lab.StatusPath).OK(`"vaultTransfer":true`, `"mitmCaFingerprint":"`)
	l.API.Get("/healthz").OK(`"mitmCaFingerprint":"`)

	l.Egress.Kill()
	l.Egress.Start()
	wantText(t, sentToken(l, box), secret) // before the replay
	l.Egress.WaitLog("subject s-a: vault reloaded from file")

	folder := l.Egress.Settings["VAULT_DIR"]
	l.Act(transfer(box, "VAULT_EXPORT", filepath.Join(folder, "b.json"))).Want(http.StatusBadRequest)
	l.Act(transfer(box, "VAULT_EXPORT", snapshot)).OK()
	l.Egress.WaitLog("subject s-a: vault exported to snapshot bundle")
	l.API.Get(box.VaultPath()).Want(http.StatusConflict)
	for path, mode := range map[string]os.FileMode{folder: 0o700, filepath.Join(folder, "a.json"): 0o600, snapshot: 0o600} {
		if info, err := os.Stat(path); err != nil || info.Mode().Perm() != mode {
			t.Errorf("%s: %v, %v", path, info, err)
		}
	}

	box.RemoveBinding().OK()
	heir := box.Reset("heir").Activate(policy)
	wantNoText(t, sentToken(l, heir), secret)
	if left, err := filepath.Glob(filepath.Join(folder, "a.*")); len(left) > 0 || err != nil {
		t.Errorf("%v are left: %v", left, err)
	}

	resumed := l.Sandbox("a")
	l.Act(transfer(resumed, "VAULT_IMPORT", snapshot)).OK()
	wantText(t, sentToken(l, resumed.Activate(policy)), secret)
}

func TestPoliciesAreServedWithoutACA(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	l.Intercept()
	l.Egress.Start(lab.Settings{"MITM_CA_SEED_DIR": t.TempDir()})
	box := l.Sandbox("a").Activate(lab.DefaultAllow())
	box.Passes(lab.Web, 443)
	l.API.Get("/healthz").OK()
	l.API.Get(lab.StatusPath).OK(`"ready":true`, `"mitmCaDown":true`, "tls.crt")
	document := lab.BearerVault(secret, "a.test")
	box.PutVault(document).Want(http.StatusServiceUnavailable, "tls.crt")
	box.PutVault(strings.Replace(document, `"hosts"`, `"schemes":["http"],"hosts"`, 1)).Want(http.StatusCreated)
}

func TestHostThatGainsAnHTTPRuleLosesItsFlowsInTheKernel(t *testing.T) {
	t.Parallel()
	l := startedWithVaults(t)
	box := l.Sandbox("a").Activate(lab.DefaultDeny(lab.Allow("a.test"), lab.Allow(lab.Other)))
	box.Resolves("a.test", lab.Web)
	unread, other := openFlows(l, box, lab.Web), openFlows(l, box, lab.Other)
	box.PutPolicy(`{"egress":[{"action":"allow","target":"a.test","http":[{"methods":["GET"]}]},{"action":"allow","target":"` + lab.Other + `"}]}`).OK()
	wantEnded(t, l, unread)
	wantOpen(t, l, other)
	box.Get("https://a.test/").OK()
}
