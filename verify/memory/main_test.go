//go:build memory

// Package memory runs the real binary under the limits of OpenSandbox's stock
// pool, and gives it the largest input that the stated limits admit. The daemon
// may refuse what does not fit. It must not be killed, it must go on serving a
// quiet sandbox, and it must start again on whatever it has stored.
//
// The tests need root and no race detector, and work under cgroup v1 and v2. SOAK=1 makes TestNoisyNeighbours longer.
package memory

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"fastlet-egress/dns"
	"fastlet-egress/verify/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

const (
	memoryLimit = 256 << 20
	quietName   = "quiet.test"
)

var (
	quietPolicy   = lab.DefaultDeny(lab.Allow(quietName))
	proxiedPolicy = `{"allow_out":["*.test"]}`
)

// pod is a lab whose daemon runs in a container, with one quiet sandbox.
//
// One goroutine samples the container's memory until the test ends.
type pod struct {
	*lab.Lab
	t         *testing.T
	container *lab.Container
	seed      *lab.CA
	quiet     *lab.Sandbox

	mu     sync.Mutex // guards the fields below
	peak   lab.Usage
	inputs map[*lab.Sandbox]string // of the bindings that the daemon has accepted
}

// skipIfShort leaves a test out of the emulated guest's run, where it would take minutes.
func skipIfShort(t *testing.T) {
	t.Helper()
	if testing.Short() {
		t.Skip("too slow for -short")
	}
}

// newPod does not start the daemon.
func newPod(t *testing.T, limits lab.Limits) *pod {
	t.Helper()
	l := lab.New(t, lab.SlotRange("172.30.0.0/20"))
	p := &pod{Lab: l, t: t, container: l.Contain(limits), inputs: map[*lab.Sandbox]string{}}
	p.seed = l.Intercept()
	l.World.Zone.Add("*.test", lab.Web)
	l.ConfigMap.Publish(baseRules())
	serveLargeAnswers(l)
	serveDownloads(l)
	l.Egress.Capabilities = lab.NetAdminOnly
	l.Egress.Settings["DNS_UPSTREAM"] = largeResolver
	// The resolver shares its processor with the load, and must not be given up for that.
	l.Egress.Settings["DNS_UPSTREAM_TIMEOUT"] = "20"
	p.quiet = l.Sandbox("quiet")

	var sampling sync.WaitGroup
	sampling.Go(func() { p.samplePeak(t.Context()) })
	t.Cleanup(func() {
		sampling.Wait()
		p.checkMemory()
	})
	return p
}

// startPod has no limit on processor time, which would only make a test longer.
func startPod(t *testing.T) *pod {
	t.Helper()
	p := newPod(t, lab.Limits{Memory: memoryLimit})
	p.start()
	return p
}

func (p *pod) start(settings ...lab.Settings) {
	p.t.Helper()
	p.Egress.Start(settings...)
	p.activate(p.quiet, quietPolicy)
}

func baseRules() lab.Rules { return lab.Rules{lab.DenyAlways: lab.Cluster + "\n"} }

func (p *pod) samplePeak(ctx context.Context) {
	for pause(ctx, 50*time.Millisecond) {
		usage := p.container.Usage()
		p.mu.Lock()
		if usage.Total() > p.peak.Total() {
			p.peak = usage
		}
		p.mu.Unlock()
	}
}

// checkMemory also fails for what only cgroup v2 would have killed: v1 keeps socket buffers apart.
func (p *pod) checkMemory() {
	p.t.Logf("peak: %v", p.peak)
	if kills := p.container.OOMKills(); kills > 0 {
		p.t.Errorf("the kernel killed %d processes in the container for want of memory", kills)
	} else if p.peak.Total() > memoryLimit {
		p.t.Errorf("the container held %v, which is over its limit", p.peak)
	}
}

