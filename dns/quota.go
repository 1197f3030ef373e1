package dns

import (
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"fastlet-egress/internal/budget"
)

// smallAnswer is the size of answer that the costs of a query and of a connection include.
const smallAnswer = 4 << 10

// queryLimits are for queries that wait. Each has a goroutine and perhaps a small answer.
func queryLimits(cfg Config) budget.Limits {
	return budget.Limits{
		Total: 4096, Max: cfg.QueriesPerSubject, Guaranteed: 8, Minimum: 2,
		Account: cfg.Memory, UnitCost: budget.Cost{Heap: 6*budget.KiB + smallAnswer},
	}
}

// connectionCost is a goroutine, one query and its reply, and the socket's buffers.
// The kernel lets a send buffer overshoot by one segment of up to 64 KiB.
var connectionCost = budget.Cost{
	Heap:   8*budget.KiB + maxDatagram + smallAnswer,
	Kernel: 2*tcpReceiveBuffer + 2*tcpSendBuffer + 64*budget.KiB,
}

func connectionLimits(cfg Config) budget.Limits {
	return budget.Limits{Total: 1024, Max: cfg.ConnectionsPerSubject, Guaranteed: 2, Minimum: 1, Account: cfg.Memory, UnitCost: connectionCost}
}

// unknownConnections is for all unknown sources together, since they may use any address.
const unknownConnections = 8

func unknownSourceLimits(cfg Config) budget.Limits {
	return budget.Limits{Max: unknownConnections, Account: cfg.Memory, UnitCost: connectionCost}
}

// largeAnswerLimits are in bytes.
func largeAnswerLimits(cfg Config) budget.Limits {
	return budget.Limits{Guaranteed: 512 << 10, Minimum: 32 << 10, Account: cfg.Memory, UnitCost: budget.Cost{Heap: 1}}
}

// A subject that is refused floodRefusals times within floodWindow is not waiting
// for its answers. While it keeps that up it gets a part of its quota, since the
// work on a whole quota would keep the others' queries waiting for the processor.
const (
	floodRefusals = 2000
	floodWindow   = time.Second
	floodDivisor  = 16
)

// quota is a budget.Quota that counts its refusals, and gives less to a subject that floods.
type quota struct {
	*budget.Quota
	floodMax int
	refused  prometheus.Counter
	now      func() time.Time

	mu                   sync.Mutex // guards the fields below
	windowEnd            time.Time
	refusals, lastWindow map[string]int // by UID
}

func newQuota(limits budget.Limits, refused prometheus.Counter, now func() time.Time) *quota {
	return &quota{Quota: budget.NewQuota(limits), floodMax: max(limits.Max/floodDivisor, limits.Guaranteed), refused: refused, now: now}
}

// take reports whether the subject may have one more. It never waits.
func (q *quota) take(uid string) bool {
	if q.Held(uid) >= q.floodMax && q.floods(uid) || q.Take(uid, 1) != nil {
		q.countRefusal(uid)
		return false
	}
	return true
}

func (q *quota) release(uid string) { q.Release(uid, 1) }

func (q *quota) countRefusal(uid string) {
	q.refused.Inc()
	q.mu.Lock()
	defer q.mu.Unlock()
	q.advanceWindow()
	q.refusals[uid]++
}

func (q *quota) floods(uid string) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.advanceWindow()
	return max(q.refusals[uid], q.lastWindow[uid]) >= floodRefusals
}

// advanceWindow needs mu.
func (q *quota) advanceWindow() {
	now := q.now()
	if now.Before(q.windowEnd) {
		return
	}
	if now.Sub(q.windowEnd) >= floodWindow {
		clear(q.refusals)
	}
	q.lastWindow, q.refusals, q.windowEnd = q.refusals, map[string]int{}, now.Add(floodWindow)
}
