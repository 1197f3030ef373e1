package otlp

import (
	"strings"

	"go.opentelemetry.io/otel/attribute"
)

// instrument is how a Prometheus metric appears in OTLP.
type instrument struct {
	name, unit string

	// observed marks a counter that OpenSandbox reads from elsewhere. Its temporality is chosen apart.
	observed bool

	// integer marks a gauge whose values are whole. Counters are, unless they are observed.
	integer bool

	// lowestBound leaves out a histogram's buckets below it.
	lowestBound float64

	// ofTable adds the family and the name of our nftables table, and attributes adds more.
	ofTable    bool
	attributes []attribute.KeyValue
}

// openSandboxNames holds the metrics that OpenSandbox's egress has too, by their Prometheus names.
var openSandboxNames = map[string]instrument{
	"egress_policy_denied_total":        {name: "egress.policy.denied_total"},
	"egress_dns_query_duration_seconds": {name: "egress.dns.query.duration", unit: "s", lowestBound: 0.001},
	"egress_dns_query_failed_total":     {name: "egress.dns.query.failed_total"},
	"egress_dns_reply_failed_total":     {name: "egress.dns.reply.failed_total"},

	"egress_nftables_updates_count_total":  {name: "egress.nftables.updates.count"},
	"egress_nftables_updates_failed_total": {name: "egress.nftables.updates.failed_total"},
	"egress_nftables_rules_count":          {name: "egress.nftables.rules.count", unit: "{element}", integer: true},

	"egress_blocked_packets_total":     {name: "egress.blocked.packets"},
	"egress_blocked_samples_total":     {name: "egress.blocked.samples"},
	"egress_drop_telemetry_sampler_up": {name: "egress.drop_telemetry.sampler_up", integer: true},

	"egress_mitm_tls_connections_total": {
		name: "egress.mitm.tls.connections_total", attributes: []attribute.KeyValue{attribute.String("mode", "credential-bound")},
	},
	"egress_mitm_tls_registry_occupancy":         {name: "egress.mitm.tls.registry.occupancy", integer: true},
	"egress_mitm_tls_registry_configured_budget": {name: "egress.mitm.tls.registry.configured_budget", integer: true},

	// derived.go works these out at each push.
	processMemory:       {name: "egress.process.memory.usage_bytes", unit: "By", integer: true},
	processCPU:          {name: "egress.process.cpu.time", unit: "s", observed: true},
	systemMemory:        {name: "egress.system.memory.usage_bytes", unit: "By", integer: true},
	systemCPU:           {name: "egress.system.cpu.utilization", unit: "1"},
	enforcementState:    {name: "egress.nftables.enforcement.state", ofTable: true, integer: true},
	consecutiveFailures: {name: "egress.nftables.enforcement.consecutive_failures", ofTable: true, integer: true},
	drifts:              {name: "egress.nftables.enforcement.drift_total", ofTable: true},
	failedRestores:      {name: "egress.nftables.enforcement.restore_failed_total", ofTable: true},
}

// instrumentOf keeps the Prometheus name of a metric that only we have, so that the dashboard and the
// alerts also work behind a collector. The Go runtime's metrics are not pushed.
func instrumentOf(prometheusName string) (_ instrument, pushed bool) {
	if known, ok := openSandboxNames[prometheusName]; ok {
		return known, true
	}
	return instrument{name: prometheusName}, strings.HasPrefix(prometheusName, "egress_")
}