// tryActivate reports whether the daemon took the binding. Any answer but a success or a clear refusal fails the test.
func (p *pod) tryActivate(box *lab.Sandbox, policy string) bool {
	p.t.Helper()
	if !p.accepted(box.SetBinding(policy)) || !p.accepted(box.Hook(lab.DataPlaneReady)) {
		return false
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.inputs[box] = policy
	return true
}

func (p *pod) activate(box *lab.Sandbox, policy string) *lab.Sandbox {
	p.t.Helper()
	if !p.tryActivate(box, policy) {
		p.t.Fatalf("%s was refused", box.UID)
	}
	return box
}

// sandboxes activates count sandboxes with one policy.
func (p *pod) sandboxes(count int, policy string) (boxes []*lab.Sandbox) {
	p.t.Helper()
	for n := range count {
		boxes = append(boxes, p.activate(p.Sandbox(fmt.Sprint("box", n)), policy))
	}
	return boxes
}

// accepted tells a success from a refusal for want of memory, and stops the test at any other reply.
func (p *pod) accepted(reply lab.Reply) bool {
	p.t.Helper()
	if reply.Status == http.StatusConflict && strings.Contains(reply.Body, "memory") {
		return false
	}
	if reply.Status/100 != 2 {
		p.t.Fatalf("got %v, want a success or a 409 that names the memory", reply)
	}
	return true
}

// checkServing shows that the quiet sandbox's lookups, leases and policy work.
func (p *pod) checkServing() {
	p.t.Helper()
	if !p.Egress.Running() {
		p.t.Fatalf("egress has exited")
	}
	p.Eventually("the quiet sandbox's lookup ends in time", p.quietLookupEndsInTime)
	p.quiet.Passes(lab.Web, 443)
	p.quiet.Dropped(lab.Web2, 443)
}

// quietLookupEndsInTime stops the test at a wrong answer or a refusal. A lookup that has only
// run out of time is no fault of memory: under emulation one large transaction can take that long.
func (p *pod) quietLookupEndsInTime() bool {
	p.t.Helper()
	asked := time.Now()
	answer := p.quiet.Lookup(quietName)
	if slices.Equal(answer.Addresses(), []string{lab.Web}) {
		return true
	}
	took := time.Since(asked)
	report := p.t.Fatalf
	if answer.Code() == "SERVFAIL" && took >= dns.DefaultAdmitTimeout {
		report = p.t.Logf
	}
	report("%s: got %s %v after %v, want %s", quietName, answer.Code(), answer.Addresses(), took, lab.Web)
	return false
}

// restart kills the daemon, starts it again and makes the Fastlet's replay.
// Whatever the last process had accepted, the new one must accept too.
func (p *pod) restart() {
	p.t.Helper()
	p.Egress.Kill()
	p.Egress.Start()
	// The Fastlet replays its sandboxes side by side. One after another, the last could miss the replay window.
	var replays sync.WaitGroup
	for box, input := range p.inputs {
		replays.Go(func() {
			for _, call := range []lab.Envelope{box.BindingEnvelope(&input), box.HookEnvelope(lab.DataPlaneReady)} {
				if reply := p.Act(call); reply.Status != http.StatusOK {
					p.t.Errorf("the replay of %s got %v", box.UID, reply)
				}
			}
		})
	}
	replays.Wait()
}

// checkSurvives ends most tests.
func (p *pod) checkSurvives() {
	p.t.Helper()
	p.checkServing()
	p.restart()
	p.checkServing()
}

// pause waits, and reports whether ctx is still live.
func pause(ctx context.Context, duration time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(duration):
		return true
	}
}

// inParallel calls do for 0 to count-1, all at once, and counts the calls that returned true.
func inParallel(count int, do func(n int) bool) (succeeded int) {
	results := make(chan bool)
	for n := range count {
		go func() { results <- do(n) }()
	}
	for range count {
		if <-results {
			succeeded++
		}
	}
	return succeeded
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
