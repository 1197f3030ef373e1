package enforce_test

import (
	"context"
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/goleak"
	"go.uber.org/zap"

	"fastlet-egress/internal/background"
	"fastlet-egress/internal/policy"
	"fastlet-egress/nft"
	"fastlet-egress/subjects"
	"fastlet-egress/subjects/devices"
	"fastlet-egress/subjects/enforce"
	"fastlet-egress/subjects/leases"
	"fastlet-egress/subjects/state"
	"fastlet-egress/subjects/store"
	"fastlet-egress/subjects/vault"
	"fastlet-egress/verify/isolate"
	"fastlet-egress/verify/lab"
)

func TestMain(m *testing.M) {
	if err := isolate.Enter(); err != nil {
		isolate.RunTests(m, err)
	}
	goleak.VerifyTestMain(m)
}

const maxFlows = 1024

// rig is a registry and its enforcer over the real kernel of a lab's pod, with faults in between.
// Its goroutines are not in the pod, so to the registry no slot has a device yet.
type rig struct {
	*lab.Lab
	*subjects.Registry
	subjects.Lookups
	enforcer *enforce.Enforcer
	t        *testing.T

	without []nft.Feature
	faults  faults
	disk    store.Files // without the faults
	table   *nft.Table
	stop    func()
}

func newRig(t *testing.T, without ...nft.Feature) *rig {
	t.Helper()
	t.Parallel()
	r := &rig{Lab: lab.New(t), t: t, without: without}
	var err error
	r.disk, err = store.OpenDisk(r.Egress.StateDir)
	r.must(err)
	r.start()
	return r
}

func (r *rig) start() {
	r.t.Helper()
	var conntrack *nft.Conntrack
	var monitor *nft.Monitor
	r.must(r.Pod.Do(func() (err error) {
		if r.table, err = nft.Open(nft.Config{SlotInterface: lab.Bridge, DNSPort: 15353, ProxyPort: 15354, MaxFlows: maxFlows, Without: r.without}); err != nil {
			return err
		}
		if conntrack, err = nft.OpenConntrack(nil); err != nil {
			return err
		}
		monitor, err = r.table.Monitor()
		return err
	}))
	table := r.table
	hadTable, err := table.EnsureClosed()
	r.must(err)
	metrics, quota := prometheus.NewRegistry(), leases.NewQuota(nil)
	enforcer := enforce.New(enforce.Config{SlotInterface: lab.Bridge, ProxyPort: 15354, LeaseGrace: time.Minute, HadTable: hadTable}, enforce.Parts{
		Table: faultyTable{table, &r.faults}, Conntrack: faultyConntrack{conntrack, &r.faults},
		OpenMonitor: func() (enforce.Monitor, error) { return monitor, nil }, ReadNamespace: devices.ReadTopology, LeaseQuota: quota, Metrics: metrics, Log: zap.NewNop(),
	})
	registry := subjects.New(subjects.Config{LeaseGrace: time.Minute, ReplayWindow: time.Hour}, subjects.Parts{
		Enforcer: enforcer, Store: store.New(faultyFiles{r.disk, &r.faults}), Relays: outside{}, Configs: outside{},
		Vaults:      subjects.VaultConfig{Store: vault.NewStore(&store.Memory{})},
		SubjectCost: nft.SubjectCost, LeaseQuota: quota,
		FindDevice: devices.Find, WatchDevices: devices.Watch, OnPolicy: func(string) {}, OnDeparture: func(string) {},
		OnClosing: func(*state.Subject) {}, Metrics: metrics, Log: zap.NewNop(),
	})
	r.enforcer, r.Registry, r.Lookups = enforcer, registry, subjects.Lookups{Enforcer: enforcer, OnDeniedName: func(string, policy.Name) {}}
	r.must(r.Adopt(&policy.Overlay{}))

	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { background.Run(ctx, enforcer.Run, registry.Run) })
	r.stop = sync.OnceFunc(func() {
		cancel()
		running.Wait()
		conntrack.Close()
		table.Close()
	})
	r.t.Cleanup(r.stop)
}

// restart takes the faults away only once the registry has stopped, so what it
// could not do before is not done on the way out either.
func (r *rig) restart() {
	r.t.Helper()
	r.stop()
	r.faults.clear()
	r.start()
}

// outside stands for the parts that these tests have no use for.
type outside struct{}

func (outside) Rejudge(netip.Addr) int               { return 0 }
func (outside) ResetUnread(netip.Addr) int           { return 0 }
func (outside) Policy(string) (*policy.Policy, bool) { return nil, false }

