package subjects

import (
	"context"
	"net/netip"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"fastlet-egress/internal/background"
	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects/devices"
	"fastlet-egress/subjects/enforce"
	"fastlet-egress/subjects/leases"
	"fastlet-egress/subjects/state"
	"fastlet-egress/subjects/store"
)

// Config holds the registry's settings.
type Config struct {
	// PodPolicy is what a sidecar's one subject starts with.
	PodPolicy *policy.Policy

	// WatchSlotPorts says that the rules name the slot bridge's ports, so any device's change may concern them.
	WatchSlotPorts bool

	// StateDir is a folder that no snapshot may be written to.
	StateDir string

	// StateInMemory says that the store does not outlast the process.
	StateInMemory bool

	LeaseGrace time.Duration

	// ReplayWindow is how long an adopted subject is enforced without the Fastlet confirming it.
	ReplayWindow time.Duration
}

// DefaultReplayWindow is ten of the Fastlet's probes.
const DefaultReplayWindow = 10 * time.Second

// Enforcer makes the kernel match. *enforce.Enforcer is one, and describes the methods.
type Enforcer interface {
	View() *state.View
	Status() state.Status

	Adopt(*policy.Overlay, enforce.Stored) error
	Put(state.Registration) (rejudge bool, err error)
	Close(state.Registration) error
	Remove(uid string) error
	Reload(context.Context, *policy.Overlay) (rejudge []netip.Addr, err error)
	AddSlotNet(netip.Prefix) error
	UpdateTopology() error

	Sweep(context.Context) (ended int)
	Purge(*state.Subject)
	AwaitAddress(ctx context.Context, source netip.Addr) error
	AwaitPurge(ctx context.Context, source netip.Addr) error
}

// Relays are the connections that the kernel cannot judge, because only the proxy knows their names.
type Relays interface {
	// Rejudge returns once the subject's relays that the current view forbids have ended.
	Rejudge(subject netip.Addr) (ended int)

	// ResetUnread ends the subject's relays to hosts that have gained an HTTP rule, because nobody reads their requests.
	ResetUnread(subject netip.Addr) (ended int)
}

// Configs holds the named tenant configs.
type Configs interface {
	Policy(id string) (*policy.Policy, bool)
}

// Parts are what a registry works with. All but Memory are required.
type Parts struct {
	Enforcer Enforcer
	Store    *store.Store
	Vaults   VaultConfig
	Relays   Relays
	Configs  Configs

	FindDevice   func(name string) (devices.Device, error)
	WatchDevices func(ctx context.Context, changed func(devices.Change))

	// OnPolicy hears of each active subject whose policy has just come into force.
	OnPolicy func(uid string)
	// OnClosing hears of each active subject just before it is closed.
	OnClosing func(*state.Subject)
	// OnDeparture hears of each subject that leaves, before its UID can be bound again.
	OnDeparture func(uid string)

	// Memory pays for each subject what SubjectCost says of its policy, which may be nil.
	Memory      *budget.Account
	SubjectCost func(*policy.Policy) budget.Cost

	// LeaseQuota is the enforcer's.
	LeaseQuota *leases.Quota

	Metrics prometheus.Registerer
	Log     *zap.Logger
}

// Registry is the set of subjects. It is safe for concurrent use. Call Adopt once, then Run.
type Registry struct {
	cfg    Config
	parts  Parts
	locks  keyLocks
	memory *budget.MemoryQuota

	// What is known about UIDs whether or not they are registered.
	quarantined uidSet
	unstored    uidSet // whose files are out of date, because the disk refused a write or a deletion
	unreadable  uidSet // whose record could not be read at the start, and has not been replaced
}

// New returns a registry with no subjects. It touches nothing yet.
func New(cfg Config, parts Parts) *Registry {
	r := &Registry{cfg: cfg, parts: parts, memory: newPolicyQuota(parts.Memory)}
	registerMetrics(parts.Metrics, r)
	return r
}

// Run starts all the registry's goroutines, and returns once ctx has ended and they have stopped.
func (r *Registry) Run(ctx context.Context) {
	background.Run(ctx, r.watchDevices, r.pollDevices, r.parkUnreplayed, r.runMaintenance, r.deleteOrphans, r.saveBooks)
}

// Status says how well the kernel matches the subjects.
func (r *Registry) Status() state.Status { return r.parts.Enforcer.Status() }

func (r *Registry) view() *state.View { return r.parts.Enforcer.View() }
