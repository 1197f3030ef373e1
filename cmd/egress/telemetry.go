package main

import (
	"log/slog"
	"maps"
	"os"
	"os/signal"
	"slices"
	"syscall"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"go.uber.org/zap"
	"k8s.io/klog/v2"

	"fastlet-egress/internal/logs"
)

// attributes are what every log line and metric carries.
func (s *settings) attributes() map[string]string {
	all := map[string]string{}
	if maps.Copy(all, s.Attributes); s.SandboxID != "" {
		all["sandbox_id"] = s.SandboxID
	}
	return all
}

// openLog returns the daemon's logger. Call its Sync before the process exits.
func openLog(s *settings, metrics prometheus.Registerer) *zap.Logger {
	signal.Ignore(syscall.SIGPIPE) // or a reader that closes standard output would kill the process
	log := logs.New(os.Stdout, s.LogLevel, metrics)
	attributes := s.attributes()
	for _, key := range slices.Sorted(maps.Keys(attributes)) {
		log = log.With(zap.String(key, attributes[key]))
	}
	// net/http and client-go would write to standard error, and wait for its reader.
	zap.RedirectStdLog(log)
	klog.SetSlogLogger(slog.Default()) // which writes to the standard logger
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
