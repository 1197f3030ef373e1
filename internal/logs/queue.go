package logs

import (
	"io"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"fastlet-egress/internal/budget"
)

// Errors have a quota of their own, so that no other line can keep one out. A quota
// is divided between the places in the code that log, so a noisy one takes half at most.
var (
	errorLimits = budget.Limits{Total: 512 << 10, Guaranteed: 16 << 10, Minimum: 4 << 10}
	otherLimits = budget.Limits{Total: 1 << 20, Guaranteed: 16 << 10, Minimum: 4 << 10}
)

// flushTimeout is how long flush waits for all lines, and then again for the errors alone.
const flushTimeout = 400 * time.Millisecond

// lossPeriod keeps the lines that report a loss from adding to a slow reader's backlog.
const lossPeriod = 10 * time.Second

type line struct {
	text    []byte
	source  string // the file and line that logged it
	isError bool
}

// queue holds lines until out takes them. put starts a goroutine, which ends when the queue is empty.
type queue struct {
	out            io.Writer
	dropped        prometheus.Counter
	errors, others *budget.Quota // in bytes

	unreported atomic.Uint64 // dropped lines that the log has not told of yet
	encodeLoss func(lines uint64) []byte
	reportedAt time.Time // belongs to the goroutine

	mu      sync.Mutex // guards the fields below, and is never held during a write
	lines   []line
	drained chan struct{} // closed when the goroutine ends; nil while there is none
}

func newQueue(out io.Writer, dropped prometheus.Counter, encodeLoss func(uint64) []byte) *queue {
	return &queue{out: out, dropped: dropped, encodeLoss: encodeLoss, errors: budget.NewQuota(errorLimits), others: budget.NewQuota(otherLimits)}
}

func (q *queue) quotaOf(l line) *budget.Quota {
	if l.isError {
		return q.errors
	}
	return q.others
}

func (q *queue) drop() {
	q.dropped.Inc()
	q.unreported.Add(1)
}

// put never waits.
func (q *queue) put(l line) {
	if q.quotaOf(l).Take(l.source, len(l.text)) != nil {
		q.drop()
		return
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	q.lines = append(q.lines, l)
	if q.drained == nil {
		q.drained = make(chan struct{})
		go q.drain()
	}
}

// drain writes each line by itself, since a pipe keeps only short writes in one piece.
func (q *queue) drain() {
	for {
		l, ok := q.next()
		if !ok {
			return
		}
		if _, err := q.out.Write(l.text); err != nil {
			q.drop()
		}
		q.quotaOf(l).Release(l.source, len(l.text))
		q.reportLoss()
	}
}

// reportLoss writes how many lines were dropped: once in a lossPeriod, and when the reader has caught up.
func (q *queue) reportLoss() {
	if q.unreported.Load() == 0 || time.Since(q.reportedAt) < lossPeriod && !q.isEmpty() {
		return
	}
	lost := q.unreported.Swap(0)
	if _, err := q.out.Write(q.encodeLoss(lost)); err != nil {
		q.unreported.Add(lost)
	}
	q.reportedAt = time.Now()
}

func (q *queue) isEmpty() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return len(q.lines) == 0
}

// next takes the oldest line. If there is none, the goroutine counts as ended.
func (q *queue) next() (line, bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.lines) == 0 {
		close(q.drained)
		q.lines, q.drained = nil, nil
		return line{}, false
	}
	oldest := q.lines[0]
	q.lines[0] = line{}
	q.lines = q.lines[1:]
	return oldest, true
}

// flush gives the reader a moment to take what is queued. A slow reader then gets
// only the errors, which say why the process ends.
func (q *queue) flush() {
	if !q.awaitDrained() {
		q.keepOnlyErrors()
		q.awaitDrained()
	}
}

func (q *queue) awaitDrained() bool {
	q.mu.Lock()
	drained := q.drained
	q.mu.Unlock()
	if drained == nil {
		return true
	}
	select {
	case <-drained:
		return true
	case <-time.After(flushTimeout):
		return false
	}
}

func (q *queue) keepOnlyErrors() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.lines = slices.DeleteFunc(q.lines, func(l line) bool {
		if !l.isError {
			q.others.Release(l.source, len(l.text))
			q.drop()
		}
		return !l.isError
	})
}
