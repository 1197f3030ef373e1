package otlp

import (
	"compress/gzip"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/fstest"

	"github.com/google/go-cmp/cmp"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	collectorpb "go.opentelemetry.io/proto/slim/otlp/collector/metrics/v1"
	commonpb "go.opentelemetry.io/proto/slim/otlp/common/v1"
	metricspb "go.opentelemetry.io/proto/slim/otlp/metrics/v1"
	"go.uber.org/goleak"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"google.golang.org/protobuf/proto"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func same[T any](t *testing.T, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("(-want +got)\n%s", diff)
	}
}

// rig is a registry and a collector. Whatever the endpoint says, the exporter can reach that collector alone.
type rig struct {
	*testing.T
	registry *prometheus.Registry
	with     promauto.Factory
	server   *httptest.Server
	logs     *observer.ObservedLogs
	exporter *Exporter

	mu      sync.Mutex // guards the fields below
	status  int
	request *http.Request
	latest  *metricspb.ResourceMetrics
}

// newRig takes variables as NAME=value.
func newRig(t *testing.T, variables ...string) *rig {
	for _, pair := range os.Environ() {
		if name, _, _ := strings.Cut(pair, "="); strings.HasPrefix(name, "OTEL_") || name == "HOST_IP" {
			t.Setenv(name, "")
		}
	}
	for _, pair := range append([]string{"OTEL_EXPORTER_OTLP_ENDPOINT=http://collector.test:4318"}, variables...) {
		name, value, _ := strings.Cut(pair, "=")
		t.Setenv(name, value)
	}
	r := &rig{T: t, registry: prometheus.NewRegistry(), status: http.StatusOK}
	r.with = promauto.With(r.registry)
	r.server = httptest.NewUnstartedServer(r)
	t.Cleanup(r.server.Close)
	return r
}

func (r *rig) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	var body io.Reader = request.Body
	if request.Header.Get("Content-Encoding") == "gzip" {
		body, _ = gzip.NewReader(body) // a failure shows below
	}
	data, err := io.ReadAll(body)
	var message collectorpb.ExportMetricsServiceRequest
	if err := errors.Join(err, proto.Unmarshal(data, &message)); err != nil || len(message.ResourceMetrics) != 1 {
		r.Errorf("a push has %d resources: %v", len(message.ResourceMetrics), err)
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.request, r.latest = request, message.ResourceMetrics[0]
	w.Header().Set("Location", "/elsewhere")
	w.WriteHeader(r.status)
}

func (r *rig) start() {
	r.Helper()
	if r.server.URL == "" {
		r.server.Start()
	}
	core, logs := observer.New(zap.InfoLevel)
	exporter, err := Start(Config{
		Environment: Environment{Getenv: os.Getenv, Root: fstest.MapFS{}}, Version: "1.2.3", Table: "ours",
		Attributes: map[string]string{"pool": "a", "reason": "common"}, Metrics: r.registry, Log: zap.New(core),
		Dial: func(ctx context.Context, network, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, network, r.server.Listener.Addr().String())
		},
	})
	if err != nil {
		r.Fatal(err)
	}
	r.exporter, r.logs = exporter, logs
	r.Cleanup(exporter.Close)
}

// push makes the exporter push now, and the collector answer with a status.
func (r *rig) push(status int) {
	r.Helper()
	r.mu.Lock()
	r.status = status
	r.mu.Unlock()
	if err := r.exporter.provider.ForceFlush(r.Context()); (err == nil) != (status == http.StatusOK) {
		r.Fatalf("a push that got status %d: %v", status, err)
	}
}

// metric returns a metric of the latest push, or nil.
func (r *rig) metric(name string) *metricspb.Metric {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, scope := range r.latest.GetScopeMetrics() {
		for _, metric := range scope.Metrics {
			if metric.Name == name && scope.Scope.Name == "opensandbox/egress" {
				return metric
			}
		}
	}
	return nil
}

func (r *rig) point(name string) *metricspb.NumberDataPoint {
	r.Helper()
	metric := r.metric(name)
	points := append(metric.GetSum().GetDataPoints(), metric.GetGauge().GetDataPoints()...)
	if len(points) != 1 {
		r.Fatalf("%s has %d points", name, len(points))
	}
	return points[0]
}

