package overlay

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"fastlet-egress/internal/budget"
)

// maxGrowthAtStart is how much a start may load beside the rules that the last process has left
// in the kernel. The subjects have not been charged yet, so the budget cannot tell whether more fits.
const maxGrowthAtStart = 16 * budget.MiB

// Open loads the first revision, which the caller puts in force before calling
// Run. If the source is bad, unreadable or too large, that is the stored revision;
// with none stored, Open fails or, under Config.Wait, waits.
func Open(ctx context.Context, config Config, log *zap.Logger, registerer prometheus.Registerer) (*Reloader, Revision, error) {
	r := &Reloader{
		source: config.Source, check: config.Check, pause: config.Pause, store: store{dir: config.StateDir},
		log: log, metrics: newMetrics(registerer),
	}
	r.memory = charge{account: config.Memory, storeInMemory: r.store.inMemory()}
	err := r.open(ctx, config.InKernel, config.KernelDenies)
	if err != nil && config.Wait {
		err = r.awaitFirst(ctx, err, config.KernelDenies)
	}
	if err != nil {
		return nil, Revision{}, err
	}
	return r, r.current.Revision, nil
}

func (r *Reloader) open(ctx context.Context, inKernel, kernelDenies bool) error {
	if inKernel {
		// The stored revision then stands for what the kernel holds. An error comes again below, if it matters.
		_ = r.restore()
	}
	published, err := r.read(ctx)
	if errors.Is(err, errNoKeys) && r.current.Overlay == nil {
		storeErr := r.restore()
		if storeErr != nil && (kernelDenies || !errors.Is(storeErr, errNothingStored)) {
			return fmt.Errorf("operator rules: %w (%w)", err, storeErr)
		}
	}
	if errors.Is(err, errNoKeys) && len(r.current.keys) == 0 {
		err = nil // there are no rules to lose
	}
	if err != nil {
		return r.openStored(failure{result: resultOf(err)}, err)
	}
	first, err := r.parse(published, noPause)
	if err != nil {
		r.refuse(ctx, first, err)
		return r.openStored(failure{files: first.sum, result: resultRefused}, err)
	}
	if r.current.Overlay != nil && r.memory.newKeys.Total() > maxGrowthAtStart {
		r.log.Info("starting with the operator rules that are in the kernel; the published ones follow as a reload")
		r.settle()
		r.describe(r.current)
		r.announce(r.current)
		return nil
	}
	if first.sum != r.current.sum {
		staged, err := r.stage(published.files)
		if err != nil {
			return err
		}
		r.setUnsaved(!staged)
	}
	r.current = first
	r.releaseGarbage()
	r.describe(first)
	r.clearFailure()
	r.announce(first)
	return nil
}

// awaitFirst tries to open again at each change, until that works or ctx ends.
func (r *Reloader) awaitFirst(ctx context.Context, cause error, kernelDenies bool) error {
	r.metrics.failing.Set(1)
	changes, stop := r.watch(ctx)
	defer stop()
	for logged := ""; cause != nil; cause = r.open(ctx, false, kernelDenies) {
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
	if r.current.Overlay == nil {
		if err := r.restore(); err != nil {
			return fmt.Errorf("operator rules: %w (%w)", cause, err)
		}
	}
	r.settle()
	r.fail(failed, cause)
	r.log.Warn("starting with the stored copy of the last accepted operator rules", zap.String("dir", r.store.dir))
	r.describe(r.current)
	r.announce(r.current)
	return nil
}

// restore makes the stored revision the current one.
func (r *Reloader) restore() error {
	r.memory.begin(Revision{})
	files, err := r.store.load(r.memory.reserveFiles)
	if err != nil {
		return err
	}
	stored, err := r.parse(newPublication(files), noPause)
	if err != nil {
		return fmt.Errorf("the stored revision is refused too: %w", err)
	}
	r.current = stored
	return nil
}
