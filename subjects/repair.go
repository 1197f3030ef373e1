package subjects

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"fastlet-egress/nft"
)

const (
	// repairPause is the wait after a failed rebuild.
	repairPause = 250 * time.Millisecond

	driftCheckPeriod = 5 * time.Second
)

// health says whether the kernel matches the view.
type health struct {
	stale     atomic.Bool           // a rebuild is due
	repairing atomic.Bool           // one is under way
	failure   atomic.Pointer[error] // why the last one failed

	// Of the writer.
	notBefore time.Time
	doubted   map[string]bool // subjects to whom the kernel may allow more than the view does
	unpurged  []netip.Addr    // of those that were to close, and may have opened flows since
}

func (h *health) doubt(uid string) {
	if h.doubted == nil {
		h.doubted = map[string]bool{}
	}
	h.doubted[uid] = true
}

func (h *health) markStale() { h.stale.Store(true) }

var errRepairing = errors.New("the nftables rules are being rebuilt")

// repairFailure is the error of a rebuild that has failed and not yet been made good.
func (h *health) repairFailure() error {
	if failure := h.failure.Load(); failure != nil {
		return *failure
	}
	return nil
}

// enforcementError also counts a rebuild that is merely due.
func (h *health) enforcementError() error {
	if err := h.repairFailure(); err != nil {
		return err
	}
	if h.stale.Load() || h.repairing.Load() {
		return errRepairing
	}
	return nil
}

// repairIfDue rebuilds the kernel's tables from the view if they are in doubt.
// It returns a channel that fires when it wants to be called again.
func (r *Registry) repairIfDue() <-chan time.Time {
	h := &r.health
	if !h.stale.Load() {
		return nil
	}
	if wait := time.Until(h.notBefore); wait > 0 {
		return time.After(wait)
	}
	h.repairing.Store(true)
	defer h.repairing.Store(false)
	h.stale.Store(false) // first, so that a change during the rebuild is not missed

	start, v := time.Now(), r.view()
	// A large overlay takes a while to fill, and a missing table must not wait for that.
	_, err := r.Kernel.EnsureClosed()
	if err == nil {
		err = r.Kernel.Rebuild(v.overlay, v.whole())
	}
	if err != nil {
		err = fmt.Errorf("the nftables rules cannot be rebuilt: %w", err)
		if previous := h.failure.Swap(&err); previous == nil {
			r.Log.Error("enforcement is in doubt; trying again", zap.String("opensandbox.event", "egress.update_failed"), zap.Error(err))
		}
		r.metrics.failures.WithLabelValues(string(opReset)).Inc()
		r.closeDoubted()
		h.markStale()
		h.notBefore = time.Now().Add(repairPause)
		return time.After(repairPause)
	}
	h.failure.Store(nil)
	r.metrics.rebuilds.Inc()
	r.Log.Info("nftables rules rebuilt", zap.Int("subjects", len(v.byUID)), zap.Duration("took", time.Since(start)))
	for _, source := range h.unpurged {
		r.sweeps.purge(source)
	}
	h.doubted, h.unpurged = nil, nil
	r.sweeps.request()
	return nil
}

// closeDoubted takes subjects out of the kernel until a rebuild succeeds. What
// makes rebuilds fail, such as their size, need not stop so small a transaction.
func (r *Registry) closeDoubted() {
	for uid := range r.health.doubted {
		if r.Kernel.Commit(nft.Change{Remove: []string{uid}}) == nil {
			delete(r.health.doubted, uid)
		}
	}
}

// watchDrift has the tables rebuilt whenever somebody else changes them.
func (r *Registry) watchDrift(ctx context.Context, monitor Monitor) {
	drifted := func(what string) {
		r.metrics.drift.Inc()
		r.Log.Warn("drift: the nftables rules were changed from outside; rebuilding them", zap.String("change", what))
		r.health.markStale()
		r.queue.wake.notify()
	}
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		if err := monitor.Run(ctx, drifted); err != nil {
			r.Log.Error("nftables events have stopped; drift is now found by the periodic check alone", zap.Error(err))
		}
	}()
	every(ctx, driftCheckPeriod, func() {
		err := r.onWriter(opReset, func() error {
			missed, err := monitor.Check()
			if missed {
				drifted("a transaction that raised no event")
			}
			return err
		})
		if err != nil {
			r.Log.Warn("cannot check for drift", zap.Error(err))
		}
	})
	<-stopped
}
