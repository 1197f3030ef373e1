//go:build node

package node_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"fastlet-egress/verify/lab"
)

const (
	nodeName    = "node"
	nodeAddress = lab.PodAddress
	podRange    = "10.244.0.0/24"
	apiService  = "10.96.0.1" // the API server's ClusterIP
	dnsService  = "10.96.0.53"

	namespace = "opensandbox-dataplane"
	rulesName = "egress-network-security-rules"

	// patience is for a machine that is busy with other tests.
	patience = 2 * time.Minute
)

// cluster is a lab whose Pod namespace plays a Kubernetes node, with the control
// plane on it. The lab's World is all that lies beyond. The test's cleanup kills
// the servers, and the containers end with the test's PID namespace.
type cluster struct {
	*lab.Lab
	t *testing.T
}

func newCluster(t *testing.T) *cluster {
	c := &cluster{Lab: lab.New(t), t: t}
	t.Cleanup(c.explainFailure)
	c.Pod.MustRun("ip", "route", "add", "unreachable", "169.254.0.0/16")
	c.startControlPlane()
	c.startRuntime()
	c.await("the API server is ready", func() bool { return c.tryKubectl("get", "--raw", "/readyz").Status == 0 })
	c.startNode()
	c.await("the node is ready", func() bool {
		return c.tryKubectl("wait", "--for=condition=Ready", "node/"+nodeName).Status == 0
	})
	c.addService("cluster-dns", "clusterIP: "+dnsService, lab.Resolver1, 53, "UDP")
	return c
}

func (c *cluster) path(name string) string { return filepath.Join(c.Dir, name) }

// launch starts a server on the node. All of them share our mount namespace, as they would a machine's.
func (c *cluster) launch(name string, args ...string) {
	log, err := os.Create(c.path(name + ".log"))
	must(c.t, err)
	defer log.Close()
	cmd := exec.Command(name, args...)
	cmd.Stdout, cmd.Stderr, cmd.Env, cmd.Dir = log, log, c.Pod.Environ(), c.Dir
	must(c.t, c.Pod.Namespace.Start(cmd))
	c.t.Cleanup(func() {
		if c.t.Failed() {
			c.t.Logf("the end of %s's log:\n%s", name, c.Pod.Run("tail", "-n", "5", log.Name()).Stdout)
		}
		_ = cmd.Process.Kill() // it may be gone
		_ = cmd.Wait()         // reports the kill
	})
}

// One certificate serves every server and every client but the pods.
const makeCertificates = `cd "$HOME"
for key in ca tls accounts; do openssl ecparam -name prime256v1 -genkey -noout -out $key.key; done
openssl req -x509 -key ca.key -subj /CN=ca -days 2 -out ca.crt
openssl req -x509 -key tls.key -CA ca.crt -CAkey ca.key -subj /O=system:masters/CN=admin -days 2 -out tls.crt \
	-addext basicConstraints=CA:FALSE -addext subjectAltName=IP:` + nodeAddress + `,IP:` + apiService

const kubeconfig = ".kube/config" // the lab's folder is HOME

func (c *cluster) startControlPlane() {
	c.Pod.MustRun("sh", "-ec", makeCertificates)
	writeFile(c.t, c.path(kubeconfig), `---
{apiVersion: v1, kind: Config, current-context: lab, contexts: [{name: lab, context: {cluster: lab, user: admin}}],
 clusters: [{name: lab, cluster: {server: "https://`+nodeAddress+`:6443", certificate-authority: ../ca.crt}}],
 users: [{name: admin, user: {client-certificate: ../tls.crt, client-key: ../tls.key}}]}`)
	c.launch("etcd", "--data-dir=etcd", "--listen-client-urls=http://127.0.0.1:2379", "--advertise-client-urls=http://127.0.0.1:2379",
		"--listen-peer-urls=http://127.0.0.1:2380")
	c.launch("kube-apiserver", "--etcd-servers=http://127.0.0.1:2379", "--advertise-address="+nodeAddress,
		"--service-cluster-ip-range=10.96.0.0/16", "--authorization-mode=RBAC",
		"--tls-cert-file=tls.crt", "--tls-private-key-file=tls.key", "--client-ca-file=ca.crt",
		"--service-account-issuer=https://kubernetes.test", "--service-account-key-file=accounts.key", "--service-account-signing-key-file=accounts.key",
		"--kubelet-client-certificate=tls.crt", "--kubelet-client-key=tls.key", "--kubelet-preferred-address-types=InternalIP",
		"--admission-control-config-file="+c.configFile("admission.yaml", nil))
}