func (r *rig) must(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

func (r *rig) awaitHealthy() {
	r.t.Helper()
	r.Eventually("the registry is healthy", func() bool { return r.Status().Require(state.Enforcing) == nil })
}

func only(targets ...string) string {
	var rules []lab.Rule
	for _, target := range targets {
		rules = append(rules, lab.Allow(target))
	}
	return lab.DefaultDeny(rules...)
}

func fence(box *lab.Sandbox) state.Fence {
	return state.Fence{Incarnation: box.Fence.RuntimeInstanceID, Attachment: box.Fence.AttachmentID}
}

func binding(box *lab.Sandbox, input *string) subjects.Binding {
	return subjects.Binding{UID: box.UID, Fence: fence(box), Input: input, Network: state.Network{
		Addr: netip.MustParseAddr(box.IP), Gateway: netip.MustParseAddr(lab.Gateway), Net: netip.MustParsePrefix("172.30.0.0/24"), HostVeth: box.Veth,
	}}
}

func (r *rig) bind(box *lab.Sandbox, input string) error {
	_, err := r.Bind(r.t.Context(), binding(box, &input))
	return err
}

func (r *rig) activate(box *lab.Sandbox) error { return r.Activate(r.t.Context(), box.UID, fence(box)) }

func (r *rig) create(box *lab.Sandbox, input string) *lab.Sandbox {
	r.t.Helper()
	r.must(r.bind(box, input))
	r.must(r.activate(box))
	return box
}

func (r *rig) replace(box *lab.Sandbox, text string, dropEstablished bool) error {
	_, _, err := r.Replace(r.t.Context(), subjects.Target{UID: box.UID}, subjects.Replacement{Policy: policy.MustParse(text), DropEstablished: dropEstablished})
	return err
}

func (r *rig) remove(box *lab.Sandbox) error { return r.Remove(box.UID, fence(box)) }

var overlaysMade atomic.Int64

// overlay denies one target and allows another, where they are not empty.
func overlay(deny, allow string) *policy.Overlay {
	list := func(text string) policy.List {
		var builder policy.ListBuilder
		if target, err := policy.ParseTarget(text); err == nil {
			builder.Add(target, "test", 1)
		}
		return builder.List()
	}
	digest := fmt.Sprint(overlaysMade.Add(1))
	return &policy.Overlay{Deny: list(deny), Allow: list(allow), Digest: digest, LeaseDigest: digest}
}

func answer(name policy.Name, address string) policy.Resolution {
	return policy.Resolution{Name: name, Addrs: []policy.TimedAddr{{Addr: netip.MustParseAddr(address), Expires: time.Now().Add(policy.MaxTTL)}}}
}

func (r *rig) ask(box *lab.Sandbox, name policy.Name) (policy.Subject, policy.Lookup) {
	return r.Ask(netip.MustParseAddr(box.IP), name, true)
}

// resolve does what the DNS proxy does for an allowed name.
func (r *rig) resolve(box *lab.Sandbox, name policy.Name, address string) error {
	asker, lookup := r.ask(box, name)
	var err error
	if lookup.Allowed {
		lookup, err = r.Admit(r.t.Context(), asker, answer(name, address))
	}
	if err == nil && !lookup.Allowed {
		err = fmt.Errorf("%s is denied", name)
	}
	return err
}

func (r *rig) denials() uint64 {
	r.t.Helper()
	drops, err := r.table.Drops()
	r.must(err)
	return drops[nft.DropInactive] + drops[nft.DropDenyAlways] + drops[nft.DropDenySet] + drops[nft.DropDefault]
}

// reaches reports whether a new flow gets through.
func (r *rig) reaches(box *lab.Sandbox, address string) bool {
	r.t.Helper()
	return r.passed(box.CountedUDP(address, r.denials))
}

func (r *rig) carries(flow *lab.Flow) bool {
	r.t.Helper()
	return r.passed(flow.Counted(r.denials))
}

func (r *rig) passed(outcome lab.Outcome) bool {
	r.t.Helper()
	if outcome != lab.Passes && outcome != lab.Dropped {
		r.t.Fatalf("a probe neither passed nor was dropped: %s", outcome)
	}
	return outcome == lab.Passes
}

func (r *rig) expect(holds bool, what string) {
	r.t.Helper()
	if !holds {
		r.t.Fatalf("not so: %s", what)
	}
}

// flowsOf returns the generation of each conntrack entry of a sandbox, by destination.
func (r *rig) flowsOf(box *lab.Sandbox) map[string]nft.Generation {
	r.t.Helper()
	flows := map[string]nft.Generation{}
	for _, flow := range r.entriesOf(box) {
		flows[flow.To.Addr.String()] = flow.Generation
	}
	return flows
}

func (r *rig) eachFlow(see func(nft.Flow)) {
	r.t.Helper()
	r.must(r.Pod.Do(func() error {
		conntrack, err := nft.OpenConntrack(nil)
		if err != nil {
			return err
		}
		defer conntrack.Close()
		return conntrack.Sweep(func(flow nft.Flow) nft.FlowEdit {
			see(flow)
			return nft.FlowEdit{}
		})
	}))
}
