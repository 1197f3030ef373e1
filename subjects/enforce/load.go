package enforce

import (
	"maps"
	"math"
	"time"
)

const (
	// loadHalfLife is how fast the writer forgets the time that it spent on a user. It is far
	// longer than a turn of all busy users, or each would look quiet by the time its turn came.
	loadHalfLife = 10 * time.Second

	// roundTime is about how long jobs that share a transaction may take together.
	roundTime = 20 * time.Millisecond

	// A job that waits is forgiven its user's load at this fraction of real time. Otherwise
	// a stream of new subjects, which have no load, could keep it waiting for ever.
	agingDivisor = 2

	// operatorWeight gives reloads, which concern every subject, the time of this many subjects.
	operatorWeight = 16
)

// user is who a job's time is counted against. A subject's leases count apart from
// its other changes, so that a noisy sandbox cannot delay its own lockdown.
type user struct {
	uid    string
	leases bool
}

func (j *job) user() user { return user{j.uid, j.operation == opLease} }

// load is the writer's time that a user had taken lately, as of an instant.
type load struct {
	spent   time.Duration
	asOf    time.Time
	lastJob time.Duration // the guess for its next one
}

func (l load) at(now time.Time) time.Duration {
	return time.Duration(float64(l.spent) * math.Exp2(-float64(now.Sub(l.asOf))/float64(loadHalfLife)))
}

// charge counts the time of a job's plan and commit against its user.
func (q *queue) charge(j *job, spent time.Duration) {
	q.mu.Lock()
	defer q.mu.Unlock()
	now := time.Now()
	if now.Sub(q.loadsPruned) > time.Second {
		maps.DeleteFunc(q.loads, func(_ user, l load) bool { return l.at(now) < time.Millisecond })
		q.loadsPruned = now
	}
	if j.uid == "" {
		spent /= operatorWeight
	}
	q.loads[j.user()] = load{q.loads[j.user()].at(now) + spent, now, spent}
}