// configFile fills in a file of testdata.
func (c *cluster) configFile(name string, values map[string]string) (path string) {
	return writeFile(c.t, c.path("config/"+name), os.Expand(readFile(c.t, "testdata/"+name), func(key string) string { return values[key] }))
}

func (c *cluster) startRuntime() {
	plugin, err := exec.LookPath("host-local")
	must(c.t, err)
	plugin, err = filepath.EvalSymlinks(plugin) // the other CNI plugins lie beside it
	must(c.t, err)
	network := c.configFile("pods.conflist", map[string]string{"POD_RANGE": podRange})
	c.launch("containerd", "--config", c.configFile("containerd.toml", map[string]string{
		"PAUSE_IMAGE": imageName("pause"), "CNI_PLUGINS": filepath.Dir(plugin), "CNI_CONFIG": filepath.Dir(network),
	}))
	images := c.makeImages()
	c.await("containerd answers", func() bool { return c.Pod.Run("ctr", "version").Status == 0 })
	c.Pod.MustRun("ctr", "--namespace", "k8s.io", "images", "import", images)
}

func (c *cluster) startNode() {
	useAPI := "--kubeconfig=" + c.path(kubeconfig)
	c.launch("kube-controller-manager", useAPI, "--leader-elect=false", "--secure-port=0", "--root-ca-file=ca.crt",
		"--service-account-private-key-file=accounts.key", "--flex-volume-plugin-dir=/run/volume-plugins")
	c.launch("kube-scheduler", useAPI, "--leader-elect=false", "--secure-port=0")
	c.launch("kubelet", useAPI, "--node-ip="+nodeAddress, "--config="+c.configFile("kubelet.yaml", map[string]string{
		"CA": c.path("ca.crt"), "DNS_SERVICE": dnsService,
		"RESOLV_CONF": writeFile(c.t, c.path("node-resolv.conf"), "nameserver "+lab.Resolver1+"\n"),
	}))
	// The zeros keep kube-proxy from changing the machine's conntrack settings.
	c.launch("kube-proxy", useAPI, "--cluster-cidr="+podRange, "--proxy-mode=iptables", "--oom-score-adj=0",
		"--conntrack-max-per-core=0", "--conntrack-tcp-timeout-established=0", "--conntrack-tcp-timeout-close-wait=0")
}

// addService makes a Service, with one more field of its spec, that leads to an address in the World.
func (c *cluster) addService(name, field, endpoint string, port int, protocol string) {
	c.t.Helper()
	c.create(fmt.Sprintf(`---
{apiVersion: v1, kind: Service, metadata: {name: %[1]s}, spec: {%[2]s, ports: [{port: %[4]d, protocol: %[5]s}]}}
---
{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, metadata: {name: %[1]s, labels: {kubernetes.io/service-name: %[1]s}},
 addressType: IPv4, endpoints: [{addresses: [%[3]s]}], ports: [{port: %[4]d, protocol: %[5]s}]}`, name, field, endpoint, port, protocol))
}

func (c *cluster) create(manifest string) {
	c.t.Helper()
	c.Pod.MustRun("kubectl", "create", "--filename", writeFile(c.t, c.path("manifest.yaml"), manifest))
}

func (c *cluster) tryKubectl(args ...string) lab.Result {
	c.t.Helper()
	return c.Pod.Run("kubectl", append([]string{"--namespace", namespace}, args...)...)
}

func (c *cluster) kubectl(args ...string) string {
	c.t.Helper()
	result := c.tryKubectl(args...)
	if result.Status != 0 {
		c.t.Fatalf("kubectl %s: %v", strings.Join(args, " "), result)
	}
	return result.Stdout
}

// field returns what a JSONPath selects, or nothing if the object does not exist yet.
func (c *cluster) field(name, path string) string {
	c.t.Helper()
	return c.tryKubectl("get", name, "--output", "jsonpath={"+path+"}").Stdout
}

// await is Lab.Eventually for conditions that are costly to check, and slow to come.
func (c *cluster) await(what string, holds func() bool) {
	c.t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(300 * time.Millisecond) {
		if time.Now().After(deadline) {
			c.t.Fatalf("not within %v: %s\n%s", patience, what, c.tryKubectl("get", "pods,events").Stdout)
		}
	}
}

// explainFailure shows what the kubelet kept of the containers' output.
func (c *cluster) explainFailure() {
	if c.t.Failed() {
		c.t.Log(c.Pod.Run("sh", "-c", "tail -n 15 /var/log/pods/*/*/*.log").Stdout)
	}
}
