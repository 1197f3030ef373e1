package main

import (
	"context"
	"net/http"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/events"
	"fastlet-egress/nft"
	"fastlet-egress/subjects/api/inspect"
	"fastlet-egress/subjects/observe"
)

func (d *daemon) openEvents() (err error) {
	if d.DropTelemetry != telemetryOff {
		d.metrics.MustRegister(nft.DropCollector{Table: d.table})
	}
	d.events, err = events.New(events.Config{SandboxID: d.SandboxID, Webhook: d.DenyWebhook, Dial: d.dial, Memory: d.memory.Account(budget.Events), Subjects: observe.Subjects{Views: d.views}}, d.metrics, d.log)
	return err
}

func (d *daemon) operatorRoutes(mux *http.ServeMux) {
	inspect.Routes(mux, inspect.Parts{
		Registry: d.registry, Events: d.events, Resolver: d.resolver, NoteDials: d.dials().Read,
		Exceptions: inspect.Exceptions{PodPorts: d.PodPorts, ExemptResolvers: d.ExemptResolvers},
	})
}

func (d *daemon) dials() observe.Dials {
	return observe.Dials{Views: d.views, ProxyPort: proxyPort, ReadFlows: d.enforcer.ReadFlows, Record: d.events.Dialled, Log: d.log}
}

func (d *daemon) sampleDrops(ctx context.Context) {
	if d.DropTelemetry != telemetrySample {
		return
	}
	observe.Drops{
		Views: d.views, ProxyPort: proxyPort, OpenSampler: nft.OpenSampler,
		Redirects: d.table.Redirects(), Record: d.events.Record, Metrics: d.metrics, Log: d.log,
	}.Run(ctx)
}
