package enforce

import (
	"context"
	"time"

	"go.uber.org/zap"

	"fastlet-egress/internal/background"
)

const driftCheckPeriod = 5 * time.Second

// drifted has the tables rebuilt, because another program has changed them.
func (e *Enforcer) drifted(what string) {
	e.writer.health.stale.Store(true)
	e.writer.queue.wake.Notify()
	e.metrics.drift.Inc()
	e.log.Warn("drift: the nftables rules were changed from outside; rebuilding them", zap.String("change", what))
}

func (e *Enforcer) receiveDriftEvents(ctx context.Context) {
	if err := e.monitor.Run(ctx, e.drifted); err != nil {
		e.log.Error("nftables events have stopped; drift is now found by the periodic check alone", zap.Error(err))
	}
}

// checkForDrift finds the changes whose events were lost.
func (e *Enforcer) checkForDrift(ctx context.Context) {
	background.Every(ctx, driftCheckPeriod, func() {
		// The monitor asks through the table's socket, which only the writer may use.
		err := e.writer.withTable(opReset, func(Table) error {
			missed, err := e.monitor.Check()
			if missed {
				e.drifted("a transaction that raised no event")
			}
			return err
		})
		if err != nil && ctx.Err() == nil {
			e.log.Warn("cannot check for drift", zap.Error(err))
		}
	})
}
