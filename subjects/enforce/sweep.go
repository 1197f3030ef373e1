package enforce

import (
	"context"
	"errors"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"fastlet-egress/internal/background"
	"fastlet-egress/internal/cpu"
	"fastlet-egress/internal/policy"
	"fastlet-egress/nft"
	"fastlet-egress/subjects/state"
)

const (
	sweepPatience = 3 * time.Second // the Fastlet waits five seconds for a reply
	sweepPause    = 250 * time.Millisecond

	// After a pass, purges that nobody waits for rest this many times as long as the pass
	// took, up to sweepPause. Sandboxes that come and go then cannot keep a core busy.
	restPerPass = 9

	// A pass gives way to the CPU pacer after each flowsPerStep entries, but only for its first
	// maxPacing, since the renewal of leases depends on it.
	flowsPerStep = 256
	maxPacing    = 5 * time.Second
)

// Sweep judges again every flow that has an old generation, and returns about
// how many TCP flows were ended meanwhile. The kernel's rules already stop a
// forbidden flow, so a sweep that is slow or failing goes on in the background.
func (e *Enforcer) Sweep(ctx context.Context) (ended int) {
	before := e.sweeper.endedTCP.Load()
	if errors.Is(e.sweeper.await(ctx, e.sweeper.request()), errNotSwept) {
		e.log.Warn("conntrack is slow to sweep; carrying on in the background", zap.Duration("waited", sweepPatience))
	}
	return int(e.sweeper.endedTCP.Load() - before)
}

var errNotSwept = errors.New("the flows of the address's last tenant are still in conntrack")

func (s *sweeper) await(ctx context.Context, swept <-chan struct{}) error {
	select {
	case <-swept:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(sweepPatience):
		return errNotSwept
	}
}

// sweeper is the goroutine that edits conntrack. Enforcer.Run starts and stops it.
// A pass costs the same whatever it looks for, so each serves all who asked before it began.
type sweeper struct {
	cfg          Config
	views        state.Views
	generations  *generations
	pacer        *cpu.Pacer
	metrics      *metrics
	log          *zap.Logger
	wake         background.Wakeup
	hurry        background.Wakeup // somebody waits for the next pass
	purgeWaiters atomic.Int32      // while a start, a bind or a quarantine waits for a purge, no pass is paced
	endedTCP     atomic.Int64

	walking   sync.Mutex // guards conntrack, for a whole pass
	conntrack Conntrack

	mu          sync.Mutex                    // guards the fields below
	next        chan struct{}                 // closed when the next pass has succeeded
	purges      map[nft.Tenancy]chan struct{} // those whose every flow is to end, and the pass that will end them
	zonesIssued nft.Zone
}

func newSweeper(cfg Config, parts Parts, views state.Views, generations *generations, metrics *metrics) *sweeper {
	return &sweeper{
		cfg: cfg, views: views, generations: generations, pacer: parts.Pacer, metrics: metrics, log: parts.Log, conntrack: parts.Conntrack,
		wake: background.NewWakeup(), hurry: background.NewWakeup(), next: make(chan struct{}), purges: map[nft.Tenancy]chan struct{}{},
	}
}

// request asks for a pass without delay.
func (s *sweeper) request() (swept <-chan struct{}) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.hurry.Notify()
	s.wake.Notify()
	return s.next
}

func (s *sweeper) run(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-s.wake:
		}
		s.mu.Lock()
		this, purges := s.next, maps.Clone(s.purges)
		s.next = make(chan struct{})
		s.mu.Unlock()

		start := time.Now()
		if !s.sweepUntilDone(ctx, func(t nft.Tenancy) bool { return purges[t] != nil }) {
			return
		}
		s.mu.Lock()
		maps.DeleteFunc(s.purges, func(_ nft.Tenancy, pass chan struct{}) bool { return pass == this })
		s.mu.Unlock()
		close(this)

		select {
		case <-ctx.Done():
		case <-s.hurry:
		case <-time.After(min(restPerPass*time.Since(start), sweepPause)):
		}
	}
}

