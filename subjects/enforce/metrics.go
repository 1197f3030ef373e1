package enforce

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"fastlet-egress/subjects/leases"
	"fastlet-egress/subjects/state"
)

// operation labels a failed commit. The values are OpenSandbox's.
type operation string

const (
	opApply     operation = "static_apply"
	opLease     operation = "dynamic_add"
	opRemove    operation = "remove"
	opDenyFirst operation = "deny_first"
	opReset     operation = "reset"
)

type metrics struct {
	commits, rebuilds, drift  prometheus.Counter
	flowsEnded, sweepFailures prometheus.Counter
	failures, evictions       *prometheus.CounterVec
	commitSeconds             prometheus.Histogram
}

func newMetrics(registerer prometheus.Registerer, status func() state.Status) *metrics {
	with := promauto.With(registerer)
	counter := func(name, help string) prometheus.Counter {
		return with.NewCounter(prometheus.CounterOpts{Name: name, Help: help})
	}
	m := &metrics{
		commits:       counter("egress_nftables_updates_count_total", "Transactions that the kernel accepted."),
		rebuilds:      counter("egress_nftables_rebuilds_total", "Times the tables were rebuilt because they were in doubt."),
		drift:         counter("egress_nftables_drift_total", "Changes that somebody else made to the tables."),
		flowsEnded:    counter("egress_flows_ended_total", "Conntrack entries deleted because a change ended their flow."),
		sweepFailures: counter("egress_conntrack_failures_total", "Passes over conntrack that failed."),
		failures: with.NewCounterVec(prometheus.CounterOpts{
			Name: "egress_nftables_updates_failed_total", Help: "Changes that the kernel refused.",
		}, []string{"operation"}),
		evictions: with.NewCounterVec(prometheus.CounterOpts{
			Name: "egress_lease_evictions_total", Help: "Leases and aliases that made way because their subject had used up its quota.",
		}, []string{"kind"}),
		commitSeconds: with.NewHistogram(prometheus.HistogramOpts{
			Name: "egress_nftables_commit_duration_seconds", Help: "Time to commit one transaction.",
			Buckets: prometheus.ExponentialBuckets(0.0001, 3, 11),
		}),
	}
	for _, op := range []operation{opApply, opLease, opRemove, opDenyFirst, opReset} {
		m.failures.WithLabelValues(string(op))
	}
	m.countEvictions(leases.Edit{})
	with.NewGaugeFunc(prometheus.GaugeOpts{Name: "egress_enforcing", Help: "1 while the kernel is known to enforce the current rules."}, func() float64 {
		if status().Level < state.Enforcing {
			return 0
		}
		return 1
	})
	return m
}

func (m *metrics) countEvictions(edit leases.Edit) {
	m.evictions.WithLabelValues("lease").Add(float64(edit.EvictedLeases))
	m.evictions.WithLabelValues("alias").Add(float64(edit.EvictedAliases))
}
