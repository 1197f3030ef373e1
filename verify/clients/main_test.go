//go:build clients

// Package clients runs real clients in a sandbox, under the policies that egress
// suggest learns from them. Their servers are Go code in the lab's World.
// make test-clients runs it.
package clients

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"fastlet-egress/verify/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

// Every server has its names under both domains, at the same addresses. A policy is learnt from the first.
const (
	learntDomain  = "learnt.test"
	outsideDomain = "outside.test"
)

var domains = []string{learntDomain, outsideDomain}

// client is one program, and what it needs of the World.
type client struct {
	// name is a function in testdata/clients.sh, with any arguments. It does some work against $DOMAIN and checks the result.
	name  string
	serve func(*world)
	// sharesAddress is set if the client's hosts are at lab.Web, where any other name is served too.
	sharesAddress bool
}

var clients = []client{
	{name: "chromium_page", serve: servePage, sharesAddress: true},
	{name: "npm_install", serve: serveNpm, sharesAddress: true},
	{name: "pip_install", serve: servePyPI, sharesAddress: true},
	{name: "go_download", serve: serveGoProxy, sharesAddress: true},
	{name: "apt_download", serve: serveApt, sharesAddress: true},
	{name: "git_over_https", serve: serveGitOverHTTPS, sharesAddress: true},
	{name: "git_over_ssh", serve: serveGitOverSSH},
	{name: "git_over_ssh_on_443", serve: serveGitOverSSH},
	{name: "psql_query", serve: servePostgres},
	{name: "grpc_over_tls", serve: serveGRPC, sharesAddress: true},
	{name: "grpc_in_cleartext", serve: serveCleartextGRPC},
	{name: "websocket_echo", serve: serveWebSocket, sharesAddress: true},
}

func TestClientsWorkUnderLearntPolicies(t *testing.T) {
	for _, c := range clients {
		for _, mode := range []string{"dns+nft", "dns+nft+proxy"} {
			t.Run(c.name+"/"+mode, func(t *testing.T) {
				t.Parallel()
				learnAndEnforce(&world{Lab: lab.New(t), t: t}, c, mode)
			})
		}
	}
}

func learnAndEnforce(w *world, c client, mode string) {
	c.serve(w)
	w.Egress.Capabilities = lab.NetAdminOnly
	w.Egress.Start(lab.Settings{"MODE": mode})

	// What will be refused works while it is allowed. That takes a second sandbox, or it would be learnt too.
	const neighbour = "www." + outsideDomain
	w.World.Zone.Add(neighbour, lab.Web)
	control := w.Sandbox("control").Activate(lab.DefaultAllow())
	w.wantSuccess(control, c, outsideDomain)
	control.Served(neighbour, lab.Web, 443)
	learner := w.Sandbox("learner").Activate(lab.DefaultAllow())
	w.wantSuccess(learner, c, learntDomain)

	for _, dialect := range []string{"egress", "allow_out"} {
		policy := w.Pod.MustRun("egress", "suggest", learner.UID, "--dialect", dialect)
		w.t.Logf("under %s", strings.Join(strings.Fields(policy), " "))
		box := w.Sandbox(dialect).Activate(policy)
		w.wantSuccess(box, c, learntDomain)

		// The outside hosts are at addresses that the sandbox now has leases for.
		if result := w.run(box, c, outsideDomain); result.Status == 0 {
			w.t.Errorf("%s: the client reached %s", dialect, outsideDomain)
		}
		if denied := w.Pod.MustRun("egress", "events", "--subject", box.UID, "--denied"); !strings.Contains(denied, outsideDomain) {
			w.t.Errorf("%s: no event says that %s was denied:\n%s", dialect, outsideDomain, denied)
		}
		// A policy in the allow_out dialect that has names always uses the proxy.
		if c.sharesAddress && (mode == "dns+nft+proxy" || dialect == "allow_out") {
			box.Rejected(neighbour, lab.Web, 443)
		}
	}
}

// world is a lab, seen by the code that sets up a client's servers.
type world struct {
	*lab.Lab
	t *testing.T
}

// run starts the client with an empty folder for a home, so that it has nothing cached.
func (w *world) run(box *lab.Sandbox, c client, domain string) lab.Result {
	w.t.Helper()
	// Chromium gives up its requests when an address changes, as a new slot's IPv6 one does after a second or two.
	box.Sysctl("net/ipv6/conf/all/disable_ipv6", "1")
	home, err := os.MkdirTemp(w.Dir, "home")
	w.must(err)
	defer os.RemoveAll(home)
	testdata, err := filepath.Abs("testdata")
	w.must(err)
	return box.Run("env", "-C", home, "HOME="+home, "DOMAIN="+domain, "TESTDATA="+testdata,
		"bash", "-euo", "pipefail", "-c", `. "$TESTDATA/clients.sh"; `+c.name)
}

func (w *world) wantSuccess(box *lab.Sandbox, c client, domain string) {
	w.t.Helper()
	if result := w.run(box, c, domain); result.Status != 0 {
		w.t.Fatalf("in the sandbox %s: %v\n%s", box.UID, result, w.Pod.Run("egress", "events", "--subject", box.UID, "--denied").Stdout)
	}
}

// addHost gives a label addresses under both domains.
func (w *world) addHost(label string, addresses ...string) {
	for _, domain := range domains {
		w.World.Zone.Add(label+"."+domain, addresses...)
	}
}

// domainOf returns the domain that a request was sent to.
func domainOf(r *http.Request) string {
	_, domain, _ := strings.Cut(r.Host, ".")
	return domain
}

// divert sends some ports of one address to another listener, as the World's own origins have those ports on every address.
func (w *world) divert(address string, to int, ports ...int) {
	w.t.Helper()
	for _, port := range ports {
		w.World.MustRun("nft", fmt.Sprintf(
			"table ip divert { chain in { type nat hook prerouting priority dstnat; ip daddr %s tcp dport %d dnat to %[1]s:%[3]d; }; }", address, port, to))
	}
}

func (w *world) must(err error) {
	w.t.Helper()
	if err != nil {
		w.t.Fatal(err)
	}
}
