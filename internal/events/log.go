package events

import (
	"context"
	"hash/maphash"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"fastlet-egress/internal/background"
	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/policy"
)

// A subject has a token bucket and a lane of the queue for each verdict and each novelty. An event whose
// own bucket is empty may use that of a lesser novelty, but never the other way round. So repeats
// cannot keep out a new name, nor invented subdomains a new domain, nor allowed events a denial.
var noveltyLimits = [novelties]struct{ burst, laneBytes int }{
	newDomain: {200, 96 << 10},
	newTarget: {200, 96 << 10},
	repeat:    {50, 32 << 10},
}

const (
	// linePeriod is how long a bucket takes to regain one token.
	linePeriod = 200 * time.Millisecond

	// All subjects together stay within these.
	podLineBurst      = 1024
	podLinesPerSecond = 200

	// reportPeriod is how long left-out events wait for a line of their subject to count them.
	// Then they get a line of their own.
	reportPeriod = 10 * time.Second
)

// logSink writes events to the log. Its two goroutines live as long as run.
type logSink struct {
	log        *zap.Logger
	enabled    bool
	start      time.Time
	skip       atomic.Pointer[policy.List]
	queue      queue
	sightings  sightings
	suppressed prometheus.Counter

	mu         sync.Mutex // guards unreported, and is taken after a subject's lock
	unreported []*subjectState
}

// subjectLog is what the log keeps about one subject.
type subjectLog struct {
	// fullAt is when each token bucket is full again, counted from logSink.start.
	// A rate.Limiter would cost more than the rest of Record.
	fullAt [verdicts][novelties]time.Duration

	leftOut leftOut
	listed  bool // in logSink.unreported
}

func newLogSink(memory *budget.Account, reg prometheus.Registerer, log *zap.Logger) *logSink {
	var lanes []int
	for range verdicts {
		for _, limits := range noveltyLimits {
			lanes = append(lanes, limits.laneBytes)
		}
	}
	memory.Force(budget.Cost{Heap: sightingBytes})
	return &logSink{
		log: log, enabled: log.Core().Enabled(zap.InfoLevel), start: time.Now(),
		queue: newQueue(memory, lanes...), sightings: sightings{seed: maphash.MakeSeed()},
		suppressed: promauto.With(reg).NewCounter(prometheus.CounterOpts{
			Name: "egress_log_lines_suppressed_total", Help: "Decisions that were not logged because their subject was over its rate.",
		}),
	}
}

func (k *logSink) accept(e Event, subject *subjectState) {
	if !k.enabled {
		return
	}
	// What an audit rule would deny has still been allowed, so it gets both lines.
	if e.WouldDeny != "" {
		k.offer(&e, subject)
		e.WouldDeny = ""
	}
	if k.shouldLog(&e) {
		k.offer(&e, subject)
	}
}

func (k *logSink) shouldLog(e *Event) bool {
	if !e.routine() {
		return true
	}
	if e.Kind == OpenFlow || e.Kind == Lookup && len(e.Addrs) == 0 && (e.SearchList || e.Cached || e.Incidental || e.Type == "AAAA") {
		return false
	}
	if skip := k.skip.Load(); skip != nil && e.Name != "" {
		_, skipped := skip.MatchName(e.Name)
		return !skipped
	}
	return true
}

// offer queues an event, or counts it as left out. It needs subject.mu.
func (k *logSink) offer(e *Event, subject *subjectState) {
	state, now, v := &subject.log, e.Time.Sub(k.start), e.verdict()
	found, howNew := k.sightings.look(e, now)
	for n := howNew; n < novelties; n++ {
		fullAt, burst := &state.fullAt[v][n], noveltyLimits[n].burst
		if e.foundNoAddress() {
			burst /= 2 // anybody can invent names, so the other half is kept for those that exist
		}
		if *fullAt-now >= time.Duration(burst)*linePeriod {
			continue
		}
		if k.queue.put(&queuedEvent{Event: *e, lane: int(v)*int(novelties) + int(n), identity: subject.identity.Load(), leftOut: state.leftOut}) {
			*fullAt = max(*fullAt, now) + linePeriod
			state.leftOut = leftOut{}
			k.sightings.note(found, howNew)
			return
		}
	}
	k.suppressed.Inc()
	state.leftOut.count(v, howNew)
	if !state.listed {
		state.listed = true
		k.mu.Lock()
		defer k.mu.Unlock()
		k.unreported = append(k.unreported, subject)
	}
}

func (k *logSink) run(ctx context.Context) {
	pace := rate.NewLimiter(podLinesPerSecond, podLineBurst)
	var reporter sync.WaitGroup
	reporter.Go(func() { background.Every(ctx, reportPeriod, func() { k.reportLeftOut(ctx, pace) }) })
	for pace.Wait(ctx) == nil {
		if e, ok := k.queue.take(ctx); ok {
			k.write(&e)
		}
	}
	reporter.Wait()

	// The last decisions before a stop are the ones that somebody will look for.
	for range len(k.queue.events) {
		e, _ := k.queue.take(context.Background())
		k.write(&e)
	}
	k.reportLeftOut(ctx, pace)
}

func (k *logSink) write(e *queuedEvent) {
	if line := k.log.Check(zap.InfoLevel, verdictLines[e.verdict()].message); line != nil {
		line.Time = e.Time // the event may have queued for some seconds
		line.Write(e.fields()...)
	}
}

// reportLeftOut writes a line for each subject with left-out events that no line has counted, even if the subject has gone.
// Subjects can come and go faster than the pace allows lines. Those whose history has been dropped then share one line, or the list would grow for ever.
func (k *logSink) reportLeftOut(ctx context.Context, pace *rate.Limiter) {
	k.mu.Lock()
	subjects := k.unreported
	k.unreported = nil
	k.mu.Unlock()

	var ofForgotten leftOut
	for _, subject := range subjects {
		subject.mu.Lock()
		counts, forgotten := subject.log.leftOut, subject.forgotten
		subject.log.leftOut, subject.log.listed = leftOut{}, false
		subject.mu.Unlock()
		if forgotten && pace.Tokens() < 1 {
			ofForgotten.add(counts)
		} else {
			k.report(ctx, pace, counts, SubjectFields(subject.uid, *subject.identity.Load()))
		}
	}
	k.report(ctx, pace, ofForgotten, nil)
}

func (k *logSink) report(ctx context.Context, pace *rate.Limiter, counts leftOut, who []zap.Field) {
	if counts.all == 0 {
		return
	}
	_ = pace.Wait(ctx) // at a stop it fails at once, and the line is still written
	fields := slices.Concat([]zap.Field{zap.String("opensandbox.event", "egress.suppressed")}, who, counts.fields())
	k.log.Info("egress decisions were left out of the log", fields...)
}
