package dns

import (
	"sync"

	"github.com/prometheus/client_golang/prometheus"
)

// limits share out something scarce. Once the pod as a whole has reached busy,
// a subject gets no more than floor, so the rest of total is kept for quiet ones.
type limits struct {
	share, floor int // for one subject
	busy, total  int // for the pod
}

// The gap between busy and total holds the floors of 256 subjects.
func queryLimits(share int) limits { return limits{share: share, floor: 8, busy: 2048, total: 4096} }
func connectionLimits(share int) limits {
	return limits{share: share, floor: 2, busy: 512, total: 1024}
}

// Unknown sources may use any address, so they all count as one subject.
func strangerLimits() limits { return limits{share: 32, floor: 32, busy: 32, total: 32} }

// quota counts what each subject holds. It keeps nothing for one that holds nothing.
type quota struct {
	limits
	refused prometheus.Counter

	mu    sync.Mutex
	held  map[string]int // by UID
	inUse int
}

func newQuota(l limits, refused prometheus.Counter) *quota {
	return &quota{limits: l, refused: refused, held: map[string]int{}}
}

// take reports whether the subject may have one more. It never waits.
func (q *quota) take(uid string) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	held := q.held[uid]
	if held >= q.share || q.inUse >= q.total || q.inUse >= q.busy && held >= q.floor {
		q.refused.Inc()
		return false
	}
	q.held[uid]++
	q.inUse++
	return true
}

func (q *quota) release(uid string) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.inUse--
	if q.held[uid]--; q.held[uid] == 0 {
		delete(q.held, uid)
	}
}
