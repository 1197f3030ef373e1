//go:build node

package node_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"fastlet-egress/verify/lab"
)

// exfilAddress is in the range that the page's emergency block denies, and controlAddress is not.
const (
	exfilAddress   = lab.Web2
	controlAddress = lab.Other
)

const sidecarPod = "sandbox-with-egress"

// The stand-in controller names a pod after the generation of its pool.
const (
	watchingPod = "egress-pool-1"
	feedPod     = "egress-pool-2"
	mountingPod = "egress-pool-3"
	badRulePod  = "egress-pool-4"
)

// One cluster serves all the steps, as it takes long to start. Each step begins where the last one ended.
func TestDeploymentPage(t *testing.T) {
	r := newReader(newCluster(t))
	r.installFastSandbox()
	r.World.Zone.Add("example.com", "198.51.100.10")
	r.World.Zone.Add("pypi.org", "198.51.100.11")
	r.World.Zone.Add("control.test", controlAddress)
	r.World.Zone.Add("exfil.example", exfilAddress)

	for _, step := range []struct {
		name string
		run  func()
	}{
		{"the quick start", r.quickStart},
		{"a second pod", r.addSecondPod},
		{"an edit through the watch", r.denyExternalAddress},
		{"the commands across a pool", r.askPool},
		{"a large feed in a second ConfigMap", r.addFeed},
		{"a pool that mounts the rules", r.switchToMountedRules},
		{"an edit through the volume", r.emergencyBlock},
		{"a deleted ConfigMap", r.deleteRules},
		{"a killed container", r.killContainer},
		{"a new pod with a bad rule", r.startWithBadRule},
		{"the vault in a pool", r.useVaultInPool},
		{"OpenSandbox's stock pool", r.runStockPool},
		{"the sidecar", r.runSidecar},
		{"the vault in the sidecar", r.useVaultInSidecar},
		{"the DaemonSet with its allocator", r.runDaemonSet},
		{"the DaemonSet on the host network", r.runOnHostNetwork},
	} {
		started := time.Now()
		step.run()
		t.Logf("%s: %v", step.name, time.Since(started).Round(time.Second))
	}
	r.followed["A hardened image"] = true // make test-image builds it
	for heading := range r.blocks {
		if !r.followed[heading] {
			t.Errorf("no step follows the commands under %q", heading)
		}
	}
}

// verifyOnePod runs the script's one-pod form, live checks included.
func (r *reader) verifyOnePod(pod string) string {
	r.t.Helper()
	r.sandbox(pod, "deny").reaches("example.com")
	r.sandbox(pod, "allow").reaches("control.test")
	return r.shell(fmt.Sprintf(`k="kubectl -n %s"; inside="$k exec %[2]s -c fastlet -- nsenter --net=/run/netns"
		verify/network-security-rules.sh --egress-exec "$k exec %[2]s -c egress --" --egress-log "$k logs %[2]s -c egress" \
		--deny-uid deny --deny-exec "$inside/deny" --allow-uid allow --allow-exec "$inside/allow" \
		--allowed-host example.com --control-host control.test --internal %s --capped control.test:8443 --silence 1`, namespace, pod, apiService))
}

func (r *reader) egressStatus(pod, path string) string {
	r.t.Helper()
	return r.field("pod/"+pod, `.status.containerStatuses[?(@.name=="egress")]`+path)
}

func (r *reader) killEgress(pod string) {
	r.t.Helper()
	container := strings.TrimPrefix(r.egressStatus(pod, ".containerID"), "containerd://")
	r.Pod.MustRun("ctr", "--namespace", "k8s.io", "tasks", "kill", "--signal", "SIGKILL", container)
}

func (r *reader) awaitRestart(pod string) {
	r.t.Helper()
	r.await("the kubelet restarts egress", func() bool { return r.egressStatus(pod, ".restartCount") == "1" })
}

// missesConfigMap reports whether the kubelet has failed to fill a pod's rules volume.
func (r *reader) missesConfigMap(pod string) bool {
	r.t.Helper()
	return strings.Contains(r.kubectl("get", "events", "--field-selector=reason=FailedMount,involvedObject.name="+pod), rulesName+`" not found`)
}

