package proxy

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/events"
	"fastlet-egress/internal/policy"
)

type metrics struct {
	relays                  prometheus.Gauge
	allowed, denied, failed prometheus.Counter
	turnedAway              *prometheus.CounterVec
	sent, received          prometheus.Counter
	requests                verdictCounters
	tls                     tlsDecisions
	injected                prometheus.Counter
	cut, acceptErrors       prometheus.Counter
}

type verdictCounters struct{ allowed, denied, failed prometheus.Counter }

// tlsDecisions count what became of TLS on the intercepted ports, for subjects with a vault or HTTP rules.
type tlsDecisions struct{ decrypted, atLimit, unbound, nameless, passThrough prometheus.Counter }

// newTLSDecisions uses OpenSandbox's names and labels, which its dashboards ask for.
func newTLSDecisions(factory promauto.Factory, decrypted *budget.Quota, limit int) tlsDecisions {
	const prefix = "egress_mitm_tls_"
	factory.NewGaugeFunc(prometheus.GaugeOpts{Name: prefix + "registry_occupancy", Help: "Open decrypted connections."},
		func() float64 { return float64(decrypted.InUse()) })
	factory.NewGauge(prometheus.GaugeOpts{
		Name: prefix + "registry_configured_budget", Help: "The cap on decrypted connections, or 0 if the memory budget decides.",
	}).Set(float64(limit))
	connections := factory.NewCounterVec(prometheus.CounterOpts{
		Name: prefix + "connections_total", Help: "Allowed TLS connections on the intercepted ports, of sandboxes with a vault or HTTP rules.",
	}, []string{"decision", "reason"})
	return tlsDecisions{
		decrypted:   connections.WithLabelValues("decrypt", "binding_host"),
		atLimit:     connections.WithLabelValues("deny", "registry_exhausted"),
		unbound:     connections.WithLabelValues("passthrough", "no_binding_host"),
		nameless:    connections.WithLabelValues("passthrough", "no_sni"),
		passThrough: connections.WithLabelValues("passthrough", "static_ignore"),
	}
}

// countUnread counts a relay that passes unread, if it is TLS that might have been decrypted.
func (d tlsDecisions) countUnread(rules policy.Evaluator, relay policy.Relay) {
	decrypts := rules.Vault != nil || rules.Policy.HasHTTPRules()
	if !decrypts || relay.Protocol != policy.TLS || !rules.Pod.Intercepts(relay.Destination.Port()) {
		return
	}
	switch _, listed := rules.Pod.Interception.PassThrough.MatchName(relay.Name); {
	case relay.Name == "":
		d.nameless.Inc()
	case listed:
		d.passThrough.Inc()
	default:
		d.unbound.Inc()
	}
}

func newMetrics(registerer prometheus.Registerer, decrypted *budget.Quota, maxDecrypted int) metrics {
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
	return metrics{
		relays:       factory.NewGauge(prometheus.GaugeOpts(opts("relays", "Open connections, those still being judged included."))),
		allowed:      connections.WithLabelValues("allowed"),
		denied:       connections.WithLabelValues("denied"),
		failed:       connections.WithLabelValues("failed"),
		turnedAway:   turnedAway,
		sent:         bytes.WithLabelValues("sent"),
		received:     bytes.WithLabelValues("received"),
		requests:     verdictCounters{requests.WithLabelValues("allowed"), requests.WithLabelValues("denied"), requests.WithLabelValues("failed")},
		tls:          newTLSDecisions(factory, decrypted, maxDecrypted),
		injected:     factory.NewCounter(opts("injected_requests_total", "Requests that were answered by an origin after they got a credential.")),
		cut:          factory.NewCounter(opts("relays_cut_total", "Connections reset by a policy change, removal or rebind.")),
		acceptErrors: factory.NewCounter(opts("accept_errors_total", "Failures to accept a connection, such as for lack of file descriptors.")),
	}
}

func (m *metrics) countRequest(event *events.Event) {
	verdict := m.requests.allowed
	switch {
	case !event.Allowed:
		verdict = m.requests.denied
	case event.Error != "":
		verdict = m.requests.failed
	case len(event.Bindings) > 0:
		m.injected.Inc()
	}
	verdict.Inc()
}
