package enforce

import (
	"maps"
	"math"
	"time"
)

const (
	// loadHalfLife is how fast the writer forgets the time that it spent on a user. A
	// heavy user that is kept waiting thus turns light, and is never starved.
	loadHalfLife = 250 * time.Millisecond

	// lightLoad is about a twentieth of the writer's time.
	lightLoad = 20 * time.Millisecond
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
	spent time.Duration
	asOf  time.Time
}

func (l load) at(now time.Time) time.Duration {
	return time.Duration(float64(l.spent) * math.Exp2(-float64(now.Sub(l.asOf))/float64(loadHalfLife)))
}

// charge counts the writer's time against a job's user.
func (q *queue) charge(j *job, spent time.Duration) {
	q.mu.Lock()
	defer q.mu.Unlock()
	now := time.Now()
	if now.Sub(q.loadsPruned) > time.Second {
		maps.DeleteFunc(q.loads, func(_ user, l load) bool { return l.at(now) < time.Millisecond })
		q.loadsPruned = now
	}
	q.loads[j.user()] = load{q.loads[j.user()].at(now) + spent, now}
}
