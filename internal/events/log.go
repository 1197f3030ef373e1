package events

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/policy"
)

// A subject may log lineBurst lines at once and then one each linePeriod. Its routine
// events and its denials are limited apart. All subjects together stay within podLinesPerSecond.
const (
	lineBurst         = 50
	linePeriod        = 200 * time.Millisecond
	podLineBurst      = 1024
	podLinesPerSecond = 200
)

// Identity is what the Fastlet calls a sandbox. Both parts may be empty.
type Identity struct{ Name, Namespace string }

// SubjectFields returns the fields by which every log line names its subject. It leaves out the empty ones.
func SubjectFields(uid string, id Identity) []zap.Field {
	return appendTexts(nil, text{"subject", uid}, text{"sandbox.name", id.Name}, text{"sandbox.namespace", id.Namespace})
}

type text struct{ key, value string }

func appendTexts(fields []zap.Field, texts ...text) []zap.Field {
	for _, each := range texts {
		if each.value != "" {
			fields = append(fields, zap.String(each.key, each.value))
		}
	}
	return fields
}

// logSink writes events to the log.
type logSink struct {
	log        *zap.Logger
	enabled    bool
	start      time.Time
	skip       atomic.Pointer[policy.List]
	queue      queue
	suppressed prometheus.Counter
}

// logLimiter is a token bucket, kept as one time because a rate.Limiter would
// cost more than the rest of Record.
type logLimiter struct {
	fullAt     time.Duration // when the bucket is full again, counted from logSink.start
	suppressed uint64
}

func newLogSink(memory *budget.Account, reg prometheus.Registerer, log *zap.Logger) *logSink {
	return &logSink{
		log: log, enabled: log.Core().Enabled(zap.InfoLevel), start: time.Now(), queue: newQueue(memory),
		suppressed: promauto.With(reg).NewCounter(prometheus.CounterOpts{
			Name: "egress_log_lines_suppressed_total", Help: "Decisions that were not logged because their subject was over its rate.",
		}),
	}
}

func (k *logSink) accept(e Event, subject *subjectState) {
	if !k.enabled || !k.shouldLog(&e) {
		return
	}
	limiter := &subject.notableLog
	if e.routine() {
		limiter = &subject.routineLog
	}
	now := e.Time.Sub(k.start)
	if limiter.fullAt-now >= lineBurst*linePeriod || !k.queue.put(&e, limiter.suppressed) {
		limiter.suppressed++
		k.suppressed.Inc()
		return
	}
	limiter.fullAt, limiter.suppressed = max(limiter.fullAt, now)+linePeriod, 0
}

func (k *logSink) shouldLog(e *Event) bool {
	if !e.routine() {
		return true
	}
	if e.Kind == Lookup && len(e.Addrs) == 0 && (e.SearchList || e.Cached || e.Incidental || e.Type == "AAAA") {
		return false
	}
	if skip := k.skip.Load(); skip != nil && e.Name != "" {
		_, skipped := skip.MatchName(e.Name)
		return !skipped
	}
	return true
}

func (k *logSink) run(ctx context.Context) {
	pace := rate.NewLimiter(podLinesPerSecond, podLineBurst)
	for pace.Wait(ctx) == nil {
		if e, ok := k.queue.take(ctx); ok {
			k.write(&e)
		}
	}
	// The last decisions before a stop are the ones that somebody will look for.
	for range len(k.queue.events) {
		e := <-k.queue.events
		k.write(&e)
	}
}

func (k *logSink) write(e *queuedEvent) {
	message, event := "egress outbound", "egress.outbound"
	if !e.Allowed {
		message, event = "egress denied", "egress.denied"
	}
	fields := []zap.Field{zap.String("opensandbox.event", event), zap.String("kind", string(e.Kind)), zap.Stringer("source", e.Source)}
	for _, text := range [][2]string{
		{"subject", e.Subject}, {"rule", e.Rule}, {"target.host", string(e.Name)}, {"type", e.Type}, {"protocol", e.Protocol},
		{"method", e.Method}, {"path", e.Path}, {"error", e.Error},
	} {
		if text[1] != "" {
			fields = append(fields, zap.String(text[0], text[1]))
		}
	}
	if len(e.Addrs) > 0 {
		fields = append(fields, zap.Stringers("target.ips", e.Addrs))
	}
	if e.Destination.IsValid() {
		fields = append(fields, zap.Strings("target.ips", []string{e.Destination.Addr().String()}), zap.Uint16("target.port", e.Destination.Port()))
	}
	if e.Status != 0 {
		fields = append(fields, zap.Int("status", e.Status))
	}
	if len(e.Bindings) > 0 {
		fields = append(fields, zap.Strings("bindings", e.Bindings))
	}
	if e.suppressed > 0 {
		fields = append(fields, zap.Uint64("suppressed", e.suppressed))
	}
	k.log.Info(message, fields...)
}
