package e2e

import (
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"fastlet-egress/subjects/api"
	"fastlet-egress/verify/lab"
)

// everyKindOfBinding uses each field of the vault's document.
const everyKindOfBinding = `{
	"credentials": [
		{"name": "token", "source": {"type": "inline", "value": "s3cret"}},
		{"name": "signer", "source": {"type": "exchange", "endpoint": "unix:///nonexistent/resolver.sock"}}],
	"bindings": [
		{"name": "key", "match": {"hosts": ["a.test"], "schemes": ["https", "http"], "ports": [443], "methods": ["GET"], "paths": ["/key/*"]},
			"auth": {"type": "apiKey", "name": "X-Key", "credential": "token",
				"substitutions": [{"credential": "token", "placeholder": "TOKEN", "in": ["query", "body"]}]}},
		{"name": "custom", "match": {"hosts": ["a.test"], "paths": ["/custom/*"]},
			"auth": {"type": "customHeaders", "headers": [{"name": "X-Custom", "credential": "token"}]}},
		{"name": "signed", "match": {"hosts": ["a.test"], "paths": ["/signed/*"]}, "auth": {"credential": "signer"}}]}`

const allowWithHTTPRules = `{"egress":[{"action":"allow","target":"a.test","ports":[443],"http":[{"methods":["GET"],"paths":["/*"],"upgrade":true}]},` +
	`{"action":"allow","target":"b.test","ports":[21,"4000-5000"]}]}`

func callVaultRoutes(s *spec) {
	const path = "/vault/a"
	l := lab.New(s.t)
	addNames(l)
	l.Intercept()
	l.Egress.Start()
	box := l.Sandbox("a").Activate(lab.DefaultDeny())
	s.call(l.API, 200, "PUT", "/policy/a", `{"policy":`+allowWithHTTPRules+`}`)
	s.call(l.API, 200, "GET", lab.StatusPath, "")
	s.call(l.API, 200, "GET", "/healthz", "")

	s.call(l.API, 201, "POST", path, everyKindOfBinding)
	s.call(l.API, 409, "POST", path, everyKindOfBinding)
	s.call(l.API, 200, "GET", path, "")
	s.call(l.API, 200, "PUT", path, l.API.Get(path).OK().Body)
	s.call(l.API, 200, "DELETE", path+"?dryRun=true&misspelt", "")
	s.call(l.API, 204, "DELETE", path, "")
	s.call(l.API, 201, "PUT", path, lab.BearerVault("s3cret", "a.test"))

	box.Get("https://a.test/x").OK()
	s.call(l.API, 200, "GET", "/_egress/v1/events", "")
	s.call(l.API, 200, "GET", "/_egress/v1/explain?subject=a&target=https://a.test/x&method=PUT", "")

	snapshot := filepath.Join(l.Dir, "snapshot")
	s.act(l, 200, transfer(box, "VAULT_EXPORT", snapshot))
	for _, method := range []string{"GET", "POST", "PUT", "DELETE"} {
		s.call(l.API, 400, method, "/vault/a%5Cb", "{}")
		s.call(l.API, 404, method, "/vault/nobody", "{}")
		s.call(l.API, 409, method, path, "{}")
		s.call(l.API, 412, method, path, "{}", "X-Fast-Sandbox-Incarnation: another")
	}
	s.act(l, 200, transfer(box, "VAULT_IMPORT", snapshot))

	// A folder with something in it can be neither replaced nor deleted as a file is.
	l.Sandbox("b").Activate(lab.DefaultDeny())
	for _, uid := range []string{"a", "b"} {
		record := filepath.Join(l.Egress.Settings["VAULT_DIR"], uid+".json")
		noError(s.t, os.RemoveAll(record))
		noError(s.t, os.MkdirAll(filepath.Join(record, "content"), 0o700))
	}
	s.call(l.API, 500, "POST", "/vault/b", "{}")
	s.call(l.API, 500, "PUT", path, "{}")
	s.call(l.API, 500, "DELETE", path, "")
}

func callSidecarVaultRoutes(s *spec) {
	const path, token = "/credential-vault", api.TokenHeader + ": secret"
	const patch = `{"expectedRevision":1,"bindings":{"delete":["custom"]},"credentials":{"replace":[{"name":"token","source":{"value":"new"}}]}}`
	parts := []string{"", "/credentials", "/bindings", "/credentials/token", "/bindings/key"}
	writes := []string{"POST", "PATCH", "DELETE"}
	l := lab.New(s.t)
	l.Intercept()
	// The sidecar exports its CA below /opt. The suite has a mount namespace of its own.
	noError(s.t, unix.Mount("tmpfs", "/opt", "tmpfs", 0, ""))
	defer func() { _ = unix.Unmount("/opt", unix.MNT_DETACH) }()
	noError(s.t, os.Mkdir("/opt/opensandbox", 0o755))
	l.Egress.Start(lab.Settings{
		"PROFILE": "sidecar", "TOKEN": "secret", "RULES": allowWithHTTPRules, "CREDENTIAL_VAULT_REQUIRE_TLS": "true",
		"MITM_CA_SEED_DIR": "", "VAULT_DIR": "",
	})
	for _, part := range parts {
		s.call(l.API, 404, "GET", path+part, "", token)
	}
	s.call(l.API, 404, "PATCH", path, patch, token)
	s.call(l.API, 404, "DELETE", path, "", token)
	s.call(l.API, 400, "POST", path, `{"misspelt":1}`, token)
	s.call(l.API, 201, "POST", path+"?dryRun=true", everyKindOfBinding, token)
	s.call(l.API, 201, "POST", path, everyKindOfBinding, token)
	s.call(l.API, 409, "POST", path, everyKindOfBinding, token)
	s.call(l.API, 400, "PATCH", path, `{"misspelt":1}`, token)
	s.call(l.API, 200, "PATCH", path+"?dryRun=true", patch, token)
	s.call(l.API, 200, "PATCH", path, patch, token)
	s.call(l.API, 409, "PATCH", path, patch, token)
	for _, part := range parts {
		s.call(l.API, 200, "GET", path+part, "", token)
	}
	s.call(l.API, 400, "DELETE", path+"?dryRun=maybe", "", token)
	s.call(l.API, 200, "DELETE", path+"?dryRun=true&misspelt", "", token)
	s.call(l.API, 204, "DELETE", path, "", token)
	for _, method := range writes {
		s.call(l.World.Client(lab.HostPort(lab.PodAddress, 18080)), 426, method, path, "{}", token)
	}

	l.Egress.Restart(lab.Settings{"MITMPROXY_TRANSPARENT": "false"})
	for _, method := range writes {
		s.call(l.API, 412, method, path, "{}", token)
	}
}
