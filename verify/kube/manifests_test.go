//go:build kube

package kube_test

import (
	"encoding/json"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"fastlet-egress/verify/lab"
)

func TestManifests(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	applied := 0
	must(t, fs.WalkDir(os.DirFS(inRepository(t, "manifests")), ".", func(path string, _ fs.DirEntry, err error) error {
		if folder, file := filepath.Split(path); file == "kustomization.yaml" && !strings.HasPrefix(folder, "components/") {
			c.deploy(folder)
			if applied++; strings.Contains(folder, "pool") {
				c.validatePoolTemplate()
			}
		}
		return err
	}))
	if applied < 8 {
		t.Errorf("only %d folders were applied", applied)
	}
	c.deploy("overlays/pool-api")
	c.checkRBAC()
	c.checkSidecar()
}

// validatePoolTemplate submits the Pod that the pool controller would make.
func (c *cluster) validatePoolTemplate() {
	var pool struct {
		Spec struct{ FastletTemplate struct{ Spec map[string]any } }
	}
	c.get(&pool, "sandboxpool", "egress-pool")
	spec := pool.Spec.FastletTemplate.Spec
	spec["automountServiceAccountToken"] = false
	spec["volumes"] = append(spec["volumes"].([]any), map[string]any{"name": "firecracker-state", "emptyDir": struct{}{}})
	pod, err := json.Marshal(map[string]any{"apiVersion": "v1", "kind": "Pod", "metadata": map[string]string{"name": "fastlet"}, "spec": spec})
	must(c.t, err)
	c.kubectl("create", "--dry-run=server", "--validate=strict", "--filename", writeFile(c.t, c.Dir, "pod.json", string(pod)))
}

func (c *cluster) checkRBAC() {
	for request, want := range map[string]string{
		"watch configmaps/" + rulesName: "yes",
		"create events":                 "yes",
		"patch configmaps/" + rulesName: "no",
		"list configmaps":               "no",
		"watch configmaps/other":        "no",
		"get secrets":                   "no",
	} {
		args := append([]string{"auth", "can-i", "--as", "system:serviceaccount:" + namespace + ":fast-sandbox-fastlet"}, strings.Fields(request)...)
		if got := c.World.Run("kubectl", args...); strings.TrimSpace(got.Stdout) != want {
			c.t.Errorf("may the pool's account %s? Want %s, got %v", request, want, got)
		}
	}
}

// checkSidecar runs the example pod's egress with the API watch added. The
// baseline denies the API server, which must stop the workload and not us.
func (c *cluster) checkSidecar() {
	c.World.Zone.Add("pypi.org", lab.Web)
	c.World.Zone.Add("other.test", lab.Other)
	reachAPI := func() int {
		return c.Pod.Run("curl", "--connect-timeout", "1", "--cacert", c.path("apiserver.crt"), "https://"+apiHost+":"+apiPort+"/readyz").Status
	}
	c.Eventually("the workload reaches the API server", func() bool { return reachAPI() == 0 })

	c.configureAs("pod/sandbox-with-egress", ".spec.initContainers")
	c.Egress.Start(lab.Settings{"TOKEN": "from the Secret", "RULES_CONFIGMAP": namespace + "/" + rulesName})
	c.Pod.Resolves("pypi.org", lab.Web)
	c.Pod.Passes(lab.Web, 443)
	c.Pod.NXDomain("other.test")
	if status := reachAPI(); status != 28 {
		c.t.Errorf("the workload's curl to the API server exited with %d", status)
	}
	c.enforced(func() { c.edit(lab.Rules{lab.DenyAlways: "10.0.0.0/8\npypi.org\n"}) })
	c.Pod.NXDomain("pypi.org")
	c.Pod.Dropped(lab.Web, 443)

	c.Egress.Stop()
	c.edit(lab.Rules{lab.DenyAlways: "10.0.0.0/8\n"})
	c.Egress.Start()
	c.Pod.Resolves("pypi.org", lab.Web)
}
