package dns

import (
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// limits divide a resource between subjects. Once the pod as a whole has reached busy,
// a subject gets no more than guaranteed, so the rest of total is kept for quiet ones.
type limits struct {
	perSubject, guaranteed int // for one subject
	busy, total            int // for the pod
}

// The gap between busy and total holds what is guaranteed to 256 subjects.
func queryLimits(perSubject int) limits {
	return limits{perSubject: perSubject, guaranteed: 8, busy: 2048, total: 4096}
}
func connectionLimits(perSubject int) limits {
	return limits{perSubject: perSubject, guaranteed: 2, busy: 512, total: 1024}
}

// Unknown sources may use any address, so they all count as one subject.
func unknownSourceLimits() limits { return limits{perSubject: 32, guaranteed: 32, busy: 32, total: 32} }

// A subject that is refused floodRefusals times within floodWindow is not waiting
// for its answers. While it keeps that up it gets a part of its quota, since the
// work on a whole quota would keep the others' queries waiting for the processor.
const (
	floodRefusals = 2000
	floodWindow   = time.Second
	floodDivisor  = 16
)

// quota counts what each subject holds, and how often it was refused recently.
type quota struct {
	limits
	refused prometheus.Counter

	mu    sync.Mutex
	held  map[string]int // by UID
	inUse int

	now                  func() time.Time
	windowEnd            time.Time
	refusals, lastWindow map[string]int
}

func newQuota(l limits, refused prometheus.Counter, now func() time.Time) *quota {
	return &quota{limits: l, refused: refused, held: map[string]int{}, now: now, refusals: map[string]int{}}
}

// take reports whether the subject may have one more. It never waits.
func (q *quota) take(uid string) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	held, perSubject := q.held[uid], q.perSubject
	if held >= q.guaranteed && q.floods(uid) {
		perSubject /= floodDivisor
	}
	if held >= perSubject || q.inUse >= q.total || q.inUse >= q.busy && held >= q.guaranteed {
		q.refused.Inc()
		q.refusals[uid]++
		return false
	}
	q.held[uid]++
	q.inUse++
	return true
}

func (q *quota) floods(uid string) bool {
	if now := q.now(); !now.Before(q.windowEnd) {
		if now.Sub(q.windowEnd) >= floodWindow {
			clear(q.refusals)
		}
		q.lastWindow, q.refusals, q.windowEnd = q.refusals, map[string]int{}, now.Add(floodWindow)
	}
	return max(q.refusals[uid], q.lastWindow[uid]) >= floodRefusals
}

func (q *quota) release(uid string) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.inUse--
	if q.held[uid]--; q.held[uid] == 0 {
		delete(q.held, uid)
	}
}