func (r *reader) quickStart() {
	r.wantText(r.follow("Quick start"), "4 of 4 checks hold")
	// What the sandboxes must not reach does answer, to the pod itself.
	r.container(watchingPod, "fastlet").reaches(apiService)
	r.container(watchingPod, "fastlet").reaches("control.test:8443")
	r.wantText(r.verifyOnePod(watchingPod), "ok    parsed: deny.always", "14 of 14 checks hold")

	egress := r.container(watchingPod, "egress")
	r.wantText(egress.run("egress", "explain", "allow", "control.test:443").String(), "exit status 0", controlAddress)
	r.wantText(egress.run("cat", "/proc/1/status", "/sys/fs/cgroup/memory/memory.limit_in_bytes").Stdout,
		"CapEff:\t0000000000001000", "NoNewPrivs:\t1", "Seccomp:\t2", fmt.Sprint(256<<20))
}

// denyExternalAddress shows the way into a denied range that the baselines warn of, and closes it.
func (r *reader) denyExternalAddress() {
	const external, internal = "198.51.100.77", "10.1.2.3"
	r.addService("internal", "externalIPs: ["+external+"]", internal, 443, "TCP")
	box := r.sandbox(watchingPod, "allow")
	box.isDropped(internal)
	r.await("the sandbox reaches the internal address", func() bool { return box.curl(external, 2) == answers && r.World.Dialled(internal) })

	r.wantText(r.follow("The three baselines"), external)
	edit := lab.Rules{lab.DenyAlways: r.Baseline()[lab.DenyAlways] + external + "\n"}
	r.kubectl("patch", "configmap", rulesName, "--patch", r.toJSON(object{"data": edit}))
	r.await("the edit is enforced", func() bool { return box.curl(external, 1) == timesOut })
	box.reaches(controlAddress)
}

// addFeed has the script check a set that nft could not list within the container's limit.
func (r *reader) addFeed() {
	const entries, listed = 300_000, "198.18.0.2"
	r.sandbox(watchingPod, "allow").reaches(listed)
	var feed strings.Builder
	for i := range entries - 1 {
		fmt.Fprintf(&feed, "%d.%d.%d.7\n", 11+i>>16, i>>8&255, i&255)
	}
	writeFile(r.t, r.inFolder("hosts.txt"), feed.String()+listed+"\n")
	r.wantText(r.follow("Several ConfigMaps"), fmt.Sprintf("ok    %s: kernel: denies the %d IPv4 entries", feedPod, entries+3))
	if restarts := r.egressStatus(feedPod, ".restartCount"); restarts != "0" {
		r.t.Errorf("egress restarted %s times: %s", restarts, r.egressStatus(feedPod, ".lastState"))
	}
	box := r.sandbox(feedPod, "allow")
	box.reaches(controlAddress)
	box.isDropped(listed)

	r.kubectl("delete", "configmap", "egress-feeds")
	r.await("egress sees the deletion", func() bool {
		return strings.Contains(r.container(feedPod, "fastlet").run("curl", "127.0.0.1:18081/metrics").Stdout, `/egress-feeds"} 0`)
	})
	box.isDropped(listed)
}

func (r *reader) switchToMountedRules() {
	r.shell(`sed -i 's/pool-api/pool/; /^patches:/,$d' my-pool/kustomization.yaml`)
	r.follow("A pool")
	r.await("the pod is ready", func() bool { return r.egressStatus(mountingPod, ".ready") == "true" })
	r.wantText(r.verifyOnePod(mountingPod), "ok    mounted: deny.always", "17 of 17 checks hold")
}

func (r *reader) emergencyBlock() {
	box := r.sandbox(mountingPod, "allow")
	box.reaches("exfil.example")
	writeFile(r.t, r.path("editor"), `#!/bin/sh
sed -i 's/^data:$/&\n  drop.established: "true"/; s,^    10.0.0.0/8$,&\n    ||exfil.example^\n    203.0.113.0/24,' "$1"`)
	r.wantText(r.follow("An emergency block"), "denies the 4 IPv4 entries")
	box.cannotResolve("exfil.example")
	box.isDropped(exfilAddress)
	box.reaches("control.test")
}

func (r *reader) deleteRules() {
	r.kubectl("delete", "configmap", rulesName)
	r.await("the kubelet misses the ConfigMap", func() bool {
		r.kubectl("annotate", "pod", mountingPod, "--overwrite", fmt.Sprint("sync=", time.Now().UnixNano()))
		return r.missesConfigMap(mountingPod)
	})
	r.sandbox(mountingPod, "allow").isDropped(apiService)
}

