//go:build node

package node_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"os/exec"
	"strings"
	"sync"
)

// sandboxPool is the part of a SandboxPool that the stand-in controller reads.
type sandboxPool struct {
	Metadata struct {
		Name       string
		Generation int
	}
	Spec struct {
		Runtime         string
		InfraComponents []any
		FastletTemplate struct{ Spec object }
	}
}

// installFastSandbox adds stand-ins for fast-sandbox's CRDs and pool controller.
// The controller is one goroutine, which the test's cleanup stops.
func (c *cluster) installFastSandbox() {
	var crds []string
	for document := range strings.SplitSeq(readFile(c.t, "../kube/testdata/cluster.yaml"), "\n---\n") {
		if strings.Contains(document, "group: sandbox.fast.io") {
			crds = append(crds, document)
		}
	}
	c.create(strings.Join(crds, "\n---\n"))
	c.await("the CRDs are served", func() bool { return c.tryKubectl("get", "sandboxpools").Status == 0 })

	watch := exec.Command("kubectl", "get", "sandboxpools", "--all-namespaces", "--watch", "--output-watch-events", "--output=json")
	events, err := watch.StdoutPipe()
	must(c.t, err)
	must(c.t, c.Pod.Start(watch))
	var controller sync.WaitGroup
	controller.Go(func() { c.controlPools(events) })
	c.t.Cleanup(func() {
		_ = watch.Process.Kill() // it may be gone
		controller.Wait()
		_ = watch.Wait() // reports the kill
	})
}

// controlPools keeps one pod for a pool, and replaces that pod at each edit of the pool.
func (c *cluster) controlPools(events io.Reader) {
	decoder := json.NewDecoder(events)
	for {
		var event struct {
			Type   string
			Object sandboxPool
		}
		if decoder.Decode(&event) != nil {
			return
		}
		pool := event.Object
		if pool.Spec.Runtime != "firecracker" && len(pool.Spec.InfraComponents) > 0 {
			c.t.Errorf("the pool controller would refuse infraComponents with the runtime %s", pool.Spec.Runtime)
		}
		c.kubectlInBackground(nil, "delete", "pods", "--wait=false", "--selector=fast-sandbox.io/pool="+pool.Metadata.Name)
		if event.Type != "DELETED" {
			c.kubectlInBackground(pool.pod(), "create", "--filename=-")
		}
	}
}

// kubectlInBackground does not stop the test, so that any goroutine may call it.
func (c *cluster) kubectlInBackground(input object, args ...string) {
	var output strings.Builder
	text, err := json.Marshal(input)
	cmd := exec.Command("kubectl", append([]string{"--namespace", namespace}, args...)...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = bytes.NewReader(text), &output, &output
	if err == nil {
		err = c.Pod.Start(cmd)
	}
	if err == nil {
		err = cmd.Wait()
	}
	if err != nil {
		c.t.Errorf("%v: %v\n%s", cmd, err, &output)
	}
}

// pod is what the pool controller makes of the template. It sets no service account, as some versions do not.
func (p sandboxPool) pod() object {
	spec := p.Spec.FastletTemplate.Spec
	spec["automountServiceAccountToken"] = false
	if p.Spec.Runtime == "firecracker" {
		spec["volumes"] = append(spec["volumes"].([]any), object{"name": "firecracker-state", "emptyDir": object{}})
	}
	spec["terminationGracePeriodSeconds"] = 1
	spec["securityContext"] = podForwardsPackets
	spec["containers"].([]any)[0].(object)["securityContext"] = fastletRights
	return object{"apiVersion": "v1", "kind": "Pod", "spec": spec, "metadata": object{
		"name":   fmt.Sprintf("%s-%d", p.Metadata.Name, p.Metadata.Generation),
		"labels": object{"app": "sandbox-fastlet", "fast-sandbox.io/pool": p.Metadata.Name},
	}}
}

// The real Fastlet is privileged. Ours is not, as a privileged container could write to the machine's sysctls.
var (
	fastletRights      = object{"capabilities": object{"add": []string{"NET_ADMIN", "SYS_ADMIN"}}}
	podForwardsPackets = object{"sysctls": []object{{"name": "net.ipv4.ip_forward", "value": "1"}}}
)
