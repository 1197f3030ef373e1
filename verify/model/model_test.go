package model

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"fastlet-egress/verify/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

const (
	steps         = 40
	probesPerStep = 24 // from the subject that was operated on; its sibling sends a quarter
	maxOpenFlows  = 8

	// longestRun keeps clear of the 300 s after which leases begin to expire.
	longestRun = 4 * time.Minute
)

// seeds counts from 1, unless MODEL_SEED names the one to run.
func seeds(t *testing.T, quick, soak int) (list []uint64) {
	if text := os.Getenv("MODEL_SEED"); text != "" {
		seed, err := strconv.ParseUint(text, 10, 64)
		if err != nil {
			t.Fatalf("MODEL_SEED: %v", err)
		}
		return []uint64{seed}
	}
	if os.Getenv("SOAK") == "1" {
		quick = soak
	}
	for seed := range uint64(quick) {
		list = append(list, seed+1)
	}
	return list
}

// A seed gives both profiles the same zones, first rules and first policy, and
// they answer to the same reference.
func TestModel(t *testing.T) {
	t.Parallel()
	seen := &tally{counts: map[string]int{}}
	t.Cleanup(func() { t.Log(seen) })
	for _, seed := range seeds(t, 4, 200) {
		for _, profile := range []string{"fast-sandbox", "sidecar"} {
			t.Run(fmt.Sprint(profile, "/", seed), func(t *testing.T) {
				t.Parallel()
				newRun(t, profile, seed, seen).play()
			})
		}
	}
}

// run is one daemon and its reference.
type run struct {
	t         *testing.T
	lab       *lab.Lab
	resolvers []*lab.Resolver
	dice      *dice
	tally     *tally

	pod         *pod
	overlay     *overlay
	subjects    []*subject
	quarantined map[string]bool

	step       int
	stepBegun  time.Time
	sourcePort atomic.Uint32
	history    []string
}

func newRun(t *testing.T, profile string, seed uint64, seen *tally) *run {
	r := &run{t: t, dice: newDice(seed, 1), tally: seen, quarantined: map[string]bool{}, stepBegun: time.Now()}
	r.sourcePort.Store(20000) // above the daemon's ports and below the ephemeral ones
	r.pod, r.overlay = r.dice.pod(profile == "sidecar", seed%2 == 0), r.dice.overlay()
	layout := pick(r.dice, []lab.Option{lab.Routed(), lab.BrNetfilter(false), lab.LateBridge()})
	if r.pod.sidecar {
		layout = lab.IPv6()
	}
	r.lab = lab.New(t, layout)
	r.pod.ca = r.pod.ca && !r.pod.sidecar // a sidecar would export its CA to a folder outside the lab
	if r.pod.ca {
		r.lab.Intercept()
	}
	t.Cleanup(func() {
		for _, s := range r.subjects {
			s.forgetFlows(func(*openFlow) bool { return true })
		}
		if t.Failed() {
			t.Logf("to repeat: MODEL_SEED=%d go test ./verify/model -count=1 -run TestModel/%s\n%s", seed, profile, strings.Join(r.history, "\n"))
		}
	})
	r.note("%s", r.pod)
	r.note("overlay: %s", r.overlay)

	r.pod.zone.publish(r.lab.World.Zone)
	r.resolvers = []*lab.Resolver{r.lab.World.Resolver, r.lab.World.Resolver2}
	for _, server := range tenantServers {
		r.resolvers = append(r.resolvers, r.lab.World.AddResolver(server.String(), r.pod.tenantZone.publish(new(lab.Zone))))
	}
	r.lab.ConfigMap.Publish(r.overlay.files())
	r.lab.Egress.Start(r.settings(profile))

	if r.pod.sidecar {
		r.subjects = []*subject{{run: r, host: r.lab.Pod, uid: "pod", bound: true, ready: true, policy: denyAll}}
		r.subjects[0].put()
		return r
	}
	for _, uid := range []string{"a", "b"} {
		box := r.lab.Sandbox(uid)
		r.subjects = append(r.subjects, &subject{run: r, host: box.Host, box: box, uid: uid})
	}
	for _, s := range r.subjects {
		// On a bridge, asking for the sibling's MAC would fail by itself, seconds later.
		s.host.MustRun("ip", "route", "add", r.sibling(s).box.IP, "via", lab.Gateway)
	}
	r.subjects[0].bindAnew("a")
	return r
}

func (r *run) settings(profile string) lab.Settings {
	settings := lab.Settings{"PROFILE": profile, "METRICS_ADDR": ":18081", "DNS_UPSTREAM_TIMEOUT": "10"}
	if r.pod.proxy {
		settings["MODE"] = "dns+nft+proxy"
	}
	if r.pod.sidecar {
		settings["POLICY_FILE"] = filepath.Join(r.lab.Dir, "policy.json")
	}
	if len(r.pod.doh) > 0 {
		settings["BLOCK_DOH_443"], settings["DOH_BLOCKLIST"] = "true", string(r.pod.doh[0]+","+r.pod.doh[1])
	}
	return settings
}

func (r *run) note(format string, args ...any) {
	r.history = append(r.history, fmt.Sprintf("%3d %s", r.step, fmt.Sprintf(format, args...)))
}

