package overlay

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"go.uber.org/zap"

	"fastlet-egress/internal/background"
)

// The wait before a failed read, apply or store is tried again doubles between these.
const (
	firstRetry = 100 * time.Millisecond
	lastRetry  = 30 * time.Second
)

// Source is where revisions come from.
type Source interface {
	// Read returns the present revision. Calls do not overlap each other.
	Read(ctx context.Context) (Files, error)
	// Watch calls changed, which never blocks, once it is watching and then
	// whenever Read might return something new. It returns when ctx ends.
	Watch(ctx context.Context, changed func())
	// Locate says where a key comes from, for the log.
	Locate(key string) string
}

// RefusalReporter is a Source that can tell the author of a bad revision.
type RefusalReporter interface {
	// Refused reports the problems of what Read returned last. It is not called again while
	// the source keeps returning that. There is at least one problem.
	Refused(ctx context.Context, problems []Problem)
}

// Config sets up a Reloader.
type Config struct {
	Source Source
	// StateDir keeps the last accepted revision across restarts. Empty means nowhere.
	StateDir string
	// Check, if set, may refuse a revision for what Parse cannot judge, such as its Configs.
	Check func(Revision) error
	// Wait makes Open wait for a good revision where it would otherwise fail.
	Wait bool
}

// Apply puts a revision in force, or fails and leaves the old one whole. If only
// LogSkip or Configs changed, Overlay is the same pointer as the time before.
type Apply func(context.Context, Revision) error

// Reloader keeps the rules in force equal to the source's last good revision.
// Its only goroutine is the source's watch, which Run starts and waits for.
type Reloader struct {
	source  Source
	check   func(Revision) error
	store   store
	log     *zap.Logger
	metrics *metrics

	current  Revision
	accepted checksum  // of the files in force
	refused  checksum  // of the source's files, for as long as they are bad
	unsaved  bool      // the store lacks the revision in force
	ignored  []Problem // the unknown keys that have had their warning
	lastFail failure
}

// failure identifies a failed reload, so that it is logged only once.
type failure struct {
	files  checksum
	result string
	cause  string
}

// Run calls apply for each new good revision, one at a time, until ctx ends.
func (r *Reloader) Run(ctx context.Context, apply Apply) {
	r.commit()

	changes, stop := r.watch(ctx)
	defer stop()

	var retry <-chan time.Time
	for backoff := firstRetry; ; {
		select {
		case <-ctx.Done():
			return
		case <-changes:
		case <-retry:
		}
		if settled := r.reload(ctx, apply); settled {
			retry, backoff = nil, firstRetry
		} else {
			retry, backoff = time.After(backoff), min(2*backoff, lastRetry)
		}
	}
}

// watch runs the source's watch until stop is called, which waits for its end.
func (r *Reloader) watch(ctx context.Context) (changes <-chan struct{}, stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	notices := background.NewWakeup()
	var watch sync.WaitGroup
	watch.Go(func() { r.source.Watch(ctx, notices.Notify) })
	return notices, func() {
		cancel()
		watch.Wait()
	}
}

// reload returns false if trying again could help. A retry reads the source
// anew, so no files are held in memory meanwhile.
func (r *Reloader) reload(ctx context.Context, apply Apply) (settled bool) {
	files, err := r.source.Read(ctx)
	if ctx.Err() != nil {
		return true
	}
	if err != nil {
		r.refused = checksum{}
		r.fail(failure{result: resultUnreadable}, err)
		return false
	}
	r.noteIgnoredKeys(files)
	sum := files.sum()
	if sum == r.refused {
		return true
	}
	r.refused = checksum{}
	if sum == r.accepted {
		return r.keep(files)
	}

	start := time.Now()
	revision, report, err := r.parse(files)
	if err != nil {
		r.fail(failure{files: sum, result: resultRefused}, err)
		r.refuse(ctx, sum, report, err)
		return true
	}
	if revision.identity == r.current.identity {
		r.accepted = sum
		return r.keep(files)
	}
	if revision.Overlay.Digest == r.current.Overlay.Digest {
		revision.Overlay = r.current.Overlay
	}
	if err := r.enforce(ctx, apply, revision, files); err != nil {
		if ctx.Err() == nil {
			r.fail(failure{files: sum, result: resultFailed}, err)
		}
		return false
	}
	r.current, r.accepted = revision, sum
	r.metrics.duration.Observe(time.Since(start).Seconds())
	r.announce(revision, report)
	r.clearFailure()
	r.metrics.reloads.WithLabelValues(resultApplied).Inc()
	return !r.unsaved
}

