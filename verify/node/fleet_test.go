//go:build node

package node_test

import (
	"encoding/json"
	"os"
	"os/exec"
	"strings"

	"fastlet-egress/verify/lab"
)

const secondPod = "egress-pool-second"

// addSecondPod does not wait, so that the pod starts during the next step.
func (r *reader) addSecondPod() {
	var pool sandboxPool
	must(r.t, json.Unmarshal([]byte(r.kubectl("get", "sandboxpool", "egress-pool", "--output=json")), &pool))
	pod := pool.pod()
	pod["metadata"].(object)["name"], pod["metadata"].(object)["namespace"] = secondPod, namespace
	r.create(r.toJSON(pod))
}

// operatorFlags choose the pool, as a user who has only the page's Role. The current context leads nowhere.
func (r *reader) operatorFlags() []string {
	config := strings.NewReplacer(
		"current-context: lab", "current-context: none",
		"user: {client-certificate", "user: {as: operator, as-groups: [egress-operators], client-certificate",
	).Replace(readFile(r.t, r.path(kubeconfig)))
	return []string{"--pool", "egress-pool", "-n", namespace, "--context", "lab", "--kubeconfig", writeFile(r.t, r.path(".kube/operator"), config)}
}

// askPool has two pods, each with the sandboxes "allow" and "deny".
func (r *reader) askPool() {
	flags := r.operatorFlags()
	says := func(command string, status int, texts ...string) {
		r.t.Helper()
		result := r.Pod.Run(lab.Binary, append(strings.Fields(command), flags...)...)
		if result.Status != status {
			r.t.Errorf("egress %s: want status %d, got %v", command, status, result)
		}
		r.wantText(strings.Join(strings.Fields(result.Stdout+result.Stderr), " "), texts...)
	}
	says("status", 2, "forbidden")

	first, second := r.sandbox(watchingPod, "allow"), r.sandbox(secondPod, "allow")
	second.reaches("example.com")
	r.wantText(r.follow("Asking a pool"), "is in force on 2 pods", "443/tcp", "denied")
	says("flows --to example.com", 0, watchingPod+" deny example.com", secondPod+" allow example.com")
	says("subjects alow", 2, "did you mean allow?")

	says("quarantine allow", 0, "allow on "+watchingPod+" is quarantined", "allow on "+secondPod+" is quarantined")
	second.isDropped(controlAddress)
	says("release allow", 0, "allow on "+secondPod+" is active")
	first.reaches(controlAddress)
	says("subjects --container nowhere", 2, "pod "+secondPod+": egress does not answer", "nowhere")

	r.followPool(flags)
	r.kubectl("delete", "pod", secondPod, "--now", "--wait=false")
}

// followPool kills the command outright, and checks that this leaves no process behind in a pod.
func (r *reader) followPool(flags []string) {
	printed, err := os.Create(r.path("follow.log"))
	must(r.t, err)
	defer printed.Close()
	follow := exec.Command(lab.Binary, append([]string{"events", "--follow", "--denied", "--tail=1"}, flags...)...)
	follow.Stdout, follow.Stderr = printed, printed
	must(r.t, r.Pod.Start(follow))
	// The brackets keep grep from finding itself.
	isFollowed := func() bool {
		return r.container(secondPod, "egress").run("sh", "-c", "grep -qs 'reques[t]' /proc/[0-9]*/cmdline").Status == 0
	}
	r.await("the past has been printed", func() bool { return strings.Contains(readFile(r.t, printed.Name()), "VERDICT") })
	r.sandbox(secondPod, "deny").cannotResolve("followed.test")
	r.await("a new denial is printed", func() bool { return strings.Contains(readFile(r.t, printed.Name()), "followed.test") })
	if !isFollowed() {
		r.t.Error("no process in the pod serves --follow")
	}
	must(r.t, follow.Process.Kill())
	_ = follow.Wait() // reports the kill
	r.await("the process in the pod has ended", func() bool { return !isFollowed() })
}
