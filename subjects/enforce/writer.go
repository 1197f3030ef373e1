package enforce

import (
	"context"
	"errors"
	"sync/atomic"
	"syscall"
	"time"

	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"fastlet-egress/internal/policy"
	"fastlet-egress/nft"
	"fastlet-egress/subjects/state"
)

// writer is the one goroutine that changes the table and publishes views.
// Enforcer.Run starts and stops it. Other goroutines use only queue, current and health.
type writer struct {
	queue   *queue
	current atomic.Pointer[state.View]
	health  health

	table       Table
	sweeper     *sweeper
	generations *generations
	metrics     *metrics
	log         *zap.Logger

	leaseFailureLog *rate.Limiter // sandboxes cause lease commits, so their failures are not all logged

	nextRepair time.Time
	inDoubt    map[string]bool // subjects to whom the kernel may allow more than the view does
	unpurged   []nft.Tenancy   // of subjects that the kernel refused to close, so that they may have opened flows since
}

func newWriter(cfg Config, parts Parts, sweeper *sweeper, generations *generations, metrics *metrics) *writer {
	w := &writer{
		queue: newQueue(), table: parts.Table, sweeper: sweeper, generations: generations, metrics: metrics, log: parts.Log,
		leaseFailureLog: rate.NewLimiter(1, 10), inDoubt: map[string]bool{},
	}
	w.current.Store(state.NewDraft(cfg.Pod, &policy.Overlay{}).View)
	w.health.failure.Store(&state.ErrStarting)
	return w
}

// withTable lends the table to a function, as a job that runs alone.
func (w *writer) withTable(operation operation, use func(Table) error) error {
	return w.queue.do(&job{operation: operation, plan: func(*state.View) (step, error) { return step{}, use(w.table) }})
}

func (w *writer) run(ctx context.Context) {
	defer w.queue.stop()
	for {
		retry := w.repairIfDue()
		refilled := ctx.Err() == nil && w.refillStep()
		if round := w.queue.nextRound(); len(round) > 0 {
			w.commitRound(round)
			continue
		}
		if refilled {
			continue
		}
		select {
		case <-ctx.Done():
			return
		case <-w.queue.wake:
		case <-retry:
		}
	}
}

type plannedJob struct {
	*job
	step
	planTime time.Duration
}

// commitRound runs jobs as one transaction. If that fails, each job is tried
// again alone, so that one caller's bad change fails nobody else's.
func (w *writer) commitRound(round []*job) {
	planned := w.plan(round...)
	if w.send(planned) == nil {
		w.publish(planned, nil)
		return
	}
	w.repairIfDue()
	for _, p := range planned {
		w.commitAlone(p.job)
	}
}

func (w *writer) commitAlone(j *job) {
	planned := w.plan(j)
	err := w.send(planned)
	if err == nil {
		w.publish(planned, nil)
		return
	}
	w.metrics.failures.WithLabelValues(string(j.operation)).Inc()
	if j.operation != opLease || w.leaseFailureLog.Allow() {
		w.log.Error("the kernel refused a change", zap.String("opensandbox.event", "egress.update_failed"),
			zap.String("operation", string(j.operation)), zap.String("subject", j.uid), zap.Error(err))
	}
	if !j.closes {
		w.repairIfDue() // if its answer was lost, the kernel may hold what the caller is told has failed
		j.finish(err)
		return
	}
	if s := w.current.Load().Subject(j.uid); s.Active() {
		w.unpurged = append(w.unpurged, tenancyOf(s))
	}
	w.inDoubt[j.uid] = true
	w.health.stale.Store(true)
	w.publish(planned, err)
}

// plan finishes the jobs whose plans fail, and returns the others.
func (w *writer) plan(jobs ...*job) (planned []plannedJob) {
	for _, j := range jobs {
		start := time.Now()
		s, err := j.plan(w.current.Load())
		if err != nil {
			w.queue.charge(j, time.Since(start))
			j.finish(err)
		} else {
			planned = append(planned, plannedJob{j, s, time.Since(start)})
		}
	}
	return planned
}

func (w *writer) send(planned []plannedJob) error {
	var spent time.Duration
	defer func() { w.charge(planned, spent) }()
	var changes []nft.Change
	for _, p := range planned {
		if !p.change.Empty() {
			changes = append(changes, p.change)
		}
		// Steps are worked out against the view, so they need tables that match the view.
		if err := w.health.status().Require(state.Enforcing); err != nil && (p.reliesOnKernel || len(changes) > 0) {
			return err
		}
	}
	if len(changes) == 0 {
		return nil
	}
	start := time.Now()
	err := w.table.Commit(changes...)
	spent = time.Since(start)
	w.metrics.commitSeconds.Observe(spent.Seconds())
	switch {
	case err == nil:
		w.metrics.commits.Inc()
	case errors.Is(err, nft.ErrUnknownOutcome):
		for _, p := range planned {
			if p.uid != "" && len(p.change.Put) > 0 {
				w.inDoubt[p.uid] = true
			}
		}
		w.health.stale.Store(true)
	case errors.Is(err, syscall.ENOENT): // somebody has deleted an object of ours
		w.health.stale.Store(true)
	}
	return err
}

// charge divides a transaction's time between its jobs, by the size of their changes.
func (w *writer) charge(planned []plannedJob, spent time.Duration) {
	size := func(p plannedJob) int {
		size := 1 + len(p.change.Grant) + len(p.change.Revoke)
		for _, s := range p.change.Put {
			if s.Policy != nil {
				size += s.Policy.Len()
			}
		}
		return size
	}
	total := 0
	for _, p := range planned {
		total += size(p)
	}
	for _, p := range planned {
		w.queue.charge(p.job, p.planTime+spent*time.Duration(size(p))/time.Duration(total))
	}
}

// publish applies the steps to the books and the view, and finishes their jobs with result.
func (w *writer) publish(planned []plannedJob, result error) {
	var next state.Draft
	for _, p := range planned {
		if p.editBook != nil {
			p.editBook()
		}
		if p.editView != nil {
			if next.View == nil {
				next = w.current.Load().Edit()
			}
			p.editView(next)
		}
	}
	if next.View != nil {
		w.publishView(next)
	}
	for _, p := range planned {
		p.finish(result)
	}
}

func (w *writer) publishView(next state.Draft) {
	next.GenerationsIssued = w.generations.issued.Load()
	w.current.Store(next.View)
}
