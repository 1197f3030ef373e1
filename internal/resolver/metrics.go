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
			Name:    "egress_dns_query_duration_seconds",
			Help:    "Time that forwarded lookups took, failover included.",
			Buckets: prometheus.ExponentialBuckets(0.00025, 2, 16),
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