func (r *Reloader) parse(files Files) (Revision, Report, error) {
	revision, report := Parse(files)
	err := report.Err()
	if err == nil && r.check != nil {
		err = r.check(revision)
	}
	return revision, report, err
}

func (r *Reloader) refuse(ctx context.Context, sum checksum, report Report, cause error) {
	reporter, reports := r.source.(RefusalReporter)
	if reports && sum != r.refused {
		if len(report.Errors) == 0 { // Config.Check refused it
			report.Errors = []Problem{{Cause: cause.Error()}}
		}
		reporter.Refused(ctx, report.Errors)
	}
	r.refused = sum
}

// enforce stores a revision, and then applies it.
func (r *Reloader) enforce(ctx context.Context, apply Apply, revision Revision, files Files) error {
	staged, err := r.stage(files)
	if err != nil {
		return err
	}
	if err := apply(ctx, revision); err != nil {
		// An apply cut short by shutdown may yet reach the kernel, so it is left pending as after a kill.
		if ctx.Err() != nil {
			return err
		}
		return errors.Join(err, r.store.abort())
	}
	r.setUnsaved(!staged)
	r.commit()
	return nil
}

// keep handles a source whose rules are already in force. It stores them if that has failed before.
func (r *Reloader) keep(files Files) (settled bool) {
	r.clearFailure()
	if r.unsaved && r.store.stage(files) == nil {
		r.setUnsaved(false)
		r.commit()
	}
	return !r.unsaved
}

// stage stores a revision that is about to be applied. A full disk must not hold
// up an urgent deny, so if storing fails it deletes the older copy, which a restart
// could otherwise bring back. The revision has to wait only if deleting fails too.
func (r *Reloader) stage(files Files) (staged bool, err error) {
	cause := r.store.stage(files)
	if cause == nil {
		return true, nil
	}
	if err := r.store.clear(); err != nil {
		return false, fmt.Errorf("cannot store the operator rules (%w), nor remove their older copy: %w", cause, err)
	}
	if !r.unsaved {
		r.log.Error("cannot store the operator rules; a restart has none to fall back on", zap.Error(cause))
	}
	r.setUnsaved(true)
	return false, nil
}

func (r *Reloader) commit() {
	if err := r.store.commit(); err != nil {
		r.log.Warn("the stored operator rules stay marked as pending", zap.Error(err))
	}
}

func (r *Reloader) setUnsaved(unsaved bool) {
	r.unsaved = unsaved
	if unsaved {
		r.metrics.unsaved.Set(1)
	} else {
		r.metrics.unsaved.Set(0)
	}
}

func (r *Reloader) fail(failed failure, cause error) {
	if failed.cause = cause.Error(); failed != r.lastFail {
		r.lastFail = failed
		r.log.Error("operator rules not loaded; the last accepted ones stay in force",
			zap.String("result", failed.result), zap.Error(cause))
	}
	r.metrics.failing.Set(1)
	r.metrics.reloads.WithLabelValues(failed.result).Inc()
}

func (r *Reloader) clearFailure() {
	if r.lastFail != (failure{}) {
		r.log.Info("the published operator rules are in force again")
	}
	r.lastFail = failure{}
	r.metrics.failing.Set(0)
}
