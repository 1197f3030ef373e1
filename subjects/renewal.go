package subjects

import (
	"net/netip"
	"time"

	"go.uber.org/zap"

	"fastlet-egress/internal/policy"
	"fastlet-egress/nft"
	"fastlet-egress/subjects/leases"
)

// renewLeases extends the leases that are in use, and lets the books forget the rest in time.
func (r *Registry) renewLeases() {
	v, seen := r.view(), time.Now()
	uses := map[*subject]map[netip.Addr]leases.Use{}
	for _, s := range v.byUID {
		if s.active() {
			if addresses, aliases := s.book.Size(); addresses+aliases > 0 {
				uses[s] = map[netip.Addr]leases.Use{}
			}
		}
	}
	if len(uses) == 0 {
		return
	}
	err := r.Conntrack.Sweep(func(flow nft.Flow) nft.FlowEdit {
		if s := v.at(flow.Source); uses[s] != nil && flow.To.Port != policy.PortDNS && s.book.Knows(flow.To.Addr) {
			use := leases.Open
			if flow.Live {
				use = leases.LiveTCP
			}
			uses[s][flow.To.Addr] = max(uses[s][flow.To.Addr], use)
		}
		return nft.FlowEdit{}
	})
	if err != nil {
		r.metrics.sweepFailures.Inc()
		r.Log.Warn("cannot read conntrack; leases under open flows are not renewed", zap.Error(err))
		return
	}

	var jobs []*job
	for then, used := range uses {
		jobs = append(jobs, &job{uid: then.uid, operation: opLease, plan: func(now *view) (step, error) {
			s := now.same(v.public(then))
			if s == nil {
				return step{}, nil
			}
			edit := s.book.Renew(now.rules(s.Policy), used, seen, time.Now())
			return step{change: s.leaseChange(edit), after: edit.Apply}, nil
		}})
	}
	_ = r.do(jobs...) // the writer reports a failure, and the next period tries again
}