// killContainer does so while the ConfigMap is missing.
func (r *reader) killContainer() {
	allow, deny := r.sandbox(mountingPod, "allow"), r.sandbox(mountingPod, "deny")
	r.killEgress(mountingPod)
	allow.isDropped(apiService)
	deny.isDropped(controlAddress)
	r.awaitRestart(mountingPod)
	deny.reaches("example.com")
	allow.reaches("control.test")
	allow.isDropped(exfilAddress)
}

func (r *reader) startWithBadRule() {
	r.kubectl("patch", "sandboxpool", "egress-pool", "--type", "merge", "--patch", `{"spec": {"maxSandboxesPerPod": 6}}`)
	r.await("the new pod waits for its rules", func() bool { return r.missesConfigMap(badRulePod) })
	r.kubectl("create", "configmap", rulesName, "--from-literal", "deny.always=10.0.0.0/33")
	r.await("egress exits", func() bool { return r.egressStatus(badRulePod, "..terminated.exitCode") != "" })
	r.wantText(r.follow("When a pod does not start"), "deny.always:1", "the prefix length must be 0 to 32")
	r.await("the slot is there, and closed", func() bool { return r.sandbox(badRulePod, "allow").curl(controlAddress, 1) == timesOut })
	r.kubectl("delete", "sandboxpool/egress-pool", "configmap/"+rulesName)
}

func (r *reader) runSidecar() {
	r.follow("Pod sandboxes")
	inside := r.container(sidecarPod, "workload")
	inside.reaches("pypi.org")
	inside.cannotResolve("control.test")
	inside.isDropped(apiService)
	r.wantText(inside.run("curl", "--include", "127.0.0.1:18080/policy").Stdout, "401 Unauthorized")
}

func (r *reader) runDaemonSet() {
	allocator := object{"name": "allocator", "image": imageName("fastlet"), "securityContext": fastletRights}
	patch := object{
		"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": object{"name": "fastlet-egress", "namespace": namespace},
		"spec": object{"template": object{"spec": object{"securityContext": podForwardsPackets, "containers": []object{allocator}}}},
	}
	writeFile(r.t, r.inFolder("my-allocator/kustomization.yaml"), r.toJSON(object{
		"resources": []string{"../manifests/overlays/daemonset"},
		"images":    []object{{"name": "fastlet-egress", "newName": "registry.example/fastlet-egress", "newTag": "1"}},
		"patches":   []object{{"patch": r.toJSON(patch)}},
	}))
	r.shell("kubectl apply -k my-allocator")
	r.await("the pod is ready", func() bool { return r.field("daemonset/fastlet-egress", ".status.numberReady") == "1" })
	box := r.sandbox("daemonset/fastlet-egress", "allow")
	box.reaches("control.test")
	box.isDropped(apiService)
	r.kubectl("delete", "daemonset", "fastlet-egress")
}

// runOnHostNetwork uses the lab's own slots, which are on the node.
func (r *reader) runOnHostNetwork() {
	box := r.Sandbox("on-the-node")
	curlAPI := func() (status int) {
		return box.Run("curl", "--silent", "--insecure", "--max-time", "2", "https://"+apiService+"/").Status
	}
	r.await("the slot reaches the API server", func() bool { return curlAPI() == answers })

	r.follow("A DaemonSet")
	box.Dropped(controlAddress, 443)
	box.Activate(lab.DefaultAllow())
	box.Resolves("control.test", controlAddress)
	box.Passes(controlAddress, 443)
	if status := curlAPI(); status != timesOut {
		r.t.Errorf("the sandbox's curl to the API server exited with %d", status)
	}
	// The event names what the sandbox dialled, and not what kube-proxy made of it.
	r.await("a drop event has the Service's address", func() bool {
		return strings.Contains(r.Pod.MustRun("egress", "events", "--denied"), apiService+":443")
	})
	r.Pod.Passes(controlAddress, 8443)

	r.follow("Uninstalling from a node")
	r.await("the rules are gone", func() bool { return !strings.Contains(r.Nft("list", "tables"), lab.Table) })
	box.Passes(controlAddress, 8443)
}
