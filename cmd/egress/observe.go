package main

import (
	"context"
	"net/http"

	"fastlet-egress/internal/events"
	"fastlet-egress/nft"
)

// openEvents runs before the registry exists.
func (d *daemon) openEvents() (err error) {
	if d.DropTelemetry != telemetryOff {
		d.metrics.MustRegister(nft.DropCollector{Table: d.table})
	}
	d.events, err = events.New(events.Config{SandboxID: d.SandboxID, Webhook: d.DenyWebhook, Dial: d.dial}, d.metrics, d.log)
	return err
}

// observe runs once the rules are in force, until ctx ends.
func (d *daemon) observe(ctx context.Context) {
	d.events.Run(ctx)
}

func (d *daemon) operatorRoutes(*http.ServeMux) {}
