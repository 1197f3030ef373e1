package overlay

import (
	"context"
	"fmt"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
)

// Open loads the first revision, which the caller puts in force before calling
// Run. If the source is bad or unreadable, that is the stored revision; with
// none stored, Open fails or, under Config.Wait, waits.
func Open(ctx context.Context, config Config, log *zap.Logger, registerer prometheus.Registerer) (*Reloader, Revision, error) {
	r := &Reloader{
		source: config.Source, check: config.Check, store: store{dir: config.StateDir},
		log: log, metrics: newMetrics(registerer),
	}
	err := r.open(ctx)
	if err != nil && config.Wait {
		err = r.awaitFirst(ctx, err)
	}
	if err != nil {
		return nil, Revision{}, err
	}
	return r, r.current, nil
}

func (r *Reloader) open(ctx context.Context) error {
	files, err := r.source.Read(ctx)
	if err != nil {
		return r.openStored(failure{result: resultUnreadable}, err)
	}
	r.noteIgnoredKeys(files)
	sum := files.sum()
	revision, report, err := r.parse(files)
	if err != nil {
		r.refuse(ctx, sum, report, err)
		return r.openStored(failure{files: sum, result: resultRefused}, err)
	}
	staged, err := r.stage(files)
	if err != nil {
		return err
	}
	r.setUnsaved(!staged)
	r.current, r.accepted = revision, sum
	r.clearFailure()
	r.announce(revision, report)
	return nil
}

// awaitFirst tries to open again at each change, until that works or ctx ends.
func (r *Reloader) awaitFirst(ctx context.Context, cause error) error {
	r.metrics.failing.Set(1)
	changes, stop := r.watch(ctx)
	defer stop()
	for logged := ""; cause != nil; cause = r.open(ctx) {
		if cause.Error() != logged && ctx.Err() == nil {
			logged = cause.Error()
			r.log.Error("no operator rules yet; staying closed and not ready", zap.Error(cause))
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-changes:
		case <-time.After(lastRetry):
		}
	}
	return nil
}

func (r *Reloader) openStored(failed failure, cause error) error {
	var report Report
	files, err := r.store.load()
	if err == nil {
		if r.current, report, err = r.parse(files); err != nil {
			err = fmt.Errorf("the stored revision is refused too: %w", err)
		}
	}
	if err != nil {
		return fmt.Errorf("operator rules: %w (%w)", cause, err)
	}
	r.accepted = files.sum()
	r.fail(failed, cause)
	r.log.Warn("starting with the stored copy of the last accepted operator rules", zap.String("dir", r.store.dir))
	r.announce(r.current, report)
	return nil
}
