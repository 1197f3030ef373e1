//go:build node

package node_test

import (
	"crypto/rand"
	"fmt"
	"net/http"
	"strings"
	"time"
)

const (
	vaultPod = "egress-pool-1" // the pool is made anew
	stockPod = "stock-pool-1"

	tokenURL = "api.example/v1/user"
	signedIn = "signed in"
)

// apiToken is what the origin of docs/credentials.md wants.
var apiToken = rand.Text()

func (r *reader) serveAPI() {
	r.World.Zone.Add("api.example", "198.51.100.12")
	r.World.Mux.HandleFunc("/v1/user", func(out http.ResponseWriter, request *http.Request) {
		if request.Header.Get("Authorization") == "Bearer "+apiToken {
			fmt.Fprint(out, signedIn)
		} else {
			http.Error(out, "no valid token", http.StatusUnauthorized)
		}
	})
}

// giveToken follows the page's last steps for a pod's default-deny sandbox.
func (r *reader) giveToken(pod string) {
	r.t.Helper()
	r.sandbox(pod, "deny").reaches("example.com")
	r.shell(fmt.Sprintf("kubectl -n %s exec -i %s -c fastlet -- sh -c 'cat >>%s' <~/egress-ca/tls.crt", namespace, pod, systemRoots))
	r.variables = fmt.Sprintf("API_TOKEN=%s POD=%s SANDBOX_UID=deny RUN_IN_SANDBOX='kubectl -n %s exec %[2]s -c fastlet -- nsenter --net=/run/netns/deny'",
		apiToken, pod, namespace)
	printed := r.follow("Give a sandbox a token")
	r.wantText(printed, signedIn)
	if strings.Contains(printed+r.kubectl("logs", pod, "--container", "egress"), apiToken) {
		r.t.Error("the token is in the log, an event or a reply")
	}
}

func (r *reader) useVaultInPool() {
	r.serveAPI()
	r.follow("Make a CA")
	r.follow("Turn the vault on")
	r.giveToken(vaultPod)
	r.kubectl("delete", "sandboxpool", "egress-pool")
}

func (r *reader) runStockPool() {
	r.create(readFile(r.t, "testdata/stock-pool.yaml"))
	r.giveToken(stockPod)
	r.wantText(r.shell("verify/network-security-rules.sh --pool stock-pool"), "4 of 4 checks hold")

	// The stock volume is optional, so the kubelet empties it.
	r.kubectl("delete", "configmap", rulesName)
	r.await("the kubelet empties the volume", func() bool {
		r.kubectl("annotate", "pod", stockPod, "--overwrite", fmt.Sprint("sync=", time.Now().UnixNano()))
		listing := r.container(stockPod, "egress").run("ls", "/var/egress/rules")
		return listing.Status == 0 && listing.Stdout == ""
	})
	allow, deny := r.sandbox(stockPod, "allow"), r.sandbox(stockPod, "deny")
	allow.isDropped(apiService)
	r.killEgress(stockPod)
	r.awaitRestart(stockPod)
	allow.reaches("control.test")
	allow.isDropped(apiService)

	// The policy and the vault outlive the process too.
	deny.reaches("example.com")
	r.wantText(deny.run("curl", "--silent", "--show-error", "https://"+tokenURL).String(), signedIn)
	r.kubectl("delete", "sandboxpool", "stock-pool")
}

func (r *reader) useVaultInSidecar() {
	r.wantText(r.follow("In a pod sandbox"), signedIn)
	r.kubectl("delete", "pod", sidecarPod, "--now", "--wait=false")
}