func (s *sweeper) sweepUntilDone(ctx context.Context, purge func(nft.Tenancy) bool) (done bool) {
	err := s.sweep(purge)
	if err != nil {
		s.log.Error("cannot sweep conntrack; trying again", zap.Error(err))
	}
	for err != nil && background.Sleep(ctx, sweepPause) {
		err = s.sweep(purge)
	}
	return err == nil
}

// walk makes one pass over conntrack. A large table takes more than a period's quota of CPU time.
func (s *sweeper) walk(judge func(nft.Flow) nft.FlowEdit) error {
	s.walking.Lock()
	defer s.walking.Unlock()
	pacing, cancel := context.WithTimeout(context.Background(), maxPacing)
	defer cancel()
	seen := 0
	err := s.conntrack.Sweep(func(flow nft.Flow) nft.FlowEdit {
		seen++
		if seen%flowsPerStep == 0 && s.purgeWaiters.Load() == 0 {
			_ = s.pacer.Yield(pacing) // once pacing has ended it returns at once
		}
		return judge(flow)
	})
	if err != nil {
		s.metrics.sweepFailures.Inc()
	}
	return err
}

// sweep ends the flows of the tenancies to purge, the flows of closed subjects,
// and the flows with an old generation that their subject's rules now forbid.
func (s *sweeper) sweep(purge func(nft.Tenancy) bool) error {
	v, now := s.views(), time.Now()
	return s.walk(func(flow nft.Flow) nft.FlowEdit {
		edit := s.judge(v, flow, now)
		// Without its entry, a query that we are about to answer would lose the answer.
		awaitsAnswer := flow.To.Port == policy.PortDNS && !flow.To.TCP && flow.RedirectPort != 0 && flow.Unanswered
		if !edit.End && (!purge(nft.Tenancy{Source: flow.Source, Zone: flow.Zone}) || awaitsAnswer) {
			return edit
		}
		s.metrics.flowsEnded.Inc()
		if flow.Live {
			s.endedTCP.Add(1)
		}
		if v.Pod.Sidecar && !flow.To.TCP {
			// Without its entry, the peer's next datagram would open an inbound flow, and those may be answered.
			return nft.FlowEdit{ClearGeneration: true}
		}
		return nft.FlowEdit{End: true}
	})
}

// judge gives an allowed flow the current generation. Otherwise an idle flow
// would be judged at its next packet, under whatever rules and leases hold by then.
func (s *sweeper) judge(v *state.View, flow nft.Flow, now time.Time) nft.FlowEdit {
	// A generation that is newer than the view belongs to a change that asks for a sweep of its own.
	if flow.Generation == 0 || flow.Generation == nft.OwnGeneration || s.generations.issuedAfter(v, flow.Generation) {
		return nft.FlowEdit{}
	}
	subject := v.At(flow.Source)
	if !subject.Active() {
		// On a node, other software may use the same bits of the mark.
		return nft.FlowEdit{End: s.cfg.Scope != nft.ScopeNode || v.InSlotNets(flow.Source)}
	}
	current, rules := nft.Generation(subject.Generation), v.RulesOf(subject)
	switch {
	case flow.Zone != nft.Zone(subject.Zone): // an earlier tenant's
		return nft.FlowEdit{End: true}
	case flow.Generation == current:
		return nft.FlowEdit{}
	case flow.To.TCP && flow.RedirectPort == s.cfg.ProxyPort: // a relay, which the proxy has judged
	case !rules.Flow(flow.To, subject.Book.Remembered(rules, flow.To.Addr, now)).Allowed:
		return nft.FlowEdit{End: true}
	case subject.Policy.ExactLeases() && !flow.To.TCP:
		return nft.FlowEdit{ClearGeneration: true}
	}
	return nft.FlowEdit{SetGeneration: current}
}
