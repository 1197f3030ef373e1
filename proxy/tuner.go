package proxy

import (
	"sync"
	"time"

	"fastlet-egress/internal/budget"
)

// The sizes of a direction's socket buffers. Left to the kernel, one stalled download
// holds more than 10 MiB, which counts against the container's memory limit.
const (
	smallBuffer  = 16 * budget.KiB // what every relay has
	splicingFrom = 256 * budget.KiB
	largestNear  = 512 * budget.KiB // towards the client, which is never far away

	// spliceOvershoot is how far one splice or large write can take a send queue past its limit.
	spliceOvershoot = 64 * budget.KiB
)

// bufferSteps are the sizes that a direction goes through. With the last, the window is no smaller
// than what a Linux server sends ahead by default.
var bufferSteps = []budget.Bytes{smallBuffer, 64 * budget.KiB, splicingFrom, budget.MiB, 4 * budget.MiB, 5 * budget.MiB}

// bufferQuota counts, in bytes, the socket buffers that subjects have beyond the small
// ones. It is safe for concurrent use.
type bufferQuota struct {
	quota             *budget.Quota
	memory            *budget.Account
	total, perSubject budget.Bytes
}

// newBufferQuota leaves half of the account to relays, as a refused connection is worse than a slow one.
func newBufferQuota(cfg Config) *bufferQuota {
	total, perSubject := cfg.Memory.Most()/2, cfg.Memory.Most()/5
	if cfg.Sidecar {
		perSubject = total
	}
	return &bufferQuota{memory: cfg.Memory, total: total, perSubject: perSubject, quota: cfg.newQuota(budget.Limits{
		Total: int(total), Guaranteed: int(2 * budget.MiB), Max: int(perSubject), Account: cfg.Memory, UnitCost: budget.Cost{Kernel: 1},
	})}
}

// take gives one relay at most a third of what its subject has left, so that the
// subject's first downloads leave something for its later ones.
func (q *bufferQuota) take(uid string, amount budget.Bytes) bool {
	left := q.perSubject - budget.Bytes(q.quota.Held(uid))
	return amount <= left/3 && q.quota.Take(uid, int(amount)) == nil
}

// isShort reports whether a subject's idle buffers may soon keep another relay from growing or from starting.
func (q *bufferQuota) isShort(uid string) bool {
	return budget.Bytes(q.quota.Held(uid)) > q.perSubject/2 || budget.Bytes(q.quota.InUse()) > q.total/8*3 || q.memory.Left() < q.total
}

// tuner sizes the socket buffers of one direction, in place of the kernel's auto-tuning. It grows
// them while they limit the throughput, and charges the quota first. A stalled direction keeps its
// buffers and stays charged for them. While they are large, a timer runs review. The conn stops it.
type tuner struct {
	conn     *conn
	from, to *socket // one is nil if the interceptor is in between

	mu      sync.Mutex // guards the fields below
	step    int        // in bufferSteps
	stopped bool
	timer   *time.Timer

	burst      budget.Bytes // moved since burstStart
	burstStart time.Time

	sinceReview budget.Bytes
	idleReviews int
}

func (c *conn) newTuner(from, to *socket) *tuner {
	c.mu.Lock()
	defer c.mu.Unlock()
	t := &tuner{conn: c, from: from, to: to, stopped: c.ended}
	c.tuners = append(c.tuners, t)
	if from != nil && from.largeFirstWindow {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.grow()
	}
	return t
}

func (t *tuner) size() budget.Bytes { return bufferSteps[t.step] }

// sizeFor is the size of a socket's buffer at one step. It is zero for no socket.
func (t *tuner) sizeFor(s *socket, size budget.Bytes) budget.Bytes {
	switch s {
	case nil:
		return 0
	case t.conn.client:
		return min(size, largestNear)
	}
	return size
}

// cost is the most that the kernel holds for the direction at one step.
func (t *tuner) cost(size budget.Bytes) budget.Bytes {
	cost := t.sizeFor(t.from, size) + t.sizeFor(t.to, size)
	if size >= splicingFrom && t.to != nil {
		cost += spliceOvershoot
	}
	if size >= splicingFrom && t.to != nil && t.from != nil {
		cost += pipeSize
	}
	return cost
}

// moved grows the buffers if half of their size has passed within a few round trips.
// That is the pace of a sender that is held back by the window.
func (t *tuner) moved(n budget.Bytes) {
	const roundTrips, schedulingDelay = 4, 2 * time.Millisecond
	t.mu.Lock()
	defer t.mu.Unlock()
	t.sinceReview += n
	if t.step == len(bufferSteps)-1 {
		return
	}
	if t.burst == 0 {
		t.burstStart = time.Now()
	}
	t.burst += n
	if t.burst < t.size()/2 {
		return
	}
	t.burst = 0
	allowed := schedulingDelay
	for _, s := range []*socket{t.from, t.to} {
		if s != nil {
			allowed += roundTrips * s.roundTrip()
		}
	}
	if time.Since(t.burstStart) <= allowed {
		t.grow()
	}
}

func (t *tuner) grow() {
	larger := bufferSteps[t.step+1]
	if t.stopped || !t.conn.server.buffers.take(t.conn.uid, t.cost(larger)-t.cost(t.size())) {
		return
	}
	t.step, t.idleReviews = t.step+1, 0
	t.apply(larger)
	t.scheduleReview()
}

func (t *tuner) scheduleReview() {
	t.sinceReview = 0
	switch {
	case t.step == 0:
	case t.timer == nil:
		t.timer = time.AfterFunc(t.conn.server.timeouts.review, t.review)
	default:
		t.timer.Reset(t.conn.server.timeouts.review)
	}
}

// review shrinks buffers that are hardly used by one step. It waits long unless memory is short, because
// a window cannot be taken back: the peer's next burst may overflow the buffer, and has to be sent again.
func (t *tuner) review() {
	const patience = 300 // reviews
	t.mu.Lock()
	defer t.mu.Unlock()
	defer t.scheduleReview()
	if t.step == 0 || t.sinceReview >= t.size()/2 {
		t.idleReviews = 0
		return
	}
	t.idleReviews++
	if t.idleReviews < patience && !t.conn.server.buffers.isShort(t.conn.uid) || !t.queuesEmpty() {
		return
	}
	t.apply(bufferSteps[t.step-1])
	if !t.queuesEmpty() {
		t.apply(t.size()) // bytes have just arrived
		return
	}
	t.releaseDownTo(t.step - 1)
}

func (t *tuner) queuesEmpty() bool {
	return (t.from == nil || t.from.receiveQueueEmpty()) && (t.to == nil || t.to.sendQueueEmpty())
}

// apply ignores errors, which mean that the socket is closed.
func (t *tuner) apply(size budget.Bytes) {
	if t.from != nil {
		_ = t.from.setReceiveBuffer(t.sizeFor(t.from, size))
	}
	if t.to != nil {
		_ = t.to.setSendBuffer(t.sizeFor(t.to, size))
	}
}

func (t *tuner) releaseDownTo(step int) {
	t.conn.server.buffers.quota.Release(t.conn.uid, int(t.cost(t.size())-t.cost(bufferSteps[step])))
	t.step, t.burst = step, 0
}

// stop gives the charge back, once the sockets are closed.
func (t *tuner) stop() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.stopped = true
	if t.timer != nil {
		t.timer.Stop()
		t.releaseDownTo(0)
	}
}
