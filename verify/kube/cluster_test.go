//go:build kube

package kube_test

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"fastlet-egress/verify/lab"
)

// bootTime is for a machine that is busy with other tests.
const bootTime = 2 * time.Minute

// cluster is a lab whose World runs etcd and kube-apiserver. There is no kubelet
// and no controller, so objects are validated and stored, and nothing else.
type cluster struct {
	*lab.Lab
	t       *testing.T
	stopAPI func()
}

func newCluster(t *testing.T) *cluster {
	c := &cluster{Lab: lab.New(t), t: t}
	c.Egress.Env = kubeletVariables
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	must(t, err)
	der, err := x509.MarshalECPrivateKey(key)
	must(t, err)
	writeFile(t, c.Dir, "accounts.key", string(pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: der})))
	token := rand.Text()
	writeFile(t, c.Dir, "tokens.csv", token+",admin,admin,system:masters\n")
	must(t, os.Mkdir(c.path(".kube"), 0o700)) // the lab's folder is HOME
	writeFile(t, c.Dir, ".kube/config", fmt.Sprintf(`{"apiVersion": "v1", "kind": "Config", "current-context": "lab",
		"clusters": [{"name": "lab", "cluster": {"server": "https://%s:%s", "certificate-authority": %q}}],
		"users": [{"name": "admin", "user": {"token": %q}}],
		"contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "admin", "namespace": %q}}]}`,
		apiHost, apiPort, c.path("apiserver.crt"), token, namespace))

	c.launch("etcd", "--data-dir", c.path("etcd"),
		"--listen-client-urls", "http://127.0.0.1:2379", "--advertise-client-urls", "http://127.0.0.1:2379")
	c.startAPI()
	c.kubectl("create", "--filename", "testdata/cluster.yaml")
	// kubectl fails at once if a CRD has no conditions yet.
	c.Eventually("the CRDs are served", func() bool {
		return c.World.Run("kubectl", "wait", "--for", "condition=Established", "crd", "--all").Status == 0
	})
	return c
}

func (c *cluster) path(name string) string { return filepath.Join(c.Dir, name) }

// launch starts a server in the World, until stop or the end of the test.
func (c *cluster) launch(name string, args ...string) (stop func()) {
	log, err := os.Create(c.path(name + ".log"))
	must(c.t, err)
	defer log.Close()
	cmd := exec.Command(name, args...)
	cmd.Stdout, cmd.Stderr = log, log
	must(c.t, c.World.Start(cmd))
	stop = func() {
		_ = cmd.Process.Kill() // it may be gone
		_ = cmd.Wait()         // reports the kill
	}
	c.t.Cleanup(stop)
	return stop
}

func (c *cluster) startAPI() {
	c.t.Helper()
	c.stopAPI = c.launch("kube-apiserver", "--etcd-servers=http://127.0.0.1:2379", "--cert-dir="+c.Dir,
		"--bind-address="+apiHost, "--advertise-address="+apiHost, "--secure-port="+apiPort,
		"--service-cluster-ip-range=10.97.0.0/24", "--authorization-mode=RBAC", "--token-auth-file="+c.path("tokens.csv"),
		"--service-account-issuer=https://kubernetes.test",
		"--service-account-key-file="+c.path("accounts.key"), "--service-account-signing-key-file="+c.path("accounts.key"))
	ready := []string{"--fail", "--max-time", "5", "--cacert", c.path("apiserver.crt"), "https://" + apiHost + ":" + apiPort + "/readyz"}
	for deadline := time.Now().Add(bootTime); c.World.Run("curl", ready...).Status != 0; time.Sleep(200 * time.Millisecond) {
		if time.Now().After(deadline) {
			c.t.Fatalf("the API server is not ready:\n%s", c.World.MustRun("tail", c.path("etcd.log"), c.path("kube-apiserver.log")))
		}
	}
}

func (c *cluster) kubectl(args ...string) string {
	c.t.Helper()
	return c.World.MustRun("kubectl", args...)
}

