package main

import (
	"maps"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	dto "github.com/prometheus/client_model/go"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"fastlet-egress/subjects/api"
)

// maxScrapes bounds what anybody who can reach the metrics port can make us do.
const maxScrapes = 8

// attributes are what every log line and metric carries.
func (s *settings) attributes() map[string]string {
	all := map[string]string{}
	if maps.Copy(all, s.Attributes); s.SandboxID != "" {
		all["sandbox_id"] = s.SandboxID
	}
	return all
}

func newLogger(s *settings) *zap.Logger {
	format := zap.NewProductionEncoderConfig()
	format.EncodeTime, format.EncodeDuration = zapcore.ISO8601TimeEncoder, zapcore.StringDurationEncoder
	log := zap.New(zapcore.NewCore(zapcore.NewJSONEncoder(format), zapcore.Lock(os.Stdout), s.LogLevel))
	attributes := s.attributes()
	for _, key := range slices.Sorted(maps.Keys(attributes)) {
		log = log.With(zap.String(key, attributes[key]))
	}
	return log
}

func newMetrics() *prometheus.Registry {
	metrics := prometheus.NewRegistry()
	build := prometheus.NewGauge(prometheus.GaugeOpts{
		Name: "egress_build_info", Help: "Always 1; the label holds the version.", ConstLabels: prometheus.Labels{"version": version},
	})
	build.Set(1)
	metrics.MustRegister(build, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	return metrics
}

func metricsRoutes(metrics prometheus.Gatherer, attributes map[string]string, healthy, ready func() error) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(labelled(metrics, attributes), promhttp.HandlerOpts{
		ErrorHandling: promhttp.ContinueOnError, MaxRequestsInFlight: maxScrapes,
		DisableCompression: true, // a gzip writer takes more memory than the page
	}))
	mux.Handle("GET /healthz", api.Probe(healthy))
	mux.Handle("GET /readyz", api.Probe(ready))
	return mux
}

var notInALabel = regexp.MustCompile(`^[^A-Za-z]+|[^A-Za-z0-9_]`)

// labelled adds the attributes to each series. A label that the series has already wins.
func labelled(metrics prometheus.Gatherer, attributes map[string]string) prometheus.Gatherer {
	var extra []*dto.LabelPair
	for _, key := range slices.Sorted(maps.Keys(attributes)) {
		if name := notInALabel.ReplaceAllString(key, "_"); name != "le" && name != "quantile" && !strings.HasPrefix(name, "__") {
			extra = append(extra, &dto.LabelPair{Name: &name, Value: new(strings.ToValidUTF8(attributes[key], "?"))})
		}
	}
	return prometheus.GathererFunc(func() ([]*dto.MetricFamily, error) {
		families, err := metrics.Gather()
		for _, family := range families {
			for _, series := range family.Metric {
				for _, label := range extra {
					if !slices.ContainsFunc(series.Label, func(own *dto.LabelPair) bool { return own.GetName() == label.GetName() }) {
						series.Label = append(slices.Clip(series.Label), label)
					}
				}
			}
		}
		return families, err
	})
}
