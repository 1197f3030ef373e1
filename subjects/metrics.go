package subjects

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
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

func newMetrics(registerer prometheus.Registerer, r *Registry) *metrics {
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
			Name: "egress_lease_evictions_total", Help: "Leases and aliases that made way because their subject had its share.",
		}, []string{"kind"}),
		commitSeconds: with.NewHistogram(prometheus.HistogramOpts{
			Name: "egress_nftables_commit_duration_seconds", Help: "Time to commit one transaction.",
			Buckets: prometheus.ExponentialBuckets(0.0001, 3, 11),
		}),
	}
	for _, op := range []operation{opApply, opLease, opRemove, opDenyFirst, opReset} {
		m.failures.WithLabelValues(string(op))
	}
	m.evictions.WithLabelValues("lease")
	m.evictions.WithLabelValues("alias")

	gauge := func(name, help string, labels prometheus.Labels, value func(*subject) int) {
		with.NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help, ConstLabels: labels}, func() float64 {
			sum := 0
			for _, s := range r.view().byUID {
				sum += value(s)
			}
			return float64(sum)
		})
	}
	for _, state := range []State{Denying, Active, Quarantined} {
		gauge("egress_subjects", "Registered subjects.", prometheus.Labels{"state": string(state)}, func(s *subject) int { return oneIf(s.state() == state) })
	}
	gauge("egress_nftables_rules_count", "Rules in the policies of all active subjects.", nil, whenActive(func(s *subject) int { return s.Policy.Len() }))
	gauge("egress_leases", "Addresses in all lease books.", nil, whenActive(func(s *subject) int {
		addresses, _ := s.book.Size()
		return addresses
	}))
	with.NewGaugeFunc(prometheus.GaugeOpts{Name: "egress_subjects_degraded", Help: "Subjects denied by default because their policy could not be read."},
		func() float64 { return float64(len(r.Degraded())) })
	with.NewGaugeFunc(prometheus.GaugeOpts{Name: "egress_enforcing", Help: "1 while the kernel is known to enforce the current rules."},
		func() float64 { return float64(oneIf(r.Healthy() == nil)) })
	return m
}

func oneIf(condition bool) int {
	if condition {
		return 1
	}
	return 0
}

func whenActive(value func(*subject) int) func(*subject) int {
	return func(s *subject) int {
		if !s.active() {
			return 0
		}
		return value(s)
	}
}