func (c *cluster) get(into any, args ...string) {
	c.t.Helper()
	must(c.t, json.Unmarshal([]byte(c.kubectl(append([]string{"get", "--output", "json"}, args...)...)), into))
}

// deploy applies a folder of manifests/.
func (c *cluster) deploy(folder string) {
	c.t.Helper()
	result := c.World.Run("kubectl", "apply", "--validate=strict", "--kustomize", inRepository(c.t, "manifests/"+folder))
	if result.Status != 0 || result.Stderr != "" {
		c.t.Fatalf("%s: %v", folder, result)
	}
}

// edit sets keys of the shipped ConfigMap.
func (c *cluster) edit(rules lab.Rules) {
	c.t.Helper()
	patch, err := json.Marshal(map[string]lab.Rules{"data": rules})
	must(c.t, err)
	c.kubectl("patch", "configmap", rulesName, "--type", "merge", "--patch", string(patch))
}

// enforced waits until the daemon has loaded what act publishes.
func (c *cluster) enforced(act func()) {
	c.t.Helper()
	c.Egress.LogAfter(act, lab.RulesLoaded)
}

// configureAs gives the daemon the variables of an applied object's egress
// container, found at a JSONPath, and the pool's service account.
func (c *cluster) configureAs(object, containers string) {
	c.t.Helper()
	var variables []struct{ Name, Value string }
	must(c.t, json.Unmarshal([]byte(c.kubectl("get", object, "--output", `jsonpath={`+containers+`[?(@.name=="egress")].env}`)), &variables))
	for _, variable := range variables {
		value := variable.Value
		if strings.HasPrefix(value, "/") { // on a volume
			value = c.path(value)
			must(c.t, os.MkdirAll(filepath.Dir(value), 0o700))
		}
		c.Egress.Settings[strings.TrimPrefix(variable.Name, "OPENSANDBOX_EGRESS_")] = value
	}
	if c.Egress.Settings["KUBE_TOKEN_DIR"] == "" {
		c.Egress.Settings["KUBE_TOKEN_DIR"] = c.path("token")
	}
	tokenDir := c.Egress.Settings["KUBE_TOKEN_DIR"]
	must(c.t, os.Mkdir(tokenDir, 0o700))
	writeFile(c.t, tokenDir, "token", c.kubectl("create", "token", "fast-sandbox-fastlet"))
	writeFile(c.t, tokenDir, "ca.crt", readFile(c.t, c.path("apiserver.crt")))
	c.Egress.Capabilities = lab.NetAdminOnly
}

// deployWatchingPool applies the pool that watches the API, and sets the daemon up as its pod.
func (c *cluster) deployWatchingPool() {
	c.t.Helper()
	c.deploy("overlays/pool-api")
	c.configureAs("sandboxpool/egress-pool", ".spec.fastletTemplate.spec.containers")
}

// addFeeds makes a second ConfigMap from kubectl's --from options, and adds it
// to the Role and the daemon's list as the deployment guide says.
func (c *cluster) addFeeds(from ...string) {
	c.t.Helper()
	c.kubectl(append([]string{"create", "configmap", "feeds"}, from...)...)
	c.kubectl("patch", "role", "egress-rules-watcher", "--type", "json", "--patch", `[{"op":"add","path":"/rules/0/resourceNames/-","value":"feeds"}]`)
	c.Egress.Settings["RULES_CONFIGMAP"] += "," + namespace + "/feeds"
}

func (c *cluster) gzipFile(name, content string) string {
	c.t.Helper()
	path := writeFile(c.t, c.Dir, name, content)
	c.World.MustRun("gzip", path)
	return path + ".gz"
}

func (c *cluster) awaitWatched(count float64) {
	c.t.Helper()
	c.Eventually(fmt.Sprint(count, " ConfigMaps are watched"), func() bool { return c.Metric("egress_overlay_configmap_watched") == count })
}
