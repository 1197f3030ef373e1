package api

import (
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	dto "github.com/prometheus/client_model/go"

	"fastlet-egress/subjects/state"
)

// maxScrapes bounds what anybody who can reach the metrics port can make us do.
const maxScrapes = 8

// Metrics returns the routes of the metrics listener.
func Metrics(metrics prometheus.Gatherer, attributes map[string]string, status func() state.Status) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(labelled(metrics, attributes), promhttp.HandlerOpts{
		ErrorHandling: promhttp.ContinueOnError, MaxRequestsInFlight: maxScrapes,
		DisableCompression: true, // a gzip writer takes more memory than the page
	}))
	mux.Handle("GET /healthz", probe(status, state.Enforcing, ""))
	mux.Handle("GET /readyz", probe(status, state.Ready, ""))
	return mux
}

// probe answers a health check that asks for a level.
func probe(status func() state.Status, level state.Level, caFingerprint string) http.Handler {
	type health struct {
		Status        string `json:"status"`
		Message       string `json:"message,omitempty"`
		CAFingerprint string `json:"mitmCaFingerprint,omitempty"`
	}
	return handler(func(w http.ResponseWriter, _ *http.Request) error {
		if err := status().Require(level); err != nil {
			return reply(w, http.StatusServiceUnavailable, health{Status: "policy-unhealthy", Message: oneLine(err.Error())})
		}
		return reply(w, http.StatusOK, health{Status: "ok", CAFingerprint: caFingerprint})
	})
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
