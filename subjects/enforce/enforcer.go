// Package enforce makes the kernel match the view. It is the only holder of the
// nftables table, conntrack and the drift monitor, and the only publisher of views.
//
// Every change is a job for one goroutine, the writer (writer.go). A job's plan
// gets the current view and returns what it wants from the kernel. The writer
// commits the plans of all waiting jobs as one transaction, and publishes the next
// view only once the kernel has accepted it. A second goroutine, the sweeper
// (sweep.go), edits conntrack.
//
// docs/architecture.md gives the order in which locks are taken.
package enforce

import (
	"context"
	"errors"
	"net/netip"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"fastlet-egress/internal/background"
	"fastlet-egress/internal/cpu"
	"fastlet-egress/internal/policy"
	"fastlet-egress/nft"
	"fastlet-egress/subjects/devices"
	"fastlet-egress/subjects/leases"
	"fastlet-egress/subjects/state"
)

// Config holds the enforcer's settings.
type Config struct {
	// Pod is what the settings say. The enforcer adds the addresses and slot ranges.
	Pod policy.Pod

	Scope         nft.Scope
	SlotInterface string
	ProxyPort     uint16
	LeaseGrace    time.Duration

	// Resolvers are where a sidecar's own queries may always go.
	Resolvers []netip.AddrPort

	// HadTable says that the kernel had our table when the process started.
	HadTable bool
}

// Table is the ruleset. *nft.Table is one.
type Table interface {
	Has(nft.Feature) bool
	Read() (map[netip.Addr]*nft.Installed, error)
	Rebuild(*policy.Overlay, nft.Change) error
	Refilling() bool
	Refill() error
	Scan(rules, inForce *policy.Overlay, pause func()) *nft.ScannedOverlay
	StageScanned(*nft.ScannedOverlay) (*nft.StagedOverlay, error)
	Fill(*nft.StagedOverlay) error
	Commit(...nft.Change) error
}

// Conntrack is the kernel's flow table. *nft.Conntrack is one.
type Conntrack interface {
	Sweep(judge func(nft.Flow) nft.FlowEdit) error
}

// Monitor notices other programs' changes to the ruleset. *nft.Monitor is one.
type Monitor interface {
	Run(ctx context.Context, changed func(what string)) error
	Check() (missed bool, err error)
}

// Parts are what an enforcer works with. All but Pacer are required.
type Parts struct {
	Table     Table
	Conntrack Conntrack

	// OpenMonitor is called just before the first rebuild, which makes earlier changes irrelevant.
	OpenMonitor func() (Monitor, error)

	ReadNamespace func(slotInterface string) (devices.Topology, error)
	LeaseQuota    *leases.Quota
	Pacer         *cpu.Pacer
	Metrics       prometheus.Registerer
	Log           *zap.Logger
}

// Enforcer is safe for concurrent use. Call Adopt once, then Run; changes wait until Run runs.
type Enforcer struct {
	cfg         Config
	writer      *writer
	sweeper     *sweeper
	planner     *planner
	topology    *topology
	answers     pendingAnswers
	pacer       *cpu.Pacer
	scanOverlay func(rules, inForce *policy.Overlay, pause func()) *nft.ScannedOverlay
	metrics     *metrics
	log         *zap.Logger

	openMonitor func() (Monitor, error)
	monitor     Monitor // from Adopt on
}

// New returns an enforcer with no subjects. It touches nothing yet.
func New(cfg Config, parts Parts) *Enforcer {
	e := &Enforcer{cfg: cfg, log: parts.Log, openMonitor: parts.OpenMonitor, answers: pendingAnswers{groups: map[uint64]*answerGroup{}}}
	e.pacer, e.scanOverlay = parts.Pacer, parts.Table.Scan
	e.metrics = newMetrics(parts.Metrics, e.Status)
	e.planner = &planner{leaseGrace: cfg.LeaseGrace, leaseQuota: parts.LeaseQuota, metrics: e.metrics}
	e.topology = &topology{cfg: cfg, readNamespace: parts.ReadNamespace}
	e.sweeper = newSweeper(cfg, parts, e.View, &e.planner.generations, e.metrics)
	e.planner.cleanZone = e.sweeper.cleanZone
	e.planner.hasZones = cfg.Scope != nft.ScopeSidecar && parts.Table.Has(nft.FeatureZones)
	e.writer = newWriter(cfg, parts, e.sweeper, &e.planner.generations, e.metrics)
	return e
}

// Run starts all the enforcer's goroutines, and returns once ctx has ended and
// they have stopped. It leaves the kernel as it is.
func (e *Enforcer) Run(ctx context.Context) {
	background.Run(ctx, e.writer.run, e.sweeper.run, e.renewLeases, e.receiveDriftEvents, e.checkForDrift)
}

// View returns what the kernel enforces now. It never waits.
func (e *Enforcer) View() *state.View { return e.writer.current.Load() }

// Status says how well the kernel matches the view.
func (e *Enforcer) Status() state.Status {
	status := e.writer.health.status()
	if status.Level == state.Ready && e.cfg.Scope == nft.ScopeNode && !e.View().HasSlotInterface {
		return state.Status{Level: state.Enforcing, Reason: errors.New("there is no slot interface " + e.cfg.SlotInterface)}
	}
	return status
}
