package overlay

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"sync"
	"time"

	"go.uber.org/zap"

	"fastlet-egress/internal/background"
	"fastlet-egress/internal/budget"
)

// The wait before a failed read, apply or store is tried again doubles between these.
const (
	firstRetry = 100 * time.Millisecond
	lastRetry  = 30 * time.Second
)

// Source is where revisions come from.
type Source interface {
	// Read returns the present revision. Calls do not overlap each other.
	Read(ctx context.Context, reserve Reserve) (Files, error)
	// Watch calls changed, which never blocks, once it is watching and then
	// whenever Read might return something new. It returns when ctx ends.
	Watch(ctx context.Context, changed func())
	// Locate says where a key comes from, for the log.
	Locate(key string) string
}

// Reserve must be told the size of all files before a Source reads them into new memory.
// It returns a *budget.ExceededError if they do not fit. Each call replaces the one before.
type Reserve func(budget.Bytes) error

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
	// Memory is charged for the rules, in this process and in the kernel. It may be nil.
	Memory *budget.Account
	// InKernel says that an earlier process has left its rules in the kernel.
	InKernel bool
	// KernelDenies says that those rules deny something, so that a volume with no keys must not replace them.
	KernelDenies bool
	// Pause, if set, is called after each millisecond or so of parsing a reload, and may sleep. A start does not pause.
	Pause func(context.Context)
}

// Apply puts a revision in force, or fails and leaves the old one whole. If only
// LogSkip or Configs changed, Overlay is the same pointer as the time before.
type Apply func(context.Context, Revision) error

// Reloader keeps the rules in force equal to the source's last good revision.
// Its only goroutine is the source's watch, which Run starts and waits for.
type Reloader struct {
	source  Source
	check   func(Revision) error
	pause   func(context.Context)
	store   store
	log     *zap.Logger
	metrics *metrics
	health  sharedHealth

	memory   charge
	current  loaded
	refused  refusal
	unsaved  bool      // the store lacks the revision in force
	ignored  []Problem // the unknown keys that have had their warning
	lastFail failure
}

// loaded is a parsed publication. If that was refused, only sum and report are set.
type loaded struct {
	Revision
	report Report
	sum    checksum
	files  budget.Cost // of reading and storing it
}

// refusal is the source's publication, for as long as it is refused.
type refusal struct {
	sum  checksum
	need budget.Bytes // zero unless it lacks nothing but memory
}

// failure identifies a failed reload, so that it is logged only once.
type failure struct {
	files  checksum
	result string
	cause  string
}

// Source returns where the revisions come from.
func (r *Reloader) Source() Source { return r.source }

// Run calls apply for each new good revision, one at a time, until ctx ends.
func (r *Reloader) Run(ctx context.Context, apply Apply) {
	r.commit()
	r.settle()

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
	defer r.settle()
	published, err := r.read(ctx)
	switch {
	case ctx.Err() != nil:
		return true
	case errors.Is(err, errNoKeys) && len(r.current.keys) == 0: // there are no rules to lose
	case err != nil:
		r.refused = refusal{}
		r.fail(failure{result: resultOf(err)}, err)
		return errors.Is(err, errNoKeys)
	}
	if published.sum == r.refused.sum && (r.refused.need == 0 || r.refused.need > r.memory.left()) {
		return r.refused.need == 0
	}
	if published.sum == r.current.sum {
		r.refused = refusal{}
		return r.keep(published.files)
	}

	start := time.Now()
	next, err := r.parse(published, func() {
		if r.pause != nil {
			r.pause(ctx)
		}
	})
	if err != nil {
		r.fail(failure{files: next.sum, result: resultRefused}, err)
		r.refuse(ctx, next, err)
		return r.refused.need == 0 // memory may come free
	}
	r.refused = refusal{}
	if next.Overlay.Digest == r.current.Overlay.Digest && next.Overlay.AuditDigest == r.current.Overlay.AuditDigest {
		next.Overlay = r.current.Overlay
	}
	if next.identity == r.current.identity {
		r.current = next
		return r.keep(published.files)
	}
	if err := r.enforce(ctx, apply, next.Revision, published.files); err != nil {
		if ctx.Err() == nil {
			r.fail(failure{files: next.sum, result: resultFailed}, err)
		}
		return false
	}
	r.current = next
	r.metrics.duration.Observe(time.Since(start).Seconds())
	r.metrics.reloads.WithLabelValues(resultApplied).Inc()
	r.describe(next)
	r.clearFailure()
	r.announce(next)
	return !r.unsaved
}

