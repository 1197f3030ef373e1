package main

import (
	"context"
	"net/http"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"fastlet-egress/internal/events"
	"fastlet-egress/nft"
	"fastlet-egress/subjects/api/inspect"
)

const (
	// dialLookPeriod is less than the 10 s for which conntrack keeps a flow that was
	// reset. A large table is read less often, to take one part in dialLookShare of the time.
	dialLookPeriod = 8 * time.Second
	dialLookShare  = 100

	samplerRetry = 5 * time.Second
)

// openEvents runs before the registry exists.
func (d *daemon) openEvents() (err error) {
	if d.DropTelemetry != telemetryOff {
		d.metrics.MustRegister(nft.DropCollector{Table: d.table})
	}
	d.events, err = events.New(events.Config{SandboxID: d.SandboxID, Webhook: d.DenyWebhook, Dial: d.dial}, d.metrics, d.log)
	return err
}

// operatorRoutes runs before the API opens, so before any subject can be rebound.
func (d *daemon) operatorRoutes(mux *http.ServeMux) {
	d.registry.OnDeparture(d.events.Forget)
	d.events.SetSubjects(d.registry)
	inspect.Routes(mux, inspect.Parts{
		Registry: d.registry, Events: d.events, Resolver: d.resolver,
		Exceptions: inspect.Exceptions{PodPorts: d.PodPorts, ExemptResolvers: d.ExemptResolvers},
	})
}

// observe runs once the rules are in force, until ctx ends. Enforcement needs
// none of it, so a failure here is logged and tried again.
func (d *daemon) observe(ctx context.Context) {
	var tasks sync.WaitGroup
	if d.DropTelemetry == telemetrySample {
		tasks.Go(func() { d.sampleDrops(ctx) })
	}
	tasks.Go(func() { d.lookForDials(ctx) })
	d.events.Run(ctx)
	tasks.Wait()
}

func (d *daemon) sampleDrops(ctx context.Context) {
	with := promauto.With(d.metrics)
	up := with.NewGauge(prometheus.GaugeOpts{Name: "egress_drop_telemetry_sampler_up", Help: "1 while samples of dropped packets are being read."})
	samples := with.NewCounterVec(prometheus.CounterOpts{Name: "egress_blocked_samples_total", Help: "Dropped packets that became events."}, []string{"reason"})
	warn, redirects := rate.Sometimes{Interval: time.Hour}, d.table.Redirects()
	for wait := time.Duration(0); pause(ctx, wait); wait = samplerRetry {
		sampler, err := nft.OpenSampler()
		if err == nil {
			up.Set(1)
			err = sampler.Run(ctx, func(sample nft.Sample) {
				// Any rule in the namespace can log to our group, with any text.
				if counter, err := samples.GetMetricWithLabelValues(string(sample.Reason)); err == nil {
					counter.Inc()
				}
				d.events.Record(d.registry.DropEvent(redirects.Undo(sample)))
			})
			up.Set(0)
		}
		if err != nil && ctx.Err() == nil {
			warn.Do(func() { d.log.Warn("dropped packets are counted, but will not show as events", zap.Error(err)) })
		}
	}
}

// lookForDials sees flows for "egress suggest" before conntrack forgets them.
func (d *daemon) lookForDials(ctx context.Context) {
	warn := rate.Sometimes{Interval: time.Hour}
	for wait := dialLookPeriod; pause(ctx, wait); {
		start := time.Now()
		if err := d.registry.NoteDials(d.events.Dialled); err != nil {
			warn.Do(func() { d.log.Warn("cannot read conntrack; suggestions will lack addresses", zap.Error(err)) })
		}
		wait = min(max(dialLookPeriod, dialLookShare*time.Since(start)), time.Minute)
	}
}

// pause reports whether ctx has lasted.
func pause(ctx context.Context, span time.Duration) bool {
	select {
	case <-ctx.Done():
	case <-time.After(span):
	}
	return ctx.Err() == nil
}
