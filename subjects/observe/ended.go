package observe

import (
	"context"
	"time"

	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"fastlet-egress/internal/background"
	"fastlet-egress/nft"
)

const (
	idlePause = 100 * time.Millisecond
	busyPause = 25 * time.Millisecond

	// pausePerRead keeps a sandbox that ends flows as fast as it can from taking more than a tenth of a core.
	pausePerRead = 9
	flowsPerRead = 4096
)

// CollectEnded collects the flows that leave conntrack between two passes, until ctx ends.
// It then closes ended. It starts no goroutine.
func (f *Flows) CollectEnded(ctx context.Context, ended *nft.EndedFlows) {
	defer ended.Close()
	warn := rate.Sometimes{Interval: time.Minute}
	for pause := idlePause; background.Sleep(ctx, pause); {
		start := time.Now()
		count, overflowed, err := ended.Read(flowsPerRead, func(flow nft.Flow) {
			if f.Wants(flow) {
				f.Collect(flow)
			}
		})
		if overflowed {
			f.overflows.Inc()
		}
		if overflowed || err != nil {
			warn.Do(func() {
				f.parts.Log.Warn("egress flows missing: not every flow that ended could be read", zap.String("opensandbox.event", "egress.flows_missing"), zap.Error(err))
			})
		}
		pause = idlePause
		if count > 0 {
			pause = min(max(busyPause, pausePerRead*time.Since(start)), time.Second)
		}
	}
}
