//go:build clients

package clients

import (
	"crypto/rand"
	"encoding/base64"
	"fmt"
	"net/http"
	"os"
	"strings"
	"testing"

	"fastlet-egress/verify/lab"
)

// vaultDomain is the domain of the examples in docs/credentials.md.
const vaultDomain = "example"

// requireAuthorization refuses every request that lacks this Authorization header.
func requireAuthorization(want string, next http.Handler) http.Handler {
	return http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != want {
			http.Error(out, "no valid token", http.StatusUnauthorized)
			return
		}
		next.ServeHTTP(out, r)
	})
}

func serveAPI(w *world, token string) {
	w.World.Zone.Add("api."+vaultDomain, lab.Web)
	w.World.Zone.Add("grpc."+vaultDomain, lab.Web)
	handle := func(path string, handler http.HandlerFunc) {
		w.World.Mux.Handle(path, requireAuthorization("Bearer "+token, handler))
	}
	handle("/user", func(out http.ResponseWriter, _ *http.Request) { fmt.Fprint(out, "signed in") })
	handle("/lab.Echo/Stream", echoGRPC)

	// Each event waits until the client has acknowledged the last one, so a buffer anywhere stalls the stream.
	acknowledged := make(chan struct{}, 16)
	handle("/acknowledge", func(http.ResponseWriter, *http.Request) { acknowledged <- struct{}{} })
	handle("/events", func(out http.ResponseWriter, r *http.Request) {
		out.Header().Set("Content-Type", "text/event-stream")
		for i := range 3 {
			fmt.Fprintf(flushingWriter{out}, "data: %d\n\n", i)
			select {
			case <-acknowledged:
			case <-r.Context().Done():
				return
			}
		}
	})
}

func (w *world) startIntercepting() {
	w.Intercept()
	w.Egress.Capabilities = lab.NetAdminOnly
	w.Egress.Start()
}

func (w *world) wantNoTrace(box *lab.Sandbox, secret string) {
	w.t.Helper()
	for place, text := range map[string]string{
		"log":     w.Egress.FullLog(),
		"events":  w.Pod.MustRun("egress", "events", "--subject", box.UID, "--json"),
		"metrics": w.Metrics.Get("/metrics").Body,
	} {
		if strings.Contains(text, secret) {
			w.t.Errorf("the secret is in the %s", place)
		}
	}
}

// Each client checks the certificate that egress mints against the seeded CA, in its own way.
func TestClientsUseATokenThatTheyNeverHold(t *testing.T) {
	for _, name := range []string{
		"chromium_user", "java_user", "node_user", "python_user", "curl_http1_user", "curl_http2_user", "server_sent_events", "grpc_over_tls",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w, c, token := &world{Lab: lab.New(t), t: t}, client{name: name}, rand.Text()
			serveAPI(w, token)
			w.startIntercepting()
			box := w.Sandbox("agent").Activate(lab.DefaultDeny(lab.Allow("api."+vaultDomain), lab.Allow("grpc."+vaultDomain)))

			if result := w.run(box, c, vaultDomain); result.Status == 0 || len(w.World.Requests()) == 0 {
				t.Fatalf("without a vault the client should reach the origin and be refused there: %v", result)
			}
			box.PutVault(lab.BearerVault(token, "api."+vaultDomain, "grpc."+vaultDomain)).Want(http.StatusCreated)
			w.wantSuccess(box, c, vaultDomain)
			w.wantNoTrace(box, token)
		})
	}
}

// gitExamples returns the policy and the vault that the manual gives for git.
func (w *world) gitExamples() (policy, vault string) {
	page, err := os.ReadFile("../../docs/credentials.md")
	w.must(err)
	_, section, _ := strings.Cut(string(page), "## One git repository\n")
	blocks := strings.Split(section, "```json\n")
	if len(blocks) < 3 {
		w.t.Fatal("the manual has no policy and vault for git")
	}
	policy, _, _ = strings.Cut(blocks[1], "```")
	vault, _, _ = strings.Cut(blocks[2], "```")
	return policy, vault
}

func TestGitPushesToOneRepositoryOnly(t *testing.T) {
	t.Parallel()
	w := &world{Lab: lab.New(t), t: t}
	secret := base64.StdEncoding.EncodeToString([]byte("agent:" + rand.Text()))
	w.World.Zone.Add("git."+vaultDomain, lab.Web)
	ours, theirs := w.makeRepository("team/app.git"), w.makeRepository("stranger/loot.git")
	w.World.Mux.Handle("/team/", requireAuthorization("Basic "+secret, w.gitBackend()))
	w.World.Mux.Handle("/stranger/", w.gitBackend()) // takes anyone's push
	hasBranch := func(repository, branch string) bool {
		return w.World.Run("git", "-C", repository, "rev-parse", "--verify", branch).Status == 0
	}
	w.startIntercepting()
	policy, vault := w.gitExamples()
	vault = strings.ReplaceAll(vault, "BASE64_OF_USER:TOKEN", secret)

	// A vault blocks nothing, so without the HTTP rule both pushes arrive.
	box := w.Sandbox("agent").Activate(lab.DefaultDeny(lab.Allow("git." + vaultDomain)))
	box.PutVault(vault).Want(http.StatusCreated)
	w.wantSuccess(box, client{name: "git_push before team/app.git stranger/loot.git"}, vaultDomain)
	if !hasBranch(ours, "before") || !hasBranch(theirs, "before") {
		t.Fatal("a push did not arrive")
	}

	box.PutPolicy(policy).OK()
	result := w.run(box, client{name: "git_push after team/app.git stranger/loot.git"}, vaultDomain)
	if !hasBranch(ours, "after") || hasBranch(theirs, "after") || !strings.Contains(result.Stderr, "403") {
		t.Errorf("only the first push should arrive, and the second get a 403: %v", result)
	}
	w.wantNoTrace(box, secret)

	// Over HTTP/2 only a few of this libcurl's pushes hang, so the version is what shows a fault every time.
	if strings.Contains(w.World.MustRun("curl", "--version"), "libcurl/7.88.") {
		for _, request := range w.World.Requests() {
			if request.Proto != "HTTP/1.1" {
				t.Errorf("git with libcurl 7.88 should be given HTTP/1.1: %+v", request)
			}
		}
	}
}
