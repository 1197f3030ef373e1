// Package otlp pushes the metrics of a Prometheus registry to an OpenTelemetry collector, under the names
// that OpenSandbox's egress uses. The registry stays the only place that counts: it is read at each push.
package otlp

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/go-logr/logr/funcr"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/exporters/otlp/otlpmetric/otlpmetrichttp"
	"go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/resource"
	"go.uber.org/zap"
	"golang.org/x/time/rate"
)

const (
	// lastPushTimeout is how long a dead collector can delay the end of the process.
	lastPushTimeout = 2 * time.Second

	maxReplyBytes = 64 << 10
	maxErrorBytes = 512 // an error quotes the collector's reply

	// idleTimeout is longer than the default interval, so that one connection serves all pushes.
	idleTimeout = 90 * time.Second
)

// Config holds what an Exporter needs.
type Config struct {
	Environment Environment
	Version     string            // of the program
	Table       string            // the name of our nftables table
	Attributes  map[string]string // added to every data point

	Metrics *prometheus.Registry
	Dial    func(ctx context.Context, network, address string) (net.Conn, error)
	Log     *zap.Logger
}

// Exporter pushes metrics from one goroutine, which Start starts and Close ends. A nil Exporter pushes nothing.
type Exporter struct {
	provider  *metric.MeterProvider
	transport *http.Transport
	log       *zap.Logger
}

// Start returns nil if the environment asks for no export. Deltas count from this
// call, so that the kernel's drop counters, which outlive a process, are not sent twice.
func Start(cfg Config) (*Exporter, error) {
	outcomes := promauto.With(cfg.Metrics).NewCounterVec(prometheus.CounterOpts{
		Name: "egress_otlp_requests_total", Help: "Requests to the OpenTelemetry collector, by how they ended.",
	}, []string{"outcome"})
	delivered, failed := outcomes.WithLabelValues("delivered"), outcomes.WithLabelValues("failed")

	endpoint, err := cfg.Environment.endpoint()
	if endpoint == nil {
		return nil, err
	}
	tlsConfig, err := cfg.Environment.tlsConfig()
	if err != nil {
		return nil, err
	}
	redirectSDKMessages(cfg.Log)

	source := newProducer(cfg)
	transport := &http.Transport{DialContext: cfg.Dial, TLSClientConfig: tlsConfig, ForceAttemptHTTP2: true, IdleConnTimeout: idleTimeout}
	client := &http.Client{
		Timeout: cfg.Environment.timeout(),
		// A redirect would take the headers, and a sidecar's exemption from the rules, to another host.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		Transport: roundTripper(func(request *http.Request) (*http.Response, error) {
			reply, err := transport.RoundTrip(request)
			if err == nil && reply.StatusCode < http.StatusMultipleChoices {
				source.confirm()
				delivered.Inc()
			} else {
				failed.Inc()
			}
			return reply, err
		}),
	}
	sender, err := otlpmetrichttp.New(context.Background(),
		otlpmetrichttp.WithEndpointURL(endpoint.String()), otlpmetrichttp.WithHTTPClient(client), otlpmetrichttp.WithMaxResponseSize(maxReplyBytes))
	if err != nil {
		return nil, err
	}
	reader := metric.NewPeriodicReader(sender, metric.WithProducer(source))
	provider := metric.NewMeterProvider(metric.WithReader(reader), metric.WithResource(describeService(cfg.Version)))
	cfg.Log.Info("pushing metrics by OTLP", zap.String("collector", endpoint.Host))
	return &Exporter{provider: provider, transport: transport, log: cfg.Log}, nil
}

// Close pushes one last time.
func (e *Exporter) Close() {
	if e == nil {
		return
	}
	defer e.transport.CloseIdleConnections()
	ctx, cancel := context.WithTimeout(context.Background(), lastPushTimeout)
	// Shutdown alone would abort a push that the collector may already have counted, and send its deltas again.
	if err := e.provider.ForceFlush(ctx); err != nil {
		e.log.Warn("the last metrics were not pushed by OTLP", shortError(err))
	}
	cancel()
	_ = e.provider.Shutdown(ctx) // with an ended context it pushes nothing, and says so
}

type roundTripper func(*http.Request) (*http.Response, error)

func (f roundTripper) RoundTrip(request *http.Request) (*http.Response, error) { return f(request) }

// describeService names the pod as the instance, since a collector would otherwise
// take the series of all pods for one. OTEL_RESOURCE_ATTRIBUTES may name another instance.
func describeService(version string) *resource.Resource {
	const instance = "service.instance.id"
	attributes := []attribute.KeyValue{attribute.String("service.name", "opensandbox-egress-"+version)}
	if pod, err := os.Hostname(); err == nil && !resource.Environment().Set().HasValue(instance) {
		attributes = append(attributes, attribute.String(instance, pod))
	}
	return resource.NewSchemaless(attributes...)
}

// redirectSDKMessages sets the SDK's process-wide hooks. By default it writes to standard error, and waits for the reader.
func redirectSDKMessages(log *zap.Logger) {
	const warnings = 1 // the SDK's verbosity for them
	otel.SetLogger(funcr.New(func(_, message string) {
		log.Warn("the OpenTelemetry SDK warns", zap.String("warning", message))
	}, funcr.Options{Verbosity: warnings}))

	warn := &rate.Sometimes{Interval: 10 * time.Minute}
	otel.SetErrorHandler(otel.ErrorHandlerFunc(func(err error) {
		warn.Do(func() { log.Warn("metrics cannot be pushed by OTLP", shortError(err)) })
	}))
}

func shortError(err error) zap.Field {
	return zap.String("error", strings.ToValidUTF8(fmt.Sprintf("%.*s", maxErrorBytes, err), "?"))
}
