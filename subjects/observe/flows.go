package observe

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"

	"fastlet-egress/internal/background"
	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/events"
	"fastlet-egress/internal/policy"
	"fastlet-egress/nft"
	"fastlet-egress/subjects/leases"
	"fastlet-egress/subjects/state"
)

const (
	// forgetAfter is several passes over conntrack.
	forgetAfter = 30 * time.Second

	// A closed subject is remembered for the purge that collects its last flows, which follows
	// within a second. It is not remembered for long, since its lease book may be large.
	keepClosedFor = 3 * time.Second
	maxClosed     = 1024

	// openFlowBytes is an entry of Flows.open, without its name.
	openFlowBytes       = 112
	sharedOpenFlowBytes = 4 << 20
)

// FlowParts are what Flows works with.
type FlowParts struct {
	Views     state.Views
	ProxyPort uint16
	Events    *events.Stream
	Memory    *budget.Account
	Metrics   prometheus.Registerer
	Log       *zap.Logger
}

// Flows turns the counters of conntrack entries into flow records. It is the nft.Collector of every
// pass that the enforcer makes. Connections through the proxy have meters of their own.
type Flows struct {
	parts     FlowParts
	quota     *budget.Quota // for open, in bytes
	overflows prometheus.Counter

	mu     sync.Mutex // guards the maps, and is taken before the event stream's locks
	open   map[nft.FlowID]openFlow
	closed *simplelru.LRU[nft.Tenancy, owner]
}

// openFlow is a flow that has been counted and may carry more. One that the quota has no room
// for loses no bytes, but counts as a new flow each time that it is collected.
type openFlow struct {
	uid      string
	name     policy.Name // stays, even if another name leads to the address later
	lastSeen int64       // a Unix time
	audited  bool        // an audit rule that would deny the flow has been reported
}

func (o openFlow) bytes() int { return openFlowBytes + len(o.name) }

// owner is the subject that opened a flow. The zero value is none.
type owner struct {
	uid  string
	book *leases.Book

	// These are zero while the subject is active.
	closedAt   time.Time
	generation nft.Generation
}

// NewFlows returns a collector that knows no flow yet.
func NewFlows(parts FlowParts) *Flows {
	closed, _ := simplelru.NewLRU[nft.Tenancy, owner](maxClosed, nil) // only a size below 1 is an error
	return &Flows{
		parts: parts, open: map[nft.FlowID]openFlow{}, closed: closed,
		quota: budget.NewQuota(budget.Limits{Total: sharedOpenFlowBytes, Guaranteed: 32 << 10, Account: parts.Memory, UnitCost: budget.Cost{Heap: 1}}),
		overflows: promauto.With(parts.Metrics).NewCounter(prometheus.CounterOpts{
			Name: "egress_flow_events_overflows_total", Help: "Times that flows ended faster than their last bytes could be read.",
		}),
	}
}

// Closing has to hear of each active subject before it is closed, since its last flows are collected afterwards.
func (f *Flows) Closing(s *state.Subject) {
	f.parts.Events.Open(s.UID)
	f.mu.Lock()
	defer f.mu.Unlock()
	f.closed.Add(tenancyOf(f.parts.Views(), s.Network.Addr, nft.Zone(s.Zone)), owner{s.UID, s.Book, time.Now(), nft.Generation(s.Generation)})
}

// tenancyOf returns the zero value in a sidecar, whose one subject has several addresses.
func tenancyOf(v *state.View, source netip.Addr, zone nft.Zone) nft.Tenancy {
	if v.Pod.Sidecar {
		return nft.Tenancy{}
	}
	return nft.Tenancy{Source: source, Zone: zone}
}

// ownerOf needs f.mu.
func (f *Flows) ownerOf(v *state.View, flow nft.Flow) owner {
	of := tenancyOf(v, flow.Source, flow.Zone)
	closed, _ := f.closed.Peek(of)
	s := v.At(flow.Source)
	if !s.Active() || nft.Zone(s.Zone) != of.Zone {
		return closed
	}
	// The news that a flow has ended can come after the next tenant has got the same zone.
	if closed.uid != "" && closed.uid != s.UID && flow.Generation == closed.generation {
		return closed
	}
	return owner{uid: s.UID, book: s.Book}
}

