package subjects

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"syscall"
	"time"

	"go.uber.org/zap"

	"fastlet-egress/nft"
)

// job is one caller's work for the writer.
type job struct {
	// uid is the subject that the job concerns. A job with none runs alone.
	uid       string
	operation operation

	// plan runs on the writer, against the current view. It must change nothing,
	// because it runs again if the transaction fails.
	plan func(*view) (step, error)

	// closes says that the step is to be published even if the kernel refuses it.
	// The kernel is then rebuilt until it matches.
	closes bool

	done chan struct{}
	err  error
}

// step is what a job wants from the kernel, and what follows if it gets it.
type step struct {
	change nft.Change
	update func(*view) // edits the next view
	after  func()      // edits a lease book
}

type queue struct {
	mu      sync.Mutex
	jobs    []*job
	answers map[uint64]*answerGroup // by binding; those that the writer has not begun
	stopped bool
	wake    wakeup
}

func newQueue() queue { return queue{answers: map[uint64]*answerGroup{}, wake: newWakeup()} }

// push needs mu.
func (q *queue) push(j *job) {
	j.done = make(chan struct{})
	if q.stopped {
		j.finish(ErrStopping)
		return
	}
	q.jobs = append(q.jobs, j)
	q.wake.notify()
}

func (j *job) finish(err error) {
	j.err = err
	close(j.done)
}

// do waits for the jobs' commits. It takes no context: a change that has been
// stored must go through or be undone, whatever its caller does.
func (r *Registry) do(jobs ...*job) (err error) {
	r.queue.mu.Lock()
	for _, j := range jobs {
		r.queue.push(j)
	}
	r.queue.mu.Unlock()
	for _, j := range jobs {
		<-j.done
		err = cmp.Or(err, j.err)
	}
	return err
}

// onWriter runs something that talks to the kernel by itself.
func (r *Registry) onWriter(operation operation, run func() error) error {
	return r.do(&job{operation: operation, plan: func(*view) (step, error) { return step{}, run() }})
}

// nextRound takes the jobs that can share a transaction: at most one a subject,
// and none from behind a job that runs alone.
func (q *queue) nextRound() (round []*job) {
	q.mu.Lock()
	defer q.mu.Unlock()
	taken := map[string]bool{}
	barrier := false
	q.jobs = slices.DeleteFunc(q.jobs, func(j *job) bool {
		alone := j.uid == ""
		take := !barrier && !taken[j.uid] && (!alone || len(round) == 0)
		barrier = barrier || alone
		if take {
			round, taken[j.uid] = append(round, j), true
		}
		return take
	})
	return round
}

func (q *queue) stop() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.stopped = true
	for _, j := range q.jobs {
		j.finish(ErrStopping)
	}
	q.jobs = nil
}

// write is the writer.
func (r *Registry) write(ctx context.Context) {
	defer r.queue.stop()
	for {
		retry := r.repairIfDue()
		if round := r.queue.nextRound(); len(round) > 0 {
			r.commit(round, true)
			continue
		}
		select {
		case <-ctx.Done():
			return
		case <-r.queue.wake:
		case <-retry:
		}
	}
}

type plannedJob struct {
	*job
	step
}

// commit runs a round as one transaction. If that fails, each job runs alone,
// so that one caller's bad change fails nobody else's.
func (r *Registry) commit(round []*job, mayRetry bool) {
	var planned []plannedJob
	var changes []nft.Change
	for _, j := range round {
		s, err := j.plan(r.view())
		if err != nil {
			j.finish(err)
			continue
		}
		planned = append(planned, plannedJob{j, s})
		if !s.change.Empty() {
			changes = append(changes, s.change)
		}
	}

	err := r.send(changes)
	for _, p := range planned {
		if errors.Is(err, nft.ErrUnknownOutcome) && p.uid != "" && len(p.change.Put) > 0 {
			r.health.doubt(p.uid)
		}
	}
	if err != nil && mayRetry {
		r.repairIfDue()
		for _, p := range planned {
			r.commit([]*job{p.job}, false)
		}
		return
	}
	if err != nil {
		failed := planned[0]
		r.metrics.failures.WithLabelValues(string(failed.operation)).Inc()
		r.logFailure(failed.job, err)
		if !failed.closes {
			r.repairIfDue() // the kernel may have taken what the caller is told it has not
			failed.finish(err)
			return
		}
		if s := r.view().byUID[failed.uid]; s.isActive() {
			r.health.unpurged = append(r.health.unpurged, s.Network.Addr)
		}
		r.health.doubt(failed.uid)
		r.health.markStale()
	}
	r.publish(planned)
	for _, p := range planned {
		p.finish(err)
	}
}

func (r *Registry) send(changes []nft.Change) error {
	if len(changes) == 0 {
		return nil
	}
	if err := r.health.enforcementError(); err != nil {
		return err // the table is not what these changes were worked out against
	}
	start := time.Now()
	err := r.Kernel.Commit(changes...)
	r.metrics.commitSeconds.Observe(time.Since(start).Seconds())
	switch {
	case err == nil:
		r.metrics.commits.Inc()
	case errors.Is(err, nft.ErrUnknownOutcome), errors.Is(err, syscall.ENOENT):
		r.health.markStale()
	}
	return err
}

func (r *Registry) publish(planned []plannedJob) {
	var next *view
	for _, p := range planned {
		if p.after != nil {
			p.after()
		}
		if p.update != nil {
			if next == nil {
				next = r.view().clone()
			}
			p.update(next)
		}
	}
	if next != nil {
		next.issued = r.issued.Load()
		r.current.Store(next)
	}
}

func (r *Registry) logFailure(j *job, err error) {
	// Sandboxes cause lease commits, so they must not be able to cause as many lines.
	if j.operation != opLease || r.leaseFailureLog.Allow() {
		r.Log.Error("the kernel refused a change", zap.String("opensandbox.event", "egress.update_failed"),
			zap.String("operation", string(j.operation)), zap.String("subject", j.uid), zap.Error(err))
	}
}
