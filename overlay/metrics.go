package overlay

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

// The results of a reload.
const (
	resultApplied    = "applied"
	resultRefused    = "refused"    // the revision is bad
	resultUnreadable = "unreadable" // the source failed
	resultFailed     = "failed"     // a good revision could not be applied
)

type metrics struct {
	reloads                   *prometheus.CounterVec
	duration                  prometheus.Histogram
	failing, unsaved, skipped prometheus.Gauge
	entries, info             *prometheus.GaugeVec
}

func newMetrics(registerer prometheus.Registerer) *metrics {
	factory := promauto.With(registerer)
	gauge := func(name, help string) prometheus.GaugeOpts {
		return prometheus.GaugeOpts{Name: name, Help: help}
	}
	m := &metrics{
		reloads: factory.NewCounterVec(prometheus.CounterOpts{
			Name: "egress_overlay_reloads_total", Help: "Reloads of the operator's rules, by result.",
		}, []string{"result"}),
		duration: factory.NewHistogram(prometheus.HistogramOpts{
			Name: "egress_overlay_reload_duration_seconds", Help: "Time to parse, store and apply a revision.",
			Buckets: prometheus.ExponentialBuckets(0.001, 4, 9),
		}),
		failing: factory.NewGauge(gauge("egress_overlay_reload_failing", "1 while the rules in force are not the published ones.")),
		unsaved: factory.NewGauge(gauge("egress_overlay_store_failing", "1 while the rules in force cannot be stored for a restart.")),
		skipped: factory.NewGauge(gauge("egress_overlay_skipped_lines", "Bad feed lines and adblock filters left out of the rules in force.")),
		entries: factory.NewGaugeVec(gauge("egress_overlay_entries", "Entries of the rules in force, by list."), []string{"list"}),
		info:    factory.NewGaugeVec(gauge("egress_overlay_info", "Always 1; the label identifies the rules in force."), []string{"digest"}),
	}
	for _, result := range []string{resultApplied, resultRefused, resultUnreadable, resultFailed} {
		m.reloads.WithLabelValues(result)
	}
	return m
}

func (m *metrics) describe(revision Revision, report Report) {
	skipped, audited, entries := 0, 0, map[keyKind]int{}
	for _, file := range report.Files {
		skipped += file.Skipped
		if IsAudit(file.Key) {
			audited += file.Entries()
		} else {
			entries[kindOf(file.Key)] += file.Entries()
		}
	}
	m.skipped.Set(float64(skipped))
	for list, kind := range map[string]keyKind{"deny": denyKey, "feeds": feedKey, "allow": allowKey, "ports": portCapKey, "leasable": leasableKey} {
		m.entries.WithLabelValues(list).Set(float64(entries[kind]))
	}
	m.entries.WithLabelValues("audit").Set(float64(audited))
	m.info.Reset()
	m.info.WithLabelValues(revision.Overlay.Digest).Set(1)
}
