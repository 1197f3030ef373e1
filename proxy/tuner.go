package proxy

import (
	"time"

	"fastlet-egress/internal/budget"
)

// The sizes of a direction's socket buffers. Left to the kernel, one stalled download
// holds more than 10 MiB, which counts against the container's memory limit.
const (
	smallBuffer  = 16 * budget.KiB // what every relay has
	splicingFrom = 256 * budget.KiB
	largestNear  = 512 * budget.KiB // towards the client, which is never far away
	largestFar   = 4 * budget.MiB
	growthFactor = 4

	// spliceOvershoot is how far one splice can take a send queue past its limit.
	spliceOvershoot = 64 * budget.KiB
)

// bufferCost is the most that the kernel holds for a direction whose buffers have this size.
func bufferCost(size budget.Bytes) budget.Bytes {
	cost := size + min(size, largestNear)
	if size >= splicingFrom {
		cost += pipeSize + spliceOvershoot
	}
	return cost
}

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
// buffers and stays charged for them. Only the direction's goroutine uses its tuner.
type tuner struct {
	conn     *conn
	from, to *socket
	size     budget.Bytes

	burst      budget.Bytes // moved since burstStart
	burstStart time.Time

	sinceReview budget.Bytes
	idleReviews int
}

// moved grows the buffers if half of their size has passed within a few round trips.
// That is the pace of a sender that is held back by the window.
func (t *tuner) moved(n budget.Bytes) {
	const roundTrips, schedulingDelay = 4, 2 * time.Millisecond
	t.sinceReview += n
	if t.size == largestFar {
		return
	}
	if t.burst == 0 {
		t.burstStart = time.Now()
	}
	t.burst += n
	if t.burst < t.size/2 {
		return
	}
	t.burst = 0
	if time.Since(t.burstStart) <= schedulingDelay+roundTrips*(t.from.roundTrip()+t.to.roundTrip()) {
		t.grow()
	}
}

func (t *tuner) grow() {
	larger := t.size * growthFactor
	if t.conn.server.buffers.take(t.conn.uid, bufferCost(larger)-bufferCost(t.size)) {
		t.size, t.idleReviews = larger, 0
		t.apply(larger)
		t.scheduleReview()
	}
}

// scheduleReview makes the pump's read fail with a timeout, upon which the direction calls review.
func (t *tuner) scheduleReview() {
	var deadline time.Time
	if t.size > smallBuffer {
		deadline = time.Now().Add(t.conn.server.timeouts.review)
	}
	t.sinceReview = 0
	_ = t.from.SetReadDeadline(deadline)
}

// review shrinks buffers that are hardly used by one step. It waits long unless memory is short, because
// a window cannot be taken back: the peer's next burst may overflow the buffer, and has to be sent again.
func (t *tuner) review() {
	const patience = 300 // reviews
	defer t.scheduleReview()
	if t.sinceReview >= t.size/2 {
		t.idleReviews = 0
		return
	}
	t.idleReviews++
	if t.idleReviews < patience && !t.conn.server.buffers.isShort(t.conn.uid) || !t.queuesEmpty() {
		return
	}
	smaller := t.size / growthFactor
	t.apply(smaller)
	if !t.queuesEmpty() {
		t.apply(t.size) // bytes have just arrived
		return
	}
	t.releaseDownTo(smaller)
}

func (t *tuner) queuesEmpty() bool { return t.from.receiveQueueEmpty() && t.to.sendQueueEmpty() }

// apply ignores errors, which mean that the socket is closed.
func (t *tuner) apply(size budget.Bytes) {
	receive, send := size, min(size, largestNear)
	if t.from == t.conn.client {
		receive, send = send, receive
	}
	_ = t.from.setReceiveBuffer(receive)
	_ = t.to.setSendBuffer(send)
}

// releaseDownTo gives back part of the charge. The buffers must have that size already, or the sockets be closed.
func (t *tuner) releaseDownTo(size budget.Bytes) {
	t.conn.server.buffers.quota.Release(t.conn.uid, int(bufferCost(t.size)-bufferCost(size)))
	t.size, t.burst = size, 0
}
