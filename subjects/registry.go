package subjects

import (
	"context"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"fastlet-egress/internal/policy"
	"fastlet-egress/nft"
	"fastlet-egress/subjects/store"
)

// Config holds the registry's settings.
type Config struct {
	// Pod is what the settings say. The registry adds the addresses and slot ranges.
	Pod policy.Pod

	Scope         nft.Scope
	SlotInterface string
	ProxyPort     uint16
	LeaseGrace    time.Duration

	// Of a sidecar.
	PodPolicy *policy.Policy   // what its one subject starts with
	Resolvers []netip.AddrPort // trusted for good

	// StateDir is closed to snapshots.
	StateDir string

	// ReplayWindow is how long an adopted subject is enforced without the Fastlet
	// confirming it. Zero means DefaultReplayWindow.
	ReplayWindow time.Duration
}

// DefaultReplayWindow is ten of the Fastlet's probes.
const DefaultReplayWindow = 10 * time.Second

// Kernel is the ruleset. *nft.Table is one.
type Kernel interface {
	EnsureClosed() (existed bool, err error)
	Read() (map[netip.Addr]*nft.Installed, error)
	Rebuild(*policy.Overlay, nft.Change) error
	Stage(*policy.Overlay) (*nft.StagedOverlay, error)
	Fill(*nft.StagedOverlay) error
	Commit(...nft.Change) error
}

// Conntrack is the kernel's flow table. *nft.Conntrack is one.
type Conntrack interface {
	Sweep(judge func(nft.Flow) nft.FlowEdit) error
}

// Monitor notices foreign changes to the ruleset. *nft.Monitor is one.
type Monitor interface {
	Run(ctx context.Context, changed func(what string)) error
	Check() (missed bool, err error)
}

// Resolver looks up the names whose addresses a policy denies.
type Resolver interface {
	Addresses(ctx context.Context, name policy.Name, ipv6 bool) (policy.Resolution, error)
}

// Relays are the connections that the kernel cannot judge, because only the proxy knows their names.
type Relays interface {
	// Rejudge returns once the subject's relays that the current view forbids have ended.
	Rejudge(subject netip.Addr) (ended int)
}

// Configs holds the named tenant configs.
type Configs interface {
	Policy(id string) (*policy.Policy, bool)
}

// Parts are what a registry works with. All are required.
type Parts struct {
	Kernel    Kernel
	Conntrack Conntrack
	Store     *store.Store
	Resolver  Resolver
	Configs   Configs
	Metrics   prometheus.Registerer
	Log       *zap.Logger
}

// Registry is the set of subjects. Call Adopt once, then Run; changes wait until
// Run runs. Run starts all the registry's goroutines and waits for them.
type Registry struct {
	cfg Config
	Parts
	relays  Relays
	metrics *metrics

	current atomic.Pointer[view]
	locks   keyLocks
	queue   queue
	sweeps  sweeps
	blocks  blockQueue
	health  health

	issued atomic.Uint32 // generations so far; the low 16 bits are the last one

	// Of the writer.
	bindings        uint64
	leaseFailureLog *rate.Limiter
	declaredNets    []netip.Prefix

	marks   marks
	trusted trusted

	departed atomic.Pointer[func(uid string)]
}

// New returns a registry with no subjects. It touches nothing yet.
func New(cfg Config, parts Parts) *Registry {
	if cfg.ReplayWindow == 0 {
		cfg.ReplayWindow = DefaultReplayWindow
	}
	r := &Registry{cfg: cfg, Parts: parts, queue: newQueue(), sweeps: newSweeps(), blocks: newBlockQueue()}
	r.leaseFailureLog = rate.NewLimiter(1, 10)
	r.current.Store(emptyView(cfg.Pod))
	r.metrics = newMetrics(parts.Metrics, r)
	return r
}

// Run keeps the kernel in step until ctx ends, and leaves it as it is then.
func (r *Registry) Run(ctx context.Context, monitor Monitor, relays Relays) {
	r.relays = relays
	writing, stopWriting := context.WithCancel(context.WithoutCancel(ctx))
	var writer, others sync.WaitGroup
	writer.Go(func() { r.write(writing) })
	for _, task := range []func(context.Context){
		r.sweepFlows, r.watchDevices, r.lookUpBlockedNames, r.parkUnreplayed, r.keepHouse,
		func(ctx context.Context) { r.watchDrift(ctx, monitor) },
	} {
		others.Go(func() { task(ctx) })
	}
	others.Wait()
	stopWriting()
	writer.Wait()
	r.saveBooks(map[string]savedBook{})
}

func (r *Registry) view() *view { return r.current.Load() }
