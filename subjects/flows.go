package subjects

import (
	"context"
	"errors"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"fastlet-egress/internal/policy"
	"fastlet-egress/nft"
	"fastlet-egress/subjects/leases"
)

const (
	sweepPatience = 3 * time.Second // of the Fastlet's five
	sweepPause    = 250 * time.Millisecond
)

// sweeps gathers requests to go through conntrack. One pass costs the same
// whatever it looks for, so each serves all who asked before it began.
type sweeps struct {
	mu     sync.Mutex
	next   chan struct{}                // closed when the next pass has succeeded
	purges map[netip.Addr]chan struct{} // sources whose every flow is to end, and the pass that will see to it
	wake   wakeup

	endedTCP atomic.Int64
}

func newSweeps() sweeps {
	return sweeps{next: make(chan struct{}), purges: map[netip.Addr]chan struct{}{}, wake: newWakeup()}
}

// request asks for a pass, which judges every flow that has a stale generation.
func (s *sweeps) request() <-chan struct{} { return s.purge(netip.Addr{}) }

// purge asks for a pass that also ends all flows from source.
func (s *sweeps) purge(source netip.Addr) <-chan struct{} {
	s.mu.Lock()
	defer s.mu.Unlock()
	if source.IsValid() {
		s.purges[source] = s.next
	}
	s.wake.notify()
	return s.next
}

var errNotPurged = errors.New("the flows of the address's last tenant are still in conntrack")

// awaitPurge returns once no flow of an address's last tenant is left. The new
// tenant's policy might allow such a flow, and it would then get its packets.
func (s *sweeps) awaitPurge(ctx context.Context, source netip.Addr) error {
	s.mu.Lock()
	swept := s.purges[source]
	s.mu.Unlock()
	if swept == nil {
		return nil
	}
	select {
	case <-swept:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(sweepPatience):
		return errNotPurged
	}
}

// begin returns the sources to purge, and a function to call after success.
func (s *sweeps) begin() (sources map[netip.Addr]bool, succeeded func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	this := s.next
	s.next, sources = make(chan struct{}), map[netip.Addr]bool{}
	for source := range s.purges {
		sources[source] = true
	}
	return sources, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		for source := range sources {
			if s.purges[source] == this {
				delete(s.purges, source)
			}
		}
		close(this)
	}
}

func (r *Registry) sweepFlows(ctx context.Context) {
	renewal := time.NewTicker(leases.RenewalPeriod(r.cfg.LeaseGrace))
	defer renewal.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-r.sweeps.wake:
			r.sweepUntilDone(ctx)
		case <-renewal.C:
			r.renewLeases()
		}
	}
}

func (r *Registry) sweepUntilDone(ctx context.Context) {
	sources, succeeded := r.sweeps.begin()
	for attempt := 0; ctx.Err() == nil; attempt++ {
		err := r.sweep(func(source netip.Addr) bool { return sources[source] })
		if err == nil {
			succeeded()
			return
		}
		r.metrics.sweepFailures.Inc()
		if attempt == 0 {
			r.Log.Error("cannot sweep conntrack; trying again", zap.Error(err))
		}
		sleep(ctx, sweepPause)
	}
}

// sweep ends the flows from the given sources, those of closed subjects, and the
// stale ones that their subject's rules forbid. It stamps the other stale ones
// anew, or an idle one would be judged at its next packet, by whatever holds then.
func (r *Registry) sweep(purge func(source netip.Addr) bool) error {
	v, now := r.view(), time.Now()
	return r.Conntrack.Sweep(func(flow nft.Flow) nft.FlowEdit {
		fate := r.fateOf(v, flow, now)
		// A query that we are about to answer would lose its answer, and gains nothing by staying.
		asking := flow.To.Port == policy.PortDNS && !flow.To.TCP && flow.RedirectPort != 0 && flow.Unanswered
		if !fate.End && (!purge(flow.Source) || asking) {
			return fate
		}
		r.metrics.flowsEnded.Inc()
		if flow.Live {
			r.sweeps.endedTCP.Add(1)
		}
		if v.pod.Sidecar && !flow.To.TCP {
			// Without its entry, the peer's next datagram would open an inbound flow, and those may be answered.
			return nft.FlowEdit{ClearGeneration: true}
		}
		return nft.FlowEdit{End: true}
	})
}

func (r *Registry) fateOf(v *view, flow nft.Flow, now time.Time) nft.FlowEdit {
	// A generation that was issued after v belongs to a change with its own sweep.
	newer := uint32(flow.Generation-nft.Generation(v.issued)-1) < r.issued.Load()-v.issued
	if flow.Generation == 0 || flow.Generation == nft.OwnGeneration || newer {
		return nft.FlowEdit{}
	}
	s := v.at(flow.Source)
	switch {
	case !s.isActive():
		// On a node, other software may use the same bits of the mark.
		return nft.FlowEdit{End: r.cfg.Scope != nft.ScopeNode || v.inSlots(flow.Source)}
	case flow.Generation == s.generation:
		return nft.FlowEdit{}
	case flow.To.TCP && flow.RedirectPort == r.cfg.ProxyPort:
		return nft.FlowEdit{SetGeneration: s.generation} // a relay, which the proxy has judged
	}
	rules := v.rules(s.Policy)
	if verdict := rules.Flow(flow.To, s.book.Remembered(rules, flow.To.Addr, now)); !verdict.Allowed {
		return nft.FlowEdit{End: true}
	}
	if s.Policy.ExactLeases() && !flow.To.TCP {
		return nft.FlowEdit{ClearGeneration: true}
	}
	return nft.FlowEdit{SetGeneration: s.generation}
}
