package main

import (
	"context"
	"net/http"
	"sync"

	"fastlet-egress/internal/events"
	"fastlet-egress/nft"
	"fastlet-egress/subjects/api/inspect"
)

func (d *daemon) openEvents() (err error) {
	if d.DropTelemetry != telemetryOff {
		d.metrics.MustRegister(nft.DropCollector{Table: d.table})
	}
	d.events, err = events.New(events.Config{SandboxID: d.SandboxID, Webhook: d.DenyWebhook, Dial: d.dial}, d.metrics, d.log)
	return err
}

func (d *daemon) operatorRoutes(mux *http.ServeMux) {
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
		tasks.Go(func() { d.registry.SampleDrops(ctx, d.table.Redirects(), d.events.Record) })
	}
	tasks.Go(func() { d.registry.WatchDials(ctx, d.events.Dialled) })
	d.events.Run(ctx)
	tasks.Wait()
}
