// Package cpu keeps the process below its container's CPU limit. A process that
// reaches the limit is stopped as a whole for the rest of the period, so one noisy
// sandbox, or a reload, would stall every sandbox for up to 100 ms at a time.
// A Pacer makes the noisy one wait instead.
package cpu

import (
	"context"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// The process aims at these fractions of its limit. The rest is for what cannot wait:
	// quiet subjects, the API and the garbage collector. Less is kept while only one
	// subject, or only background work, is using the CPU.
	targetInCompany = 0.7
	targetAlone     = 0.9

	// burstFraction is how much of a period's quota may be used at once, ahead of the target.
	burstFraction = 0.1

	// Each subject is guaranteed 1/(guaranteeDivisor + 2n) of the target, where n subjects
	// are noisy. So all noisy subjects together are guaranteed less than half of it.
	guaranteeDivisor = 6

	// Many subjects can reach the limit together, although each is within that guarantee. So while the process
	// is far ahead of its target, a subject also counts as noisy if it uses 1/busyDivisor of the target.
	busyDivisor = 256

	// leastGuarantee is the fraction of its guarantee that a subject keeps under any overload.
	leastGuarantee = 0.1

	// savings is for how long a subject can save up its guarantee, to spend it at once.
	savings = 100 * time.Millisecond

	// Reading the process's CPU time is a system call, so it is done once in sampleInterval.
	sampleInterval = 250 * time.Microsecond

	// A subject counts as noisy, or as company, for one to two of these intervals.
	sweepInterval = time.Second

	// maxDebtPeriods bounds a debt, and so a wait.
	maxDebtPeriods = 10

	// Beside noisy subjects, background work is guaranteed a step of yieldStep at 1/yieldDivisor of the target.
	yieldStep    = time.Millisecond
	yieldDivisor = 2

	// background is the name under which Yield counts as company. No subject has this UID.
	background = "\x00background"
)

// Pacer tells work when to wait. It goes by the CPU time that the kernel has counted
// for the whole process. The costs that callers give are estimates, which decide only
// who waits: a subject within its guarantee never does.
//
// A nil Pacer stands for no limit, and lets everything through. A Pacer is safe for
// concurrent use and has no goroutine.
type Pacer struct {
	limit Limit
	now   func() time.Time
	used  func() time.Duration

	mu         sync.Mutex // guards the fields below, and those of the accounts
	accounts   map[string]*account
	noisy      int
	nextSweep  time.Time
	lastExcess time.Time // when a subject was last past its guarantee

	sampled  time.Time
	lastUsed time.Duration

	// paidUntil is when the process's use so far will have been earned at the target rate.
	paidUntil time.Time

	// promisedUntil is the same for the estimates of noisy subjects. It holds back work that
	// starts faster than its cost shows in the CPU time, such as lookups that wait for an upstream.
	promisedUntil time.Time
}

// account is the recent use of one subject.
type account struct {
	paidUntil   time.Time     // when its guarantee will have paid for its estimates
	charged     time.Duration // since the last sweep
	seen, noisy bool          // since the last sweep

	// turn is held by the one goroutine of the subject that sleeps in Wait. Without
	// it, all the subject's goroutines would wake and run at the same moment.
	turn chan struct{}
}

// NewPacer returns nil for a limit that the process cannot reach.
func NewPacer(limit Limit) *Pacer {
	if cores := limit.Cores(); cores == 0 || cores >= float64(runtime.NumCPU()) {
		return nil
	}
	return newPacer(limit, time.Now, processTime)
}

func newPacer(limit Limit, now func() time.Time, used func() time.Duration) *Pacer {
	return &Pacer{limit: limit, now: now, used: used, accounts: map[string]*account{}, lastUsed: used()}
}

func processTime() time.Duration {
	var used unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &used) // every kernel has this clock
	return time.Duration(used.Nano())
}