func textsOf(attributes []*commonpb.KeyValue) map[string]string {
	texts := map[string]string{}
	for _, each := range attributes {
		texts[each.Key] = each.Value.GetStringValue()
	}
	return texts
}

func TestMetricsArriveUnderOpenSandboxsNames(t *testing.T) {
	r := newRig(t, "OTEL_SERVICE_NAME=other", "OTEL_RESOURCE_ATTRIBUTES=service.instance.id=pod-7")
	blocked := r.with.NewCounterVec(prometheus.CounterOpts{Name: "egress_blocked_packets_total"}, []string{"reason"})
	r.with.NewGauge(prometheus.GaugeOpts{Name: "egress_nftables_rules_count"}).Set(7)
	r.with.NewGauge(prometheus.GaugeOpts{Name: "egress_leases"}).Set(3)
	r.with.NewGauge(prometheus.GaugeOpts{Name: "egress_memory_usage_bytes"}).Set(math.NaN())
	r.with.NewGauge(prometheus.GaugeOpts{Name: "go_goroutines"})
	r.start()
	blocked.WithLabelValues("dot").Add(2)
	r.push(http.StatusOK)

	same(t, r.request.Host+r.request.URL.Path, "collector.test:4318/v1/metrics")
	same(t, textsOf(r.latest.Resource.Attributes), map[string]string{"service.name": "opensandbox-egress-1.2.3", "service.instance.id": "pod-7"})
	same(t, r.point("egress.blocked.packets").GetAsInt(), 2)
	same(t, textsOf(r.point("egress.blocked.packets").Attributes), map[string]string{"pool": "a", "reason": "dot"})
	same(t, r.point("egress.nftables.rules.count").GetAsInt(), 7)
	same(t, r.metric("egress.nftables.rules.count").Unit, "{element}")
	same(t, r.point("egress_leases").GetAsDouble(), 3)
	same(t, r.point("egress.system.memory.usage_bytes").GetAsInt() > 1<<20, true)
	for _, absent := range []string{"go_goroutines", "egress_blocked_packets_total", "egress.process.memory.usage_bytes"} {
		same(t, r.metric(absent) == nil, true)
	}
}

func TestTemporality(t *testing.T) {
	// Each counter is 10 at the start, 13 at the first push and 17 at the second.
	for preference, want := range map[string]string{
		"":           "DELTA 4, CUMULATIVE 17",
		"LowMemory":  "DELTA 4, CUMULATIVE 17",
		"delta":      "DELTA 4, DELTA 4",
		"cumulative": "CUMULATIVE 17, CUMULATIVE 17",
		"misspelt":   "CUMULATIVE 17, CUMULATIVE 17",
	} {
		t.Run(preference, func(t *testing.T) {
			r := newRig(t, "OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE="+preference)
			denied := r.with.NewCounter(prometheus.CounterOpts{Name: "egress_policy_denied_total"})
			cpu := r.with.NewCounter(prometheus.CounterOpts{Name: "process_cpu_seconds_total"})
			denied.Add(10)
			cpu.Add(10)
			r.start()
			for _, more := range []float64{3, 4} {
				denied.Add(more)
				cpu.Add(more)
				r.push(http.StatusOK)
			}
			got := fmt.Sprintf("%v %v, %v %v",
				r.metric("egress.policy.denied_total").GetSum().AggregationTemporality, r.point("egress.policy.denied_total").GetAsInt(),
				r.metric("egress.process.cpu.time").GetSum().AggregationTemporality, r.point("egress.process.cpu.time").GetAsDouble())
			same(t, strings.ReplaceAll(got, "AGGREGATION_TEMPORALITY_", ""), want)
		})
	}
}

func TestDeltasCountEverythingOnce(t *testing.T) {
	const name = "egress.blocked.packets"
	r := newRig(t)
	blocked := r.with.NewCounterVec(prometheus.CounterOpts{Name: "egress_blocked_packets_total"}, nil)
	blocked.WithLabelValues().Add(100) // left in the kernel by an earlier process
	r.start()
	blocked.WithLabelValues().Add(1)
	r.push(http.StatusOK)
	first := r.point(name)
	same(t, first.GetAsInt(), 1)

	for _, status := range []int{http.StatusInternalServerError, http.StatusTemporaryRedirect, http.StatusOK} {
		blocked.WithLabelValues().Add(2)
		r.push(status)
		same(t, r.request.URL.Path, metricsPath)
	}
	same(t, r.point(name).GetAsInt(), 6)
	same(t, r.point(name).StartTimeUnixNano, first.TimeUnixNano)

	blocked.Reset()
	blocked.WithLabelValues().Add(5)
	r.exporter.Close()
	same(t, r.point(name).GetAsInt(), 5)
}