// read begins a load. With errNoKeys it still returns the empty publication.
func (r *Reloader) read(ctx context.Context) (publication, error) {
	r.memory.begin(r.current.Revision)
	files, err := r.source.Read(ctx, r.memory.reserveFiles)
	if err == nil {
		r.noteIgnoredKeys(files)
	}
	return newPublication(files), err
}

// resultOf tells a revision that the source has refused from a source that has failed.
func resultOf(readErr error) string {
	if errors.Is(readErr, errNoKeys) || lacksMemory(readErr) {
		return resultRefused
	}
	return resultUnreadable
}

func lacksMemory(err error) bool { return errors.As(err, new(*budget.ExceededError)) }

func (r *Reloader) parse(published publication, pause func()) (loaded, error) {
	r.memory.reserveStore(budget.Bytes(published.files.size()))
	parser := newParser(r.current.Revision, &r.memory)
	parser.pause = pause
	revision, report := parser.parse(published.files, published.sums)
	err := report.Err()
	if err == nil && r.memory.refusal != nil {
		err = r.memory.refusal
	}
	if err == nil && r.check != nil {
		err = r.check(revision)
	}
	if err != nil {
		return loaded{report: report, sum: published.sum}, err
	}
	return loaded{revision, report, published.sum, r.memory.files}, nil
}

func (r *Reloader) settle() { r.memory.settle(r.current.Revision, r.current.files) }

func (r *Reloader) refuse(ctx context.Context, bad loaded, cause error) {
	reporter, reports := r.source.(RefusalReporter)
	if reports && bad.sum != r.refused.sum {
		problems := bad.report.Errors
		if len(problems) == 0 { // the budget or Config.Check has refused it
			problems = []Problem{{Cause: cause.Error()}}
		}
		reporter.Refused(ctx, problems)
	}
	r.refused = refusal{sum: bad.sum}
	if lacksMemory(cause) {
		r.refused.need = r.memory.refusal.Need
	}
}

// enforce stores a revision, and then applies it.
func (r *Reloader) enforce(ctx context.Context, apply Apply, revision Revision, files Files) error {
	staged, err := r.stage(files)
	if err != nil {
		return err
	}
	r.releaseGarbage()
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

// releaseGarbage gives the system back what parsing has left, if the kernel is about to need much.
// The collector would get to it only after the sets have been filled.
func (r *Reloader) releaseGarbage() {
	if r.memory.newKeys.Kernel > fillBytes {
		debug.FreeOSMemory()
	}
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

// describe shows the revision in force in the metrics and the health.
func (r *Reloader) describe(inForce loaded) {
	r.metrics.describe(inForce.Revision, inForce.report)
	r.health.describe(inForce.Revision)
}

func (r *Reloader) setUnsaved(unsaved bool) {
	r.unsaved = unsaved
	r.health.update(func(h *Health) { h.Unsaved = unsaved })
	if unsaved {
		r.metrics.unsaved.Set(1)
	} else {
		r.metrics.unsaved.Set(0)
	}
}

func (r *Reloader) fail(failed failure, cause error) {
	r.health.update(func(h *Health) { h.ReloadError = cause })
	r.metrics.failing.Set(1)
	r.metrics.reloads.WithLabelValues(failed.result).Inc()

	if !lacksMemory(cause) { // whose figures change from one try to the next
		failed.cause = cause.Error()
	}
	if failed != r.lastFail {
		r.lastFail = failed
		r.log.Error("operator rules not loaded; the last accepted ones stay in force",
			zap.String("result", failed.result), zap.Error(cause))
	}
}

func (r *Reloader) clearFailure() {
	r.health.update(func(h *Health) { h.ReloadError = nil })
	r.metrics.failing.Set(0)
	if r.lastFail != (failure{}) {
		r.log.Info("the published operator rules are in force again")
	}
	r.lastFail = failure{}
}
