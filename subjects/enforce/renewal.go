package enforce

import (
	"context"
	"net/netip"
	"time"

	"go.uber.org/zap"

	"fastlet-egress/internal/background"
	"fastlet-egress/internal/policy"
	"fastlet-egress/nft"
	"fastlet-egress/subjects/leases"
	"fastlet-egress/subjects/state"
)

// renewLeases extends the leases that are in use, and lets the books forget those that have ended.
func (e *Enforcer) renewLeases(ctx context.Context) {
	background.Every(ctx, leases.RenewalPeriod(e.cfg.LeaseGrace), func() {
		v, seen := e.View(), time.Now()
		uses, err := e.readUses(v)
		if err != nil {
			e.log.Warn("cannot read conntrack; leases under open flows are not renewed", zap.Error(err))
			return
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
	})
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
		return nil, nil
	}
	return uses, e.ReadFlows(func(flow nft.Flow) {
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