func TestAHistogramKeepsOpenSandboxsBounds(t *testing.T) {
	r := newRig(t)
	durations := r.with.NewHistogram(prometheus.HistogramOpts{Name: "egress_dns_query_duration_seconds", Buckets: []float64{0.0005, 0.001, 1}})
	r.start()
	durations.Observe(0.5)
	r.push(http.StatusOK)
	for _, seconds := range []float64{0, 1.0 / 1024, 0.5, 4} {
		durations.Observe(seconds)
	}
	r.push(http.StatusOK)
	metric := r.metric("egress.dns.query.duration")
	point := metric.GetHistogram().DataPoints[0]
	same(t, []any{metric.Unit, point.ExplicitBounds, point.BucketCounts, point.Count, point.GetSum()},
		[]any{"s", []float64{0.001, 1}, []uint64{2, 1, 1}, uint64(4), 4.5 + 1.0/1024})
}

func TestTheStateOfEnforcement(t *testing.T) {
	r := newRig(t)
	enforcing := r.with.NewGauge(prometheus.GaugeOpts{Name: "egress_enforcing"})
	failures := r.with.NewCounterVec(prometheus.CounterOpts{Name: "egress_nftables_updates_failed_total"}, []string{"operation"})
	r.start()
	for _, step := range []struct {
		enforcing, failedRebuilds float64
		want                      []int64
	}{{0, 0, []int64{0, 0, 0}}, {1, 0, []int64{2, 0, 0}}, {0, 2, []int64{1, 2, 2}}, {0, 1, []int64{1, 3, 1}}, {1, 0, []int64{2, 0, 0}}} {
		enforcing.Set(step.enforcing)
		failures.WithLabelValues("reset").Add(step.failedRebuilds)
		failures.WithLabelValues("remove").Inc()
		r.push(http.StatusOK)
		var got []int64
		for _, name := range []string{"state", "consecutive_failures", "restore_failed_total"} {
			got = append(got, r.point("egress.nftables.enforcement."+name).GetAsInt())
		}
		same(t, got, step.want)
	}
	attributes := textsOf(r.point("egress.nftables.enforcement.state").Attributes)
	same(t, attributes["family"]+" "+attributes["table"], "inet ours")
}

func TestCertificatesHeadersAndCompression(t *testing.T) {
	file := filepath.Join(t.TempDir(), "pair.pem")
	r := newRig(t, "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT=https://127.0.0.1/push", "OTEL_EXPORTER_OTLP_PROTOCOL=grpc",
		"OTEL_EXPORTER_OTLP_HEADERS=Authorization=Bearer%20secret,secret", "OTEL_EXPORTER_OTLP_COMPRESSION=gzip",
		"OTEL_EXPORTER_OTLP_CERTIFICATE="+file, "OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE="+file, "OTEL_EXPORTER_OTLP_METRICS_CLIENT_KEY="+file)
	r.server.TLS = &tls.Config{ClientAuth: tls.RequireAnyClientCert}
	r.server.StartTLS()
	key, err := x509.MarshalPKCS8PrivateKey(r.server.TLS.Certificates[0].PrivateKey)
	pair := append(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: r.server.Certificate().Raw}), pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})...)
	if err := errors.Join(err, os.WriteFile(file, pair, 0o600)); err != nil {
		t.Fatal(err)
	}
	r.start()
	r.push(http.StatusOK)
	same(t, []string{r.request.URL.Path, r.request.Header.Get("Authorization"), r.request.Header.Get("Content-Encoding")}, []string{"/push", "Bearer secret", "gzip"})

	warnings := fmt.Sprint(r.logs.FilterLevelExact(zap.WarnLevel).All())
	if !strings.Contains(warnings, "OTEL_EXPORTER_OTLP_HEADERS") || strings.Contains(warnings, "secret") {
		t.Errorf("the warning of the invalid header: %s", warnings)
	}
}
