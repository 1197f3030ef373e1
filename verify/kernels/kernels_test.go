//go:build kernels

// Package kernels tests the daemon on kernels that lack modules. Its tests run in
// the guests of "make test-kernels", at the stages that guest.sh gives them.
package kernels

import (
	"fmt"
	"net/http"
	"regexp"
	"testing"

	"fastlet-egress/verify/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

const podPort = 5758

var optionalFeatures = []string{"bridge", "connlimit", "fib", "log", "numgen", "objref", "reject", "zones"}

func newLab(t *testing.T, profile string) *lab.Lab {
	t.Helper()
	l := lab.New(t)
	l.World.Zone.Add("a.test", lab.Web)
	l.World.Zone.Add("b.test", lab.Web2)
	l.ConfigMap.Publish(lab.Rules{lab.DenyAlways: lab.Cluster})
	l.Egress.Capabilities = lab.NetAdminOnly
	l.Egress.Settings["PROFILE"] = profile
	return l
}

var namesAModule = regexp.MustCompile(`nft?_\w+.*CONFIG_NF\w+`)

// refuses runs a daemon that must not become healthy, and must name a module and its option.
func refuses(t *testing.T, l *lab.Lab) {
	t.Helper()
	l.Egress.Launch()
	l.Eventually("egress names what is missing, or exits", func() bool {
		return !l.Egress.Running() || namesAModule.MatchString(l.Egress.Log())
	})
	if !namesAModule.MatchString(l.Egress.Log()) {
		t.Error("the log names no module with its CONFIG_ option")
	}
	if l.API.Get("/healthz").Status == http.StatusOK {
		t.Error("/healthz says 200")
	}
}

func TestClosedWithoutRequiredModules(t *testing.T) {
	t.Run("fast-sandbox", func(t *testing.T) {
		l := newLab(t, "fast-sandbox")
		l.Pod.ServeEcho(podPort)
		box := l.Sandbox("a")
		box.Passes(lab.Web, 443)
		box.Passes(lab.Gateway, podPort)

		refuses(t, l)
		box.Dropped(lab.Web, 443)
		box.DroppedUDP(lab.Web, lab.UDPPort)
		box.Dropped(lab.Gateway, podPort)
		l.Pod.Passes(lab.Web, 443) // the Fastlet keeps its own network
	})
	t.Run("sidecar", func(t *testing.T) {
		l := newLab(t, "sidecar")
		l.Pod.Passes(lab.Web, 443)

		refuses(t, l)
		l.Pod.Dropped(lab.Web, 443)
		l.Pod.DroppedUDP(lab.Web, lab.UDPPort)
	})
}

func TestFeaturesAreProbed(t *testing.T) {
	l := newLab(t, "fast-sandbox")
	l.Egress.Start()
	for _, feature := range optionalFeatures {
		has := l.Metric("egress_kernel_feature", fmt.Sprintf("feature=%q", feature)) == 1
		if has == lab.Lacks(feature) {
			t.Errorf("egress_kernel_feature says that the kernel has %s: %t", feature, has)
		}
	}
}

func TestEnforcesInAFastlet(t *testing.T) {
	l := newLab(t, "fast-sandbox")
	l.Pod.ServeEcho(podPort)
	named, open, proxied := l.Sandbox("named"), l.Sandbox("open"), l.Sandbox("proxied")
	named.ServeEcho(podPort)
	open.Passes(lab.Cluster, 443)
	open.Passes(lab.Gateway, podPort)
	open.Passes(named.IP, podPort)

	l.Egress.Start()
	open.Dropped(lab.Web, 443)
	open.Activate(lab.DefaultAllow())
	named.Activate(lab.DefaultDeny(lab.Allow("a.test")))
	proxied.Activate(`{"allow_out":["a.test"]}`)
	open.Passes(lab.Web, 443)
	open.Dropped(lab.Cluster, 443)
	open.Dropped(lab.Gateway, podPort)
	open.Dropped(named.IP, podPort)
	checkNames(named.Host)
	proxied.Served("a.test", lab.Web, 443)
	proxied.Rejected("b.test", lab.Web, 443)

	flow := named.Open("tcp", lab.Web, 443)
	l.Egress.Kill()
	l.Egress.Start()
	named.Activate(lab.DefaultDeny(lab.Allow("a.test")))
	flow.Continues()
	named.PutPolicyDropping(lab.DefaultDeny()).OK()
	flow.Ended()
}

func TestEnforcesAsASidecar(t *testing.T) {
	l := newLab(t, "sidecar")
	l.Pod.Passes(lab.Web, 443)
	l.Egress.Start(lab.Settings{"RULES": lab.DefaultDeny(lab.Allow("a.test"))})
	checkNames(l.Pod)
}

// checkNames expects a policy that allows only a.test, which has not been looked up.
func checkNames(host *lab.Host) {
	host.Dropped(lab.Web, 443)
	host.Resolves("a.test", lab.Web)
	host.Passes(lab.Web, 443)
	host.NXDomain("b.test")
	host.Dropped(lab.Web2, 443)
}
