package main

import (
	"context"
	"log/slog"
	"maps"
	"os"
	"os/signal"
	"slices"
	"sync"
	"syscall"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"go.uber.org/zap"
	"k8s.io/klog/v2"

	"fastlet-egress/internal/logs"
	"fastlet-egress/internal/otlp"
	"fastlet-egress/nft"
)

// attributes are what every log line and metric carries.
func (s *settings) attributes() map[string]string {
	all := map[string]string{}
	maps.Copy(all, s.Attributes)
	if s.SandboxID != "" {
		all["sandbox_id"] = s.SandboxID
	}
	return all
}

// openLog returns the daemon's logger. Call its Sync before the process exits.
func openLog(s *settings, metrics prometheus.Registerer) *zap.Logger {
	signal.Ignore(syscall.SIGPIPE) // or a reader that closes standard output would kill the process
	attributes := s.attributes()
	var fields []zap.Field
	for _, key := range slices.Sorted(maps.Keys(attributes)) {
		fields = append(fields, zap.String(key, attributes[key]))
	}
	log := logs.New(os.Stdout, s.LogLevel, metrics, fields...)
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

// runAndPushMetrics is run, with OTLP export if the environment asks for it. The last push comes
// before the parts stop, because a sidecar may still need the writer to open its way to the collector.
func (d *daemon) runAndPushMetrics(ctx context.Context) error {
	table := nft.TableName
	if d.Profile == sidecar {
		table = nft.SidecarTableName
	}
	exporter, err := otlp.Start(otlp.Config{
		Environment: otlp.Environment{Getenv: os.Getenv, Root: os.DirFS("/")}, Version: version, Table: table, Attributes: d.attributes(),
		Metrics: d.metrics, Dial: d.dial, Log: d.log,
	})
	if err != nil {
		d.log.Warn("metrics will not be pushed by OTLP", zap.Error(err))
	}
	running, stopParts := context.WithCancel(context.WithoutCancel(ctx))
	finish := sync.OnceFunc(func() {
		exporter.Close()
		stopParts()
	})
	context.AfterFunc(ctx, finish)
	defer finish()
	return d.run(running)
}
