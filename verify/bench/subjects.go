package main

import (
	"fmt"
	"os"
	"strings"
	"time"

	"fastlet-egress/verify/lab"
)

// startPod starts the daemon as the pool does, with the shipped rules.
func startPod(t lab.T, options ...lab.Option) *lab.Lab {
	l := lab.New(t, options...)
	l.ConfigMap.Publish(l.Baseline())
	l.Egress.Capabilities = lab.NetAdminOnly
	l.Egress.Start()
	return l
}

// activation times the three calls that bring up the last subject, each time
// in a slot that was never used.
func activation(t lab.T, p plan) func() float64 {
	const settle = 100 * time.Millisecond // for the kernel's work on the new slot and the last removal
	l := startPod(t, lab.SlotRange("172.30.0.0/20"))
	policy := lab.DefaultDeny(lab.Allow("pypi.test"), lab.Allow("*.pypi.test"), lab.Allow("203.0.113.0/24"), lab.Deny(lab.Web2))
	made := 0
	next := func() *lab.Sandbox {
		made++
		return l.Sandbox(fmt.Sprint("bench-", made))
	}
	for range p.subjects - 1 {
		next().Activate(policy)
	}
	return func() float64 {
		box := next()
		time.Sleep(settle)
		began := time.Now()
		box.Activate(policy)
		took := time.Since(began)
		box.Passes(lab.Web, 443)
		box.RemoveBinding().OK()
		return took.Seconds() * 1000
	}
}

// idleMemory is the resident size of a new daemon with no subjects.
func idleMemory(t lab.T, p plan) func() float64 {
	l := startPod(t)
	l.Fastlet(time.Second)
	return func() float64 {
		l.Egress.Restart()
		time.Sleep(p.duration)
		status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", l.Egress.PID()))
		if err != nil {
			t.Fatalf("%v", err)
		}
		var kib float64
		_, rest, _ := strings.Cut(string(status), "VmRSS:")
		if _, err := fmt.Sscan(rest, &kib); err != nil {
			t.Fatalf("VmRSS: %v", err)
		}
		return kib / 1024
	}
}
