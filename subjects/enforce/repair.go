package enforce

import (
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"fastlet-egress/nft"
	"fastlet-egress/subjects/state"
)

// repairPause is the wait after a failed rebuild.
const repairPause = 250 * time.Millisecond

// health says whether the kernel matches the view.
type health struct {
	stale     atomic.Bool           // a rebuild is due
	repairing atomic.Bool           // a rebuild is under way
	failure   atomic.Pointer[error] // why the last rebuild failed
}

var errRepairing = errors.New("the nftables rules are being rebuilt")

func (h *health) status() state.Status {
	if failure := h.failure.Load(); failure != nil {
		return state.Status{Level: state.Failing, Reason: *failure}
	}
	if h.stale.Load() || h.repairing.Load() {
		return state.Status{Level: state.Serving, Reason: errRepairing}
	}
	return state.Status{Level: state.Ready}
}

// repairIfDue rebuilds the kernel's tables from the view if they are in doubt.
// It returns a channel that fires when it should be called again, or nil.
func (w *writer) repairIfDue() <-chan time.Time {
	if !w.health.stale.Load() {
		return nil
	}
	if wait := time.Until(w.nextRepair); wait > 0 {
		return time.After(wait)
	}
	w.health.repairing.Store(true)
	defer w.health.repairing.Store(false)
	w.health.stale.Store(false) // before the rebuild, so that damage during it is not missed

	start, v := time.Now(), w.current.Load()
	if err := w.table.Rebuild(v.Overlay, wholeView(v)); err != nil {
		w.repairFailed(fmt.Errorf("the nftables rules cannot be rebuilt: %w", err))
		return time.After(repairPause)
	}
	w.health.failure.Store(nil)
	w.health.repairing.Store(false) // whoever reads the log line next finds the daemon healthy
	w.metrics.rebuilds.Inc()
	w.log.Info("nftables rules rebuilt", zap.Int("subjects", v.Len()), zap.Duration("took", time.Since(start)))
	w.sweeper.purge(w.unpurged...)
	w.unpurged = nil
	clear(w.inDoubt)
	return nil
}

// refillStep sends the next part of the large sets that a rebuild has left to
// be filled, so that other jobs can run in between. It reports whether there was any.
func (w *writer) refillStep() bool {
	if w.health.stale.Load() || !w.table.Refilling() {
		return false
	}
	if err := w.table.Refill(); err != nil {
		w.repairFailed(fmt.Errorf("the operator's sets cannot be filled again: %w", err))
	}
	return true
}

func (w *writer) repairFailed(err error) {
	if previous := w.health.failure.Swap(&err); previous == nil {
		w.log.Error("enforcement is in doubt; trying again", zap.String("opensandbox.event", "egress.update_failed"), zap.Error(err))
	}
	w.metrics.failures.WithLabelValues(string(opReset)).Inc()
	// Subjects in doubt stay out of the kernel until a rebuild succeeds. What makes
	// rebuilds fail, such as their size, need not stop so small a transaction.
	for uid := range w.inDoubt {
		if w.table.Commit(nft.Change{Remove: []string{uid}}) == nil {
			delete(w.inDoubt, uid)
		}
	}
	w.health.stale.Store(true)
	w.nextRepair = time.Now().Add(repairPause)
}
