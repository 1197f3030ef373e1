package operate

import (
	"encoding/json"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"

	collectorpb "go.opentelemetry.io/proto/slim/otlp/collector/metrics/v1"
	metricspb "go.opentelemetry.io/proto/slim/otlp/metrics/v1"
	"google.golang.org/protobuf/proto"

	"fastlet-egress/verify/lab"
)

const collectorPort = 4318

// collector decodes what is pushed to any of the World's addresses.
type collector struct {
	mu     sync.Mutex
	pushed map[string][]*metricspb.Metric
}

func (op operator) collectMetrics() *collector {
	c := &collector{pushed: map[string][]*metricspb.Metric{}}
	op.World.ServeOrigin(collectorPort)
	op.World.Mux.HandleFunc("POST /v1/metrics", func(_ http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(r.Body)
		if err != nil {
			return // the daemon has stopped
		}
		var request collectorpb.ExportMetricsServiceRequest
		if err := proto.Unmarshal(body, &request); err != nil {
			op.t.Errorf("a push cannot be decoded: %v", err)
			return
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		for _, metric := range request.ResourceMetrics[0].ScopeMetrics[0].Metrics {
			c.pushed[metric.Name] = append(c.pushed[metric.Name], metric)
		}
	})
	return c
}

func (c *collector) all(name string) []*metricspb.Metric {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.pushed[name]
}

// total adds up a counter's deltas.
func (c *collector) total(name string) (total int64) {
	for _, metric := range c.all(name) {
		for _, point := range metric.GetSum().GetDataPoints() {
			total += point.GetAsInt()
		}
	}
	return total
}

func TestOtherSystemsAreFed(t *testing.T) {
	op := newOperator(t)
	metrics := op.collectMetrics()
	alerts := make(chan string, 64)
	op.World.Mux.HandleFunc("POST /alerts", func(_ http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body) // the test sees a short one
		select {
		case alerts <- r.Header.Get("Authorization") + " " + string(body):
		default:
		}
	})
	op.Egress.Env = []string{"OTEL_EXPORTER_OTLP_ENDPOINT=http://" + lab.HostPort(lab.Web2, collectorPort), "OTEL_METRIC_EXPORT_INTERVAL=500"}
	op.Egress.Start(lab.Settings{
		"MITMPROXY_TRANSPARENT": "true",
		"DENY_WEBHOOK":          "http://" + lab.Web2 + "/alerts", "DENY_WEBHOOK_KINDS": "packet", "DENY_WEBHOOK_AUTH": "Bearer s3cret",
	})
	box := op.Sandbox("a").Activate(lab.DefaultDeny(lab.Allow("web.test")))
	box.Resolves("web.test", lab.Web)

	// The webhook.
	op.Eventually("a dropped packet is posted", func() bool { return box.UDP(lab.Other, lab.UDPPort) == lab.Dropped && len(alerts) > 0 })
	if got := <-alerts; !strings.HasPrefix(got, "Bearer s3cret {") || !strings.Contains(got, `"kind":"packet","address":"`+lab.Other+`"`) {
		t.Errorf("the alert is %s", got)
	}

	// OTLP. The kernel's counters outlive the process, and must not be pushed again.
	dropped := int64(op.Metric("egress_blocked_packets_total", `reason="default_deny"`))
	op.Eventually("the drops are pushed", func() bool { return metrics.total("egress.blocked.packets") >= dropped })
	op.Egress.Restart()
	op.Eventually("the sampler reads", func() bool { return op.Metric("egress_drop_telemetry_sampler_up") == 1 })
	box.NXDomain("other.test")
	op.Eventually("the denial is pushed", func() bool { return metrics.total("egress.policy.denied_total") == 1 })
	if pushed, counted := metrics.total("egress.blocked.packets"), op.Metric("egress_blocked_packets_total"); pushed >= int64(counted)+dropped {
		t.Errorf("%d dropped packets were pushed, and the kernel has counted %v", pushed, counted)
	}
	for name := range strings.FieldsSeq(`dns.query.duration dns.query.failed_total dns.reply.failed_total drop_telemetry.sampler_up blocked.samples
		nftables.updates.count nftables.updates.failed_total nftables.rules.count nftables.enforcement.state nftables.enforcement.drift_total
		process.cpu.time system.memory.usage_bytes system.cpu.utilization
		mitm.tls.connections_total mitm.tls.registry.occupancy mitm.tls.registry.configured_budget`) {
		if len(metrics.all("egress."+name)) == 0 {
			t.Fatalf("egress.%s was not pushed", name)
		}
	}
	bounds := metrics.all("egress.dns.query.duration")[0].GetHistogram().DataPoints[0].ExplicitBounds
	if !slices.Equal(bounds, []float64{0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 15, 30, 60, 120, 300, 600}) {
		t.Errorf("the bounds %v are not OpenSandbox's", bounds)
	}

	// The log. The Fastlet has not replayed the binding, so the names come from the stored record.
	var line map[string]any
	if err := json.Unmarshal([]byte(op.Egress.WaitLog("egress.denied", "other.test")), &line); err != nil || line["sandbox.name"] != "a" || line["sandbox.namespace"] != "lab" {
		t.Errorf("after a restart, a denial is logged as %v: %v", line, err)
	}
	if strings.Contains(op.Egress.FullLog(), "s3cret") {
		t.Error("the log shows the webhook's header")
	}
}

// The interval is a minute, so the sidecar first dials its collector as it stops.
func TestASidecarPushesAtExitPastItsOwnRules(t *testing.T) {
	op := newOperator(t, lab.LateBridge())
	metrics := op.collectMetrics()
	op.ConfigMap.Publish(lab.Rules{lab.DenyAlways: "10.0.0.0/8", lab.PortCap: "443"})
	op.Pod.Passes(lab.Cluster, collectorPort)
	op.Egress.Capabilities, op.Egress.Env = lab.NetAdminOnly, []string{"HOST_IP=" + lab.Cluster}
	op.Egress.Start(lab.Settings{"PROFILE": "sidecar", "RULES": lab.DefaultDeny()})
	op.Pod.NXDomain("other.test")
	op.Egress.Stop()
	if got := metrics.total("egress.policy.denied_total"); got != 1 {
		t.Errorf("%d denials were pushed", got)
	}
	op.Pod.Dropped(lab.Cluster, collectorPort)
}
