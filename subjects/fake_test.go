package subjects_test

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects"
	"fastlet-egress/subjects/devices"
	"fastlet-egress/subjects/enforce"
	"fastlet-egress/subjects/leases"
	"fastlet-egress/subjects/state"
	"fastlet-egress/subjects/store"
	"fastlet-egress/subjects/vault"
)

// fakes stands for everything around a registry, and notes the calls that matter in their order.
// The tests on the real kernel are in package enforce.
type fakes struct {
	store.Memory
	current atomic.Pointer[state.View]

	mu        sync.Mutex // guards the fields below
	calls     []string
	failing   map[string]error // by the first word of a call
	devices   map[string]int
	adoptNone bool
}

func (f *fakes) call(verb string, object any) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.calls = append(f.calls, fmt.Sprint(verb, " ", object))
	return f.failing[verb]
}

func (f *fakes) set(change func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	change()
}

func (f *fakes) fail(verb string, err error) { f.set(func() { f.failing[verb] = err }) }

func (f *fakes) Write(name string, data []byte, durability store.Durability) error {
	if err := f.call("write", name); err != nil {
		return err
	}
	return f.Memory.Write(name, data, durability)
}

// files is fakes with the Remove of store.Files in place of the enforcer's.
type files struct{ *fakes }

func (f files) Remove(name string) error {
	if _, err := f.Read(name); err != nil {
		return nil //nolint:nilerr // removing a missing file succeeds
	}
	if err := f.call("unlink", name); err != nil {
		return err
	}
	return f.Memory.Remove(name)
}

// vaultFiles is the folder "vault" of files.
type vaultFiles struct{ files }

func (v vaultFiles) Read(name string) ([]byte, error)          { return v.files.Read("vault/" + name) }
func (v vaultFiles) Remove(name string) error                  { return v.files.Remove("vault/" + name) }
func (v vaultFiles) List(string) (map[string]time.Time, error) { return v.files.List("vault") }
func (v vaultFiles) Write(name string, data []byte, durability store.Durability) error {
	return v.files.Write("vault/"+name, data, durability)
}

func (f *fakes) View() *state.View    { return f.current.Load() }
func (f *fakes) Status() state.Status { return state.Status{Level: state.Ready} }

func (f *fakes) edit(change func(state.Draft)) {
	f.set(func() {
		next := f.View().Edit()
		change(next)
		f.current.Store(next.View)
	})
}

func (f *fakes) publish(next state.Registration) {
	f.edit(func(d state.Draft) { d.Put(&state.Subject{Registration: next, Book: leases.NewBook(time.Minute)}) })
}

func (f *fakes) Adopt(overlay *policy.Overlay, stored enforce.Stored) error {
	f.current.Store(state.NewDraft(policy.Pod{}, overlay).View)
	for _, s := range stored.Subjects {
		if !f.adoptNone {
			f.publish(s)
		}
	}
	return nil
}

func (f *fakes) Put(next state.Registration) (rejudge bool, err error) {
	if err = f.call("put", next.UID); err == nil {
		f.publish(next)
	}
	return next.DropEstablished, err
}

func (f *fakes) Close(next state.Registration) error {
	f.publish(next)
	return f.call("close", next.UID)
}

func (f *fakes) Remove(uid string) error {
	f.edit(func(d state.Draft) { d.Remove(d.Subject(uid)) })
	return f.call("remove", uid)
}

func (f *fakes) Reload(context.Context, *policy.Overlay) ([]netip.Addr, error) { return nil, nil }
func (f *fakes) AddSlotNet(netip.Prefix) error                                 { return nil }
func (f *fakes) UpdateTopology() error                                         { return nil }
func (f *fakes) Policy(string) (*policy.Policy, bool)                          { return nil, false }
func (f *fakes) Purge(s *state.Subject)                                        { _ = f.call("purge", s.Network.Addr) }

func (f *fakes) AwaitAddress(ctx context.Context, source netip.Addr) error {
	return f.AwaitPurge(ctx, source)
}

func (f *fakes) AwaitPurge(_ context.Context, source netip.Addr) error {
	return f.call("await", source)
}

func (f *fakes) Sweep(context.Context) int {
	_ = f.call("sweep", "conntrack")
	return 2
}

func (f *fakes) ResetUnread(source netip.Addr) int {
	_ = f.call("unread", source)
	return 0
}

