package proxy

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"fastlet-egress/internal/events"
)

type metrics struct {
	relays                  prometheus.Gauge
	allowed, denied, failed prometheus.Counter
	turnedAway              *prometheus.CounterVec
	sent, received          prometheus.Counter
	requests                *prometheus.CounterVec
	injected                prometheus.Counter
	cut, acceptErrors       prometheus.Counter
}

func newMetrics(registerer prometheus.Registerer) metrics {
	factory := promauto.With(registerer)
	opts := func(name, help string) prometheus.CounterOpts {
		return prometheus.CounterOpts{Name: "egress_proxy_" + name, Help: help}
	}
	connections := factory.NewCounterVec(opts("connections_total",
		"Decisions on connections: allowed, denied, or failed (allowed, but not resolved or reached)."), []string{"verdict"})
	turnedAway := factory.NewCounterVec(opts("turned_away_total",
		"Connections reset because a limit was reached: subject or total (relays), memory, source_ports or decrypted."), []string{"limit"})
	bytes := factory.NewCounterVec(opts("bytes_total",
		"Bytes relayed, as sent or received by sandboxes."), []string{"direction"})
	requests := factory.NewCounterVec(opts("requests_total",
		"Requests that an HTTP rule judged, that got a credential or that were refused: allowed, denied or failed."), []string{"verdict"})
	for _, verdict := range []string{"allowed", "denied", "failed"} {
		requests.WithLabelValues(verdict) // a series must exist before its first increase can be seen
	}
	return metrics{
		relays:       factory.NewGauge(prometheus.GaugeOpts(opts("relays", "Open connections, those still being judged included."))),
		allowed:      connections.WithLabelValues("allowed"),
		denied:       connections.WithLabelValues("denied"),
		failed:       connections.WithLabelValues("failed"),
		turnedAway:   turnedAway,
		sent:         bytes.WithLabelValues("sent"),
		received:     bytes.WithLabelValues("received"),
		requests:     requests,
		injected:     factory.NewCounter(opts("injected_requests_total", "Requests that were answered by an origin after they got a credential.")),
		cut:          factory.NewCounter(opts("relays_cut_total", "Connections reset by a policy change, removal or rebind.")),
		acceptErrors: factory.NewCounter(opts("accept_errors_total", "Failures to accept a connection, such as for lack of file descriptors.")),
	}
}

func (m *metrics) countRequest(event events.Event) {
	verdict := "allowed"
	switch {
	case !event.Allowed:
		verdict = "denied"
	case event.Error != "":
		verdict = "failed"
	case len(event.Bindings) > 0:
		m.injected.Inc()
	}
	m.requests.WithLabelValues(verdict).Inc()
}
