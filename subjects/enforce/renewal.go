package enforce

import (
	"context"
	"net/netip"
	"time"

	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"fastlet-egress/internal/policy"
	"fastlet-egress/nft"
	"fastlet-egress/subjects/leases"
	"fastlet-egress/subjects/state"
)

// longestPause between two passes over conntrack is less than the 10 s for which it keeps a flow that was reset.
const longestPause = 6 * time.Second

// renewLeases is the one reader of conntrack that runs by the clock. Each pass has the
// flows' counters collected, and some passes also serve the renewal of leases.
func (e *Enforcer) renewLeases(ctx context.Context) {
	period := leases.RenewalPeriod(e.cfg.LeaseGrace)
	passesPerRenewal := (period + longestPause - 1) / longestPause
	ticks := time.NewTicker(period / passesPerRenewal)
	defer ticks.Stop()
	warn := rate.Sometimes{Interval: time.Minute}
	for pass := time.Duration(1); ; pass++ {
		select {
		case <-ctx.Done():
			return
		case <-ticks.C:
		}
		if e.View().Len() == 0 {
			continue
		}
		read := e.CollectFlows
		if pass%passesPerRenewal == 0 {
			read = e.renew
		}
		if err := read(); err != nil {
			warn.Do(func() {
				e.log.Warn("cannot read conntrack; flows are not counted, and their leases not renewed", zap.Error(err))
			})
		}
	}
}

// CollectFlows makes a pass over conntrack for the sake of its collector.
func (e *Enforcer) CollectFlows() error { return e.readFlows(func(nft.Flow) {}) }

// readFlows shows every conntrack entry to see, and changes none.
func (e *Enforcer) readFlows(see func(nft.Flow)) error {
	return e.sweeper.walk(func(flow nft.Flow) nft.FlowEdit {
		see(flow)
		return nft.FlowEdit{}
	})
}

// renew extends the leases that are in use, and lets the books forget those that have ended.
func (e *Enforcer) renew() error {
	v, seen := e.View(), time.Now()
	uses, err := e.readUses(v)
	if err != nil {
		return err
	}
	var jobs []*job
	for then, used := range uses {
		jobs = append(jobs, &job{uid: then.UID, operation: opLease, plan: func(now *state.View) (step, error) {
			s := now.StillActive(v.Public(then))
			if s == nil {
				return step{}, nil
			}
			return e.planner.leaseStep(s, s.Book.Renew(now.RulesOf(s), used, seen, time.Now())), nil
		}})
	}
	_ = e.writer.queue.do(jobs...) // the writer reports a failure, and the next period tries again
	return nil
}

// readUses returns, for each subject whose book is not empty, the addresses in the book that have flows.
func (e *Enforcer) readUses(v *state.View) (map[*state.Subject]map[netip.Addr]leases.Use, error) {
	uses := map[*state.Subject]map[netip.Addr]leases.Use{}
	for s := range v.Subjects() {
		if s.Active() && !s.Book.Empty() {
			uses[s] = map[netip.Addr]leases.Use{}
		}
	}
	if len(uses) == 0 {
		return nil, e.CollectFlows()
	}
	return uses, e.readFlows(func(flow nft.Flow) {
		if s := v.At(flow.Source); uses[s] != nil && flow.To.Port != policy.PortDNS && s.Book.Knows(flow.To.Addr) {
			use := leases.Open
			if flow.Live {
				use = leases.LiveTCP
			} else if flow.To.TCP && !flow.Unanswered {
				use = leases.ClosedTCP
			}
			uses[s][flow.To.Addr] = max(uses[s][flow.To.Addr], use)
		}
	})
}
