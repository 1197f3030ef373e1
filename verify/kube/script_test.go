//go:build kube

package kube_test

import (
	"fmt"
	"strings"
	"testing"

	"fastlet-egress/verify/lab"
)

// With no kubelet, "kubectl exec" is played by this. All else goes to the API server.
const kubectlWithExec = `#!/bin/sh
[ "$1" = exec ] || exec kubectl "$@"
[ "$*" != "${*#exec --namespace ` + namespace + ` fastlet-1 --container egress -- }" ] || { echo "cannot $*" >&2; exit 1; }
shift 7
exec %s "$@"
`

const poolObjects = `
{apiVersion: v1, kind: Pod, spec: {containers: [{name: egress, image: egress}]},
 metadata: {name: fastlet-1, labels: {app: sandbox-fastlet, fast-sandbox.io/pool: egress-pool}}}
---
{apiVersion: v1, kind: Pod, spec: {containers: [{name: egress, image: egress}]},
 metadata: {name: fastlet-2, labels: {app: sandbox-fastlet, fast-sandbox.io/pool: other}}}
---
{apiVersion: sandbox.fast.io/v1alpha2, kind: Sandbox, status: {placement: {fastletName: fastlet-1}},
 metadata: {name: closed, labels: {egress-probe: deny}}}
---
{apiVersion: sandbox.fast.io/v1alpha2, kind: Sandbox, status: {placement: {fastletName: fastlet-1}},
 metadata: {name: open, labels: {egress-probe: allow}}}
---
{apiVersion: sandbox.fast.io/v1alpha2, kind: Sandbox, status: {placement: {fastletName: fastlet-1}},
 metadata: {name: a-tenants}}
`

func TestScriptChecksAPool(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	c.deployWatchingPool()
	c.kubectl("create", "--filename", writeFile(t, c.Dir, "pool.yaml", "---"+poolObjects))
	c.edit(lab.Rules{
		lab.DenyAlways:  "10.96.0.9/17 # services\r\n100.64.0.1-100.64.0.9\r\n100.64.0.10\r\n*.bad.test\r\n2001:db8::/32\r\n",
		lab.AllowAlways: "mirror.test", lab.PortCap: "443\n8000 - 8100\n8080\n", "log_skip.always": "quiet.test",
	})
	c.addFeeds("--from-file", c.gzipFile("deny.always.list", "198.18.0.0/15 ; SBL1\n0.0.0.0 ads.test\n999.1.1.1\n"),
		"--from-literal", "deny.always=192.168.7.7", "--from-literal", "deny.always.bak=1.2.3.4", "--from-literal", "reachable.ports.cap=")
	c.World.Zone.Add("mirror.test", lab.Web)
	c.World.Zone.Add("control.test", lab.Other)
	c.Egress.Start()
	c.awaitWatched(2)
	kubectl := writeFile(t, c.Dir, "kubectl", fmt.Sprintf(kubectlWithExec, c.Pod.Prefix()))
	inSandbox := writeFile(t, c.Dir, "in-sandbox", fmt.Sprintf("#!/bin/sh\ncase $1 in closed) shift; exec %s \"$@\";; open) shift; exec %s \"$@\";; esac\nexit 9\n",
		c.Sandbox("closed").Activate(lab.DefaultDeny()).Prefix(), c.Sandbox("open").Activate(lab.DefaultAllow()).Prefix()))

	expect := func(status int, args []string, lines ...string) {
		t.Helper()
		args = append([]string{"--kubectl", kubectl, "--pool", "egress-pool", "--configmap", rulesName + "," + namespace + "/feeds"}, args...)
		result := c.World.Run(inRepository(t, "verify/network-security-rules.sh"), args...)
		for _, line := range lines {
			if result.Status != status || !strings.Contains(result.Stdout, line) {
				t.Fatalf("want status %d and %q, got %v", status, line, result)
			}
		}
	}
	expect(0, []string{
		"--sandbox-exec", inSandbox + ` "$SANDBOX"`, "--allowed-host", "mirror.test", "--control-host", "control.test",
		"--internal", lab.Cluster, "--capped", lab.HostPort(lab.Other, 8443), "--silence", "1",
	}, "denies the 5 IPv4 entries", "ok    fastlet-1: open: default allow: capped", "10 of 10 checks hold")
	expect(1, []string{"--pool", "misspelt", "--configmap", "feeds"}, "FAIL  the pool misspelt has no pods")

	// A refused edit leaves the pod behind the ConfigMap, and a second pod cannot be entered.
	c.Egress.LogAfter(func() {
		c.edit(lab.Rules{lab.DenyAlways: "10.96.0.0/16\n100.64.0.5\nnot a rule\n", lab.PortCap: "22\n443\n"})
	}, lab.RulesRefused)
	c.kubectl("label", "pod", "fastlet-2", "--overwrite", "fast-sandbox.io/pool=egress-pool")
	expect(1, nil, "FAIL  fastlet-1: loaded", "FAIL  fastlet-1: healthy", "not denied: 10.96.0.0/16\nFAIL",
		"missing from the kernel's cap: 22", "skip  fastlet-1: live traffic", "FAIL  fastlet-2: kernel", "0 of 8 checks hold")

	c.kubectl("label", "pod", "fastlet-2", "fast-sandbox.io/pool-")
	c.edit(lab.Rules{lab.DenyAlways: "", lab.PortCap: ""})
	expect(0, []string{"--wait", "60"}, "4 of 4 checks hold")
}
