//go:build node

package node_test

import (
	"fmt"
	"slices"

	"fastlet-egress/verify/lab"
)

// Exit statuses of curl.
const (
	answers    = 0
	unresolved = 6
	timesOut   = 28
)

// workload runs commands in a container, or in a sandbox inside a container.
type workload struct {
	*cluster
	prefix []string // of kubectl's arguments
}

func (c *cluster) container(pod, name string) workload {
	return workload{c, []string{"exec", pod, "--container", name, "--"}}
}

// sandbox is one of the stand-in Fastlet's two: "deny" or "allow".
func (c *cluster) sandbox(pod, name string) workload {
	// With no container named, kubectl takes the first, which is the Fastlet or the allocator.
	return workload{c, []string{"exec", "--quiet", pod, "--", "nsenter", "--net=/run/netns/" + name}}
}

func (w workload) run(command ...string) lab.Result {
	w.t.Helper()
	return w.tryKubectl(slices.Concat(w.prefix, command)...)
}

func (w workload) curl(host string, seconds int) (status int) {
	w.t.Helper()
	return w.run("curl", "--silent", "--insecure", "--max-time", fmt.Sprint(seconds), "https://"+host+"/").Status
}

// reaches waits, since a pod is ready a moment before its sandboxes are bound.
func (w workload) reaches(host string) {
	w.t.Helper()
	w.await(fmt.Sprint(w.prefix, " reaches ", host), func() bool { return w.curl(host, 2) == answers })
}

func (w workload) isDropped(address string) {
	w.t.Helper()
	if status := w.curl(address, 1); status != timesOut {
		w.t.Errorf("%v: curl to %s exited with %d, and should time out", w.prefix, address, status)
	}
}

func (w workload) cannotResolve(name string) {
	w.t.Helper()
	if status := w.curl(name, 20); status != unresolved {
		w.t.Errorf("%v: curl to %s exited with %d, and should find no address", w.prefix, name, status)
	}
}
