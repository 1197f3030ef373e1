package enforce

import (
	"cmp"
	"math"
	"slices"
	"sync"
	"time"

	"fastlet-egress/internal/background"
	"fastlet-egress/nft"
	"fastlet-egress/subjects/state"
)

// job is one caller's work for the writer.
type job struct {
	// uid is the subject that the job concerns. A job without one runs alone.
	uid       string
	operation operation

	// plan runs on the writer, against the current view. It must change nothing,
	// because it runs again if the transaction fails.
	plan func(*state.View) (step, error)

	// closes says that the step is to be published even if the kernel refuses it.
	// The tables are then rebuilt until they match.
	closes bool

	queued time.Time
	rank   time.Duration // only nextRound uses it

	done chan struct{} // closed once err is set
	err  error
}

func (j *job) finish(err error) {
	j.err = err
	close(j.done)
}

// step is what a job wants from the kernel, and what follows once the kernel has accepted that.
type step struct {
	change nft.Change

	// reliesOnKernel makes even an empty change fail while the tables are in doubt,
	// because the caller takes success to mean that the kernel holds what the view says.
	reliesOnKernel bool

	editView func(state.Draft)
	editBook func()
}

// queue holds the jobs that the writer has not begun.
type queue struct {
	wake background.Wakeup

	mu          sync.Mutex // guards the fields below
	jobs        []*job
	loads       map[user]load
	loadsPruned time.Time
	stopped     bool
}

func newQueue() *queue { return &queue{wake: background.NewWakeup(), loads: map[user]load{}} }

func (q *queue) push(jobs ...*job) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, j := range jobs {
		j.done, j.queued = make(chan struct{}), time.Now()
		if q.stopped {
			j.finish(state.ErrStopping)
		} else {
			q.jobs = append(q.jobs, j)
		}
	}
	q.wake.Notify()
}

// do queues jobs and waits for their commits. It takes no context: a change that
// has been stored must go through or be undone, even if its caller has gone.
func (q *queue) do(jobs ...*job) (err error) {
	q.push(jobs...)
	for _, j := range jobs {
		<-j.done
		err = cmp.Or(err, j.err)
	}
	return err
}

// nextRound takes the jobs for one transaction. Jobs that close go first, and then those whose users
// have lately had the least of the writer's time. They share a transaction while they concern different
// subjects and are expected to be quick. So a quiet sandbox waits for about one large job, however many are noisy.
func (q *queue) nextRound() (round []*job) {
	q.mu.Lock()
	defer q.mu.Unlock()
	now := time.Now()
	for _, j := range q.jobs {
		j.rank = q.loads[j.user()].at(now) - now.Sub(j.queued)/agingDivisor
		if j.closes {
			j.rank = math.MinInt64
		}
	}
	slices.SortStableFunc(q.jobs, func(a, b *job) int { return cmp.Compare(a.rank, b.rank) })
	taken := map[string]bool{}
	var expected time.Duration
	q.jobs = slices.DeleteFunc(q.jobs, func(j *job) bool {
		guess := q.loads[j.user()].lastJob
		take := len(round) == 0 || j.uid != "" && !taken[""] && !taken[j.uid] && expected+guess <= roundTime
		if take {
			round, taken[j.uid], expected = append(round, j), true, expected+guess
		}
		return take
	})
	return round
}

// stop fails the waiting jobs, and all that come later.
func (q *queue) stop() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.stopped = true
	for _, j := range q.jobs {
		j.finish(state.ErrStopping)
	}
	q.jobs = nil
}
