package proxy

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

type metrics struct {
	relays                  prometheus.Gauge
	allowed, denied, failed prometheus.Counter
	turnedAway              *prometheus.CounterVec
	sent, received          prometheus.Counter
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
		"Connections reset because a limit was reached: subject or total (relays), memory or source_ports."), []string{"limit"})
	bytes := factory.NewCounterVec(opts("bytes_total",
		"Bytes relayed, as sent or received by sandboxes."), []string{"direction"})
	return metrics{
		relays:       factory.NewGauge(prometheus.GaugeOpts(opts("relays", "Open connections, those still being judged included."))),
		allowed:      connections.WithLabelValues("allowed"),
		denied:       connections.WithLabelValues("denied"),
		failed:       connections.WithLabelValues("failed"),
		turnedAway:   turnedAway,
		sent:         bytes.WithLabelValues("sent"),
		received:     bytes.WithLabelValues("received"),
		cut:          factory.NewCounter(opts("relays_cut_total", "Connections reset by a policy change, removal or rebind.")),
		acceptErrors: factory.NewCounter(opts("accept_errors_total", "Failures to accept a connection, such as for lack of file descriptors.")),
	}
}
