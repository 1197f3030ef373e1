package main

import (
	"context"
	"net/http"

	"go.uber.org/zap"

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
	memory := d.memory.Account(budget.Events)
	d.events, err = events.New(events.Config{
		SandboxID: d.SandboxID, Memory: memory, Subjects: observe.Subjects{Views: d.views},
		Webhook: d.DenyWebhook, WebhookAuth: d.WebhookAuth.Reveal(), WebhookKinds: d.WebhookKinds, Dial: d.dial,
	}, d.metrics, d.log)
	d.flows = observe.NewFlows(observe.FlowParts{Views: d.views, ProxyPort: proxyPort, Events: d.events, Memory: memory, Metrics: d.metrics, Log: d.log})
	return err
}

// startAccounting comes before any subject is active. Policies are enforced even if it fails.
func (d *daemon) startAccounting() (collectEnded func(context.Context)) {
	if err := nft.StartAccounting(); err != nil {
		d.log.Warn("flow records will have no bytes", zap.Error(err))
	}
	ended, err := nft.OpenEndedFlows()
	if err != nil {
		d.log.Warn("flow records will miss flows that end abruptly", zap.Error(err))
		return func(context.Context) {}
	}
	return func(ctx context.Context) { d.flows.CollectEnded(ctx, ended) }
}

func (d *daemon) operatorRoutes(mux *http.ServeMux) {
	inspect.Routes(mux, inspect.Parts{
		Registry: d.registry, Events: d.events, Resolver: d.resolver, CollectFlows: d.enforcer.CollectFlows, Status: d.status, MaxRules: d.MaxRules,
		Exceptions: inspect.Exceptions{PodPorts: d.PodPorts, ExemptResolvers: d.ExemptResolvers},
	})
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