// Charge notes work for a subject, and returns how long the subject's next work should
// wait, which is at most maxDebtPeriods. cost is a rough estimate of the work's CPU time;
// it should err on the low side. Charge never blocks.
func (p *Pacer) Charge(uid string, cost time.Duration) (wait time.Duration) {
	if p == nil {
		return 0
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	now := p.now()
	a := p.account(uid, now)
	a.charged += cost
	processWait := p.processWait(now)
	a.paidUntil = p.bounded(later(a.paidUntil, now.Add(-savings)).Add(timeToEarn(cost, p.guarantee(processWait))), now)
	pastGuarantee := a.paidUntil.After(now)
	farAhead := processWait > p.limit.Period/2
	busy := timeToEarn(a.charged, p.target()/busyDivisor) > sweepInterval
	if !a.noisy && (pastGuarantee || farAhead && busy) {
		a.noisy = true
		p.noisy++
	}
	if !pastGuarantee {
		return 0
	}
	p.lastExcess = now
	// The estimates count for half, so that on a fast machine they are not what sets the pace.
	p.promisedUntil = p.bounded(later(p.promisedUntil, p.burstStart(now)).Add(timeToEarn(cost/2, p.target())), now)
	return min(a.paidUntil.Sub(now), max(processWait, p.promisedUntil.Sub(now)))
}

// guarantee is in cores. Estimates are low, so the guarantees of several noisy subjects can add up to more than
// the target, and the process's debt then grows. Past half of its bound, the debt shrinks the guarantee. It needs mu.
func (p *Pacer) guarantee(processDebt time.Duration) float64 {
	whole := p.target() / float64(guaranteeDivisor+2*p.noisy)
	if p.noisy < 2 {
		return whole
	}
	room := 1 - float64(processDebt)/float64(p.maxDebt())
	return whole * min(max(2*room, leastGuarantee), 1)
}

// Wait is Charge for a goroutine that can sleep: call it before the work. The goroutines
// of one subject wait in line. It fails only if ctx ends.
func (p *Pacer) Wait(ctx context.Context, uid string, cost time.Duration) error {
	if p == nil {
		return nil
	}
	return p.waitInLine(ctx, uid, func() time.Duration { return p.Charge(uid, cost) })
}

func (p *Pacer) waitInLine(ctx context.Context, uid string, wait func() time.Duration) error {
	p.mu.Lock()
	turn := p.account(uid, p.now()).turn
	p.mu.Unlock()
	select {
	case turn <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	defer func() { <-turn }()
	return sleep(ctx, wait())
}

// Yield is for long work that belongs to no subject, such as a reload. It sleeps while the
// process is ahead of its target. Call it after every millisecond or two of work,
// and hold nothing meanwhile that a lookup needs. It fails only if ctx ends.
func (p *Pacer) Yield(ctx context.Context) error {
	if p == nil {
		return nil
	}
	return p.waitInLine(ctx, background, p.backgroundWait)
}

func (p *Pacer) backgroundWait() time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := p.now()
	wait := p.processWait(now)
	if now.Sub(p.lastExcess) < sweepInterval {
		// Noisy subjects keep the process ahead of its target, so each step would wait as long as they do.
		return min(wait, timeToEarn(yieldStep, p.target()/yieldDivisor))
	}
	return wait
}

// Noisy counts the subjects that have lately used more than their guarantee.
func (p *Pacer) Noisy() int {
	if p == nil {
		return 0
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.sweepIfDue(p.now())
	return p.noisy
}

// account needs mu.
func (p *Pacer) account(uid string, now time.Time) *account {
	p.sweepIfDue(now)
	a := p.accounts[uid]
	if a == nil {
		a = &account{turn: make(chan struct{}, 1)}
		p.accounts[uid] = a
	}
	a.seen = true
	return a
}

// sweepIfDue forgets the subjects that have been idle, and counts the noisy ones again. It needs mu.
func (p *Pacer) sweepIfDue(now time.Time) {
	if !now.After(p.nextSweep) {
		return
	}
	p.nextSweep, p.noisy = now.Add(sweepInterval), 0
	for uid, a := range p.accounts {
		if !a.seen {
			delete(p.accounts, uid)
		}
		a.noisy = a.paidUntil.After(now.Add(-savings / 2))
		a.seen, a.charged = false, 0
		if a.noisy {
			p.noisy++
		}
	}
}

// processWait is how long the process must idle to be back at its target. It needs mu.
func (p *Pacer) processWait(now time.Time) time.Duration {
	if now.Sub(p.sampled) >= sampleInterval {
		used := p.used()
		paidUntil := p.paidUntil.Add(timeToEarn(used-p.lastUsed, p.target()))
		p.paidUntil = p.bounded(later(paidUntil, p.burstStart(now)), now)
		p.sampled, p.lastUsed = now, used
	}
	return max(p.paidUntil.Sub(now), 0)
}

// target is in cores. It needs mu.
func (p *Pacer) target() float64 {
	if len(p.accounts) > 1 {
		return targetInCompany * p.limit.Cores()
	}
	return targetAlone * p.limit.Cores()
}

// burstStart is the time before which unused CPU time is lost.
func (p *Pacer) burstStart(now time.Time) time.Time {
	return now.Add(-time.Duration(burstFraction * float64(p.limit.Period)))
}

// maxDebt is one period for each noisy subject. Each does a piece of work after
// each wait, so the more there are, the longer they must wait. It needs mu.
func (p *Pacer) maxDebt() time.Duration {
	return time.Duration(min(max(p.noisy, 1), maxDebtPeriods)) * p.limit.Period
}

// bounded forgives what is owed beyond maxDebt. It needs mu.
func (p *Pacer) bounded(paidUntil, now time.Time) time.Time {
	if latest := now.Add(p.maxDebt()); paidUntil.After(latest) {
		return latest
	}
	return paidUntil
}

func timeToEarn(cost time.Duration, cores float64) time.Duration {
	return time.Duration(float64(cost) / cores)
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

// sleep skips a wait that is shorter than a timer's precision. The debt stays, so a later wait is longer.
func sleep(ctx context.Context, wait time.Duration) error {
	if wait < time.Millisecond {
		return nil
	}
	timer := time.NewTimer(wait)
	defer timer.Stop()
	select {
	case <-timer.C:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