func (f *fakes) Rejudge(source netip.Addr) int {
	_ = f.call("relays", source)
	return 1
}

func (f *fakes) findDevice(name string) (device devices.Device, _ error) {
	f.set(func() { device.Index = f.devices[name] })
	return device, nil
}

// rig is a running registry over fakes, on the clock of a synctest bubble.
type rig struct {
	*subjects.Registry
	t      *testing.T
	fakes  *fakes
	memory *budget.Account
	stop   func()
}

// subjectCost makes each rule of a policy cost 10 MiB.
func subjectCost(p *policy.Policy) budget.Cost {
	if p == nil {
		return budget.Cost{Heap: budget.KiB}
	}
	return budget.Cost{Heap: budget.KiB, Kernel: 10 * budget.MiB * budget.Bytes(p.Len())}
}

func withRig(t *testing.T, test func(*rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{t: t, fakes: &fakes{failing: map[string]error{}, devices: map[string]int{slot.HostVeth: 1}}}
		r.start()
		defer func() { r.stop() }()
		test(r)
	})
}

func (r *rig) start() {
	f := r.fakes
	r.memory = budget.New(256*budget.MiB, nil).Account(budget.Policies)
	f.current.Store(state.NewDraft(policy.Pod{}, &policy.Overlay{}).View)
	registry := subjects.New(subjects.Config{ReplayWindow: subjects.DefaultReplayWindow}, subjects.Parts{
		Enforcer: f, Store: store.New(files{f}), Relays: f, Configs: f,
		FindDevice: f.findDevice, WatchDevices: func(context.Context, func(devices.Change)) {}, // every event is lost
		Memory: r.memory, SubjectCost: subjectCost, LeaseQuota: leases.NewQuota(nil),
		Vaults:   subjects.VaultConfig{Store: vault.NewStore(vaultFiles{files{f}}), Dir: "/vault", CheckCA: func() error { return nil }},
		OnPolicy: func(string) {}, OnDeparture: func(string) {},
		OnClosing: func(*state.Subject) {}, Metrics: prometheus.NewRegistry(), Log: zap.NewNop(),
	})
	r.Registry = registry
	r.must(r.Adopt(&policy.Overlay{}))
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { registry.Run(ctx) })
	r.stop = func() {
		cancel()
		running.Wait()
	}
	synctest.Wait()
}

func (r *rig) restart() {
	r.stop()
	r.start()
}

// pass lets time go by, and the registry do all that is then due.
func (r *rig) pass(span time.Duration) {
	time.Sleep(span)
	synctest.Wait()
}

func (r *rig) must(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

func (r *rig) expect(holds bool, what string) {
	r.t.Helper()
	if !holds {
		r.t.Fatalf("not so: %s", what)
	}
}

// expectCalls checks which calls an action makes, and returns its error.
func (r *rig) expectCalls(action func() error, want ...string) error {
	r.t.Helper()
	r.fakes.set(func() { r.fakes.calls = nil })
	err := action()
	r.fakes.set(func() {
		if !slices.Equal(r.fakes.calls, want) {
			r.t.Errorf("the calls are %q, want %q", r.fakes.calls, want)
		}
	})
	return err
}

var (
	slot  = state.Network{Addr: netip.MustParseAddr("172.30.0.2"), HostVeth: "fh2"}
	fence = state.Fence{Incarnation: "first", Attachment: "first"}
)

const wide = `{"defaultAction":"allow"}`

func (r *rig) bind(uid, input string) error {
	_, err := r.Bind(r.t.Context(), subjects.Binding{UID: uid, Fence: fence, Network: slot, Input: &input})
	return err
}

func (r *rig) create(uid string) {
	r.t.Helper()
	r.must(r.bind(uid, wide))
	r.must(r.Activate(r.t.Context(), uid, fence))
}

func (r *rig) lockDown(uid string, dropEstablished bool) (subjects.Revision, error) {
	now, _, err := r.Replace(r.t.Context(), subjects.Target{UID: uid}, subjects.Replacement{Policy: policy.DenyAll, DropEstablished: dropEstablished})
	return now, err
}

func (r *rig) subject(uid string) *state.Subject { return r.fakes.View().Subject(uid) }

func (r *rig) stored(name string) bool {
	_, err := r.fakes.Read(name)
	return err == nil
}