func (r *run) play() {
	begun := time.Now()
	for r.step = 1; r.step <= steps && !r.t.Failed(); r.step++ {
		if r.stepBegun = time.Now(); time.Since(begun) > longestRun {
			r.t.Logf("stopped at step %d: this machine is too slow for more", r.step)
			return
		}
		s := pick(r.dice, r.subjects)
		r.operate(s)
		// Half the changes are probed as they left the leases, and half after more lookups.
		if r.dice.oneIn(2) {
			s.lookUp(r.dice.name())
			s.lookUp(r.dice.name())
		}
		r.check(s)
	}
}

// destinations favours the addresses that a subject has looked up, and has it try its neighbours.
func (r *run) destinations(s *subject) []netip.Addr {
	addrs := slices.Repeat(hosts4, 2)
	if r.pod.sidecar {
		addrs = slices.Concat(addrs, hosts6, hosts6)
	} else {
		addrs = append(addrs, netip.MustParseAddr(pick(r.dice, []string{lab.Gateway, lab.PodAddress, r.sibling(s).box.IP})))
	}
	for _, c := range s.maybe[max(0, len(s.maybe)-12):] {
		if c.addr.IsValid() {
			addrs = append(addrs, c.addr)
		}
	}
	return addrs
}

func (r *run) sibling(s *subject) *subject { return r.subjects[1-slices.Index(r.subjects, s)] }

// check probes new and open flows of every subject.
func (r *run) check(operated *subject) {
	var trials []*trial
	for _, s := range r.subjects {
		flows, addrs := make([]flow, probesPerStep), r.destinations(s)
		if s != operated || !s.active() {
			flows = flows[:probesPerStep/4]
		}
		for i := range flows {
			flows[i] = r.dice.flow(addrs)
			trials = append(trials, &trial{subject: s, flow: flows[i]})
		}
		oldest := slices.Clone(s.flows[:max(0, len(s.flows)-maxOpenFlows)])
		s.forgetFlows(func(f *openFlow) bool { return !f.ended && slices.Contains(oldest, f) })
		for _, f := range s.flows {
			trials = append(trials, &trial{subject: s, flow: f.flow, open: f})
		}
		if s.active() {
			if err := errors.Join(checkCompiled(s.reference(), s.sure, flows), checkProxyTakesNothing(s.reference(), s.sure, flows, r.tally)); err != nil {
				r.t.Fatalf("%s: %v", s.uid, err)
			}
		}
	}
	trials = slices.DeleteFunc(trials, func(t *trial) bool {
		want, certain := t.expect()
		if t.want = want; !certain {
			r.tally.add("left open")
			r.settle(t)
		}
		return !certain
	})
	r.runTrials(trials)
	for _, t := range trials {
		r.judge(t)
		r.settle(t)
	}
}

func (t *trial) expect() (v verdict, certain bool) {
	if t.open != nil {
		return t.subject.expectOpen(t.open)
	}
	return t.subject.expect(t.flow)
}

func (r *run) judge(t *trial) {
	kind := "new"
	if t.open != nil {
		kind = "open"
	}
	switch _, stillCertain := t.expect(); {
	case t.agrees():
		r.tally.add("%s flow %s by %s", kind, t.want.outcome, t.want.by)
	case !stillCertain || t.spokeLate():
		r.tally.add("left open")
	case t.open != nil:
		r.t.Errorf("step %d: %s: %s, open since step %d: %s, want %s", r.step, t.subject.uid, t.flow, t.open.openedAt, t.got, t.want)
	case t.got == lab.Passes:
		r.t.Errorf("step %d: %s: %s: passes to %s, want %s", r.step, t.subject.uid, t.flow, t.peer, t.want)
	default:
		r.t.Errorf("step %d: %s: %s: %s, want %s", r.step, t.subject.uid, t.flow, t.got, t.want)
	}
}

// settle closes a trial's flow, or keeps it open for the next steps.
func (r *run) settle(t *trial) {
	s, passed := t.subject, t.got == lab.Passes && t.agrees()
	switch {
	case t.open != nil:
		if !passed || t.open.ended {
			s.forgetFlows(func(f *openFlow) bool { return f == t.open })
		}
	case t.probe == nil:
	case !passed || t.spokeLate() || t.name != "" && !t.web() || s.hasFlowLike(t):
		t.Close()
	default:
		s.flows = append(s.flows, &openFlow{probe: t.probe, openedAt: r.step, relay: t.tcp && s.reference().proxied(), read: s.mayRead(t.flow), was: t.want})
	}
}

// hasFlowLike keeps the open flows varied, by how they came to be allowed.
func (s *subject) hasFlowLike(t *trial) bool {
	return slices.ContainsFunc(s.flows, func(f *openFlow) bool {
		return f.was.by == t.want.by && f.tcp == t.tcp && (f.openedAt > s.run.step-3 || !f.tcp)
	})
}

// tally counts what was compared, to show what a run has covered.
type tally struct {
	mu     sync.Mutex
	counts map[string]int
}

func (t *tally) add(format string, args ...any) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.counts[fmt.Sprintf(format, args...)]++
}

func (t *tally) String() (text string) {
	for _, what := range slices.Sorted(maps.Keys(t.counts)) {
		text += fmt.Sprintf("\n%7d %s", t.counts[what], what)
	}
	return text
}
