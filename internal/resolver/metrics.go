package resolver

import (
	"errors"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

type metrics struct {
	hits, misses prometheus.Counter
	duration     prometheus.Histogram

	failedUpstream, failedEmpty, failedRcode prometheus.Counter
}

func newMetrics(reg prometheus.Registerer, cache *cache, configured upstreams) *metrics {
	with := promauto.With(reg)
	with.NewGaugeFunc(prometheus.GaugeOpts{Name: "egress_dns_cache_entries", Help: "Answers in the DNS cache."}, func() float64 {
		entries, _ := cache.usage()
		return float64(entries)
	})
	with.NewGaugeFunc(prometheus.GaugeOpts{Name: "egress_dns_cache_bytes", Help: "Estimated memory of the DNS cache."}, func() float64 {
		_, bytes := cache.usage()
		return float64(bytes)
	})
	for _, server := range configured {
		with.NewGaugeFunc(prometheus.GaugeOpts{
			Name:        "egress_dns_upstream_up",
			Help:        "0 if this configured resolver did not reply to its last probe, else 1.",
			ConstLabels: prometheus.Labels{"upstream": server.addr.String()},
		}, func() float64 {
			if server.silent.Load() {
				return 0
			}
			return 1
		})
	}
	failed := with.NewCounterVec(prometheus.CounterOpts{
		Name: "egress_dns_query_failed_total", Help: "Forwarded lookups that no resolver answered.",
	}, []string{"reason"})
	return &metrics{
		hits:   with.NewCounter(prometheus.CounterOpts{Name: "egress_dns_cache_hits_total", Help: "Lookups answered from the cache."}),
		misses: with.NewCounter(prometheus.CounterOpts{Name: "egress_dns_cache_misses_total", Help: "Lookups that waited for a resolver."}),
		duration: with.NewHistogram(prometheus.HistogramOpts{
			Name: "egress_dns_query_duration_seconds",
			Help: "Time that forwarded lookups took, failover included.",
			// From 0.001 on, these are OpenSandbox's bounds, which the OTLP export has to keep.
			Buckets: []float64{0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 15, 30, 60, 120, 300, 600},
		}),
		failedUpstream: failed.WithLabelValues("upstream_error"),
		failedEmpty:    failed.WithLabelValues("empty_response"),
		failedRcode:    failed.WithLabelValues("rcode"),
	}
}

func (m *metrics) observe(took time.Duration, err error) {
	m.duration.Observe(took.Seconds())
	switch {
	case err == nil:
	case errors.Is(err, errRcode):
		m.failedRcode.Inc()
	case errors.Is(err, errNoReply):
		m.failedEmpty.Inc()
	default:
		m.failedUpstream.Inc()
	}
}
