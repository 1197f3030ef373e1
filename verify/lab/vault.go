package lab

import (
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
)

// SeedCAName is the common name of the CA that Intercept gives the daemon.
const SeedCAName = "egress lab seed CA"

// Intercept gives the daemon's next runs what OpenSandbox's stock pool gives them:
// interception, a folder for vaults, and a seeded CA, which it returns. The daemon
// trusts the World's origins, and every host in the lab trusts both CAs.
func (l *Lab) Intercept() *CA {
	l.t.Helper()
	folder := filepath.Join(l.Dir, "seed")
	l.must(os.Mkdir(folder, 0o700))
	seed := newCA(l, SeedCAName, filepath.Join(folder, "tls.crt"))
	key, err := x509.MarshalPKCS8PrivateKey(seed.key)
	l.must(err)
	seed.KeyFile = filepath.Join(folder, "tls.key")
	l.must(os.WriteFile(seed.KeyFile, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}), 0o600))
	l.Trust(seed.File)
	maps.Copy(l.Egress.Settings, Settings{
		"MITMPROXY_TRANSPARENT": "true", "MITM_CA_SEED_DIR": folder, "MITMPROXY_UPSTREAM_EXTRA_CA": l.World.CA.File,
		"VAULT_DIR": filepath.Join(filepath.Dir(l.Egress.StateDir), "vault"),
	})
	return seed
}

// Trust makes the hosts' clients and commands trust the CAs in a PEM file too, such
// as the one that a sidecar exports. Call it while no request is under way.
func (l *Lab) Trust(file string) {
	l.t.Helper()
	added, err := os.ReadFile(file)
	l.must(err)
	if !l.Roots.AppendCertsFromPEM(added) {
		l.t.Fatalf("lab: %s holds no certificate", file)
	}
	bundle, err := os.OpenFile(l.RootsFile, os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o644)
	l.must(err)
	defer bundle.Close()
	_, err = bundle.Write(added)
	l.must(err)
}

// BearerVault writes a vault that sends "Authorization: Bearer SECRET" to the hosts over HTTPS.
func BearerVault(secret string, hosts ...string) string {
	type object = map[string]any
	text, _ := json.Marshal(object{ // strings always encode
		"credentials": []object{{"name": "token", "source": object{"type": "inline", "value": secret}}},
		"bindings": []object{{
			"name": "api", "match": object{"hosts": hosts}, "auth": object{"type": "bearer", "credential": "token"},
		}},
	})
	return string(text)
}

// VaultPath is the route of the sandbox's vault.
func (s *Sandbox) VaultPath() string { return "/vault/" + url.PathEscape(s.UID) }

// PutVault replaces the vault as the OpenSandbox server does. The reply is 201 if there was none.
func (s *Sandbox) PutVault(document string) Reply {
	return s.lab.API.Call(http.MethodPut, s.VaultPath(), document)
}

// LastHeader returns the header of the latest request that an origin served for a host, or nil.
func (w *World) LastHeader(host string) http.Header {
	header, _ := w.lastHeaders.Load(host)
	found, _ := header.(http.Header)
	return found
}

// RequireBearer makes the origins answer for a host as an API does: with 401 unless
// the request has the secret. Like a careless API, they echo it in X-Token-Seen.
func (w *World) RequireBearer(host, secret string) {
	w.Mux.HandleFunc(host+"/", func(out http.ResponseWriter, r *http.Request) {
		out.Header().Set("X-Token-Seen", r.Header.Get("Authorization"))
		if r.Header.Get("Authorization") != "Bearer "+secret {
			http.Error(out, "no valid token", http.StatusUnauthorized)
			return
		}
		fmt.Fprintf(out, "the token is valid for %s\n", r.URL.Path)
	})
}