// goesStraightOut reports whether a flow leaves the pod without passing the DNS server or the proxy.
func (f *Flows) goesStraightOut(v *state.View, flow nft.Flow) bool {
	switch {
	case flow.To.Port == policy.PortDNS, flow.To.TCP && flow.RedirectPort == f.parts.ProxyPort:
		return false
	case v.Pod.Sidecar && (flow.Generation == nft.OwnGeneration || flow.Generation == 0 && !slices.Contains(v.Pod.Addrs, flow.Source)):
		return false // the daemon's own flow, or an inbound one
	}
	return !v.Pod.Local(flow.To.Addr)
}

// Wants reports whether a flow is a subject's, and has something to count.
func (f *Flows) Wants(flow nft.Flow) bool {
	v := f.parts.Views()
	if !f.goesStraightOut(v, flow) {
		return false
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	known, isOpen := f.open[flow.ID]
	if isOpen {
		known.lastSeen = time.Now().Unix()
		f.open[flow.ID] = known
	}
	isNews := flow.Sent+flow.Received > 0 || flow.Missing && !isOpen && !flow.Over
	return isNews && (isOpen || f.ownerOf(v, flow).uid != "")
}

// Collect adds a flow's counters to its subject's record.
func (f *Flows) Collect(flow nft.Flow) {
	v := f.parts.Views()
	f.mu.Lock()
	defer f.mu.Unlock()
	traffic := events.Traffic{Sent: flow.Sent, Received: flow.Received}
	from := f.ownerOf(v, flow)
	known, isOpen := f.open[flow.ID]
	if isOpen && from.uid != "" && from.uid != known.uid { // the kernel makes an ID from the ports, which a clone uses again
		f.forget(flow.ID)
		isOpen = false
	}
	if !isOpen {
		traffic.Flows, known = 1, f.begin(v, flow, from)
	}
	target := events.Target{Name: known.name, Addr: flow.To.Addr, Port: flow.To.Port, Protocol: protocolName(flow.Protocol)}
	f.parts.Events.AddTraffic(known.uid, target, traffic)
	known.audited = known.audited || f.parts.Events.AuditFlow(known.uid, target)
	switch isOver := flow.Over || !from.closedAt.IsZero(); {
	case isOver && isOpen:
		f.forget(flow.ID)
	case isOver:
	case isOpen || f.quota.Take(known.uid, known.bytes()) == nil:
		f.open[flow.ID] = known
	}
}

// begin describes a flow that is seen for the first time.
func (f *Flows) begin(v *state.View, flow nft.Flow, from owner) openFlow {
	begun := openFlow{uid: from.uid, lastSeen: time.Now().Unix()}
	if from.uid == "" {
		return begun // it has been forgotten since Wants
	}
	begun.name, _ = from.book.Name(flow.To.Addr)
	isEarlierLife := !from.closedAt.IsZero() && v.Subject(from.uid).Active()
	if !isEarlierLife && (begun.name == "" || !isLeasable(v, flow.To.Addr)) {
		dial := events.Dial{Addr: flow.To.Addr}
		if flow.To.TCP {
			dial.Port = flow.To.Port
		}
		f.parts.Events.Dialled(from.uid, dial)
	}
	return begun
}

// forget needs f.mu.
func (f *Flows) forget(id nft.FlowID) {
	f.quota.Release(f.open[id].uid, f.open[id].bytes())
	delete(f.open, id)
}

// Run forgets flows and subjects that are long gone, until ctx ends. It starts no goroutine.
func (f *Flows) Run(ctx context.Context) {
	background.Every(ctx, keepClosedFor, func() {
		now := time.Now()
		f.mu.Lock()
		defer f.mu.Unlock()
		for id, known := range f.open {
			if now.Sub(time.Unix(known.lastSeen, 0)) > forgetAfter {
				f.forget(id)
			}
		}
		for _, of := range f.closed.Keys() {
			if closed, _ := f.closed.Peek(of); now.Sub(closed.closedAt) > keepClosedFor {
				f.closed.Remove(of)
			}
		}
	})
}
