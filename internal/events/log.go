package events

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"fastlet-egress/internal/policy"
)

// Each lane of a subject may log lineBurst lines at once and then one each
// linePeriod. All together stay within podLinesPerSecond.
const (
	lineBurst         = 50
	linePeriod        = 200 * time.Millisecond
	podLinesPerSecond = 200
)

// logbook writes events to the log.
type logbook struct {
	log        *zap.Logger
	enabled    bool
	start      time.Time
	skip       atomic.Pointer[policy.List]
	queue      outbox
	suppressed prometheus.Counter
}

// logShare is one lane's allowance. It is a bare deadline because a
// rate.Limiter would cost more than the rest of Record.
type logShare struct {
	sender
	paidUntil  time.Duration // since the logbook's start
	suppressed uint64
}

func newLogbook(reg prometheus.Registerer, log *zap.Logger) *logbook {
	return &logbook{
		log: log, enabled: log.Core().Enabled(zap.InfoLevel), start: time.Now(), queue: make(outbox, allPlaces),
		suppressed: promauto.With(reg).NewCounter(prometheus.CounterOpts{
			Name: "egress_log_lines_suppressed_total", Help: "Decisions that were not logged because their subject was over its rate.",
		}),
	}
}

func (b *logbook) offer(e *Event, share *logShare) {
	if !b.enabled || !b.worthALine(e) {
		return
	}
	now := e.Time.Sub(b.start)
	if share.paidUntil-now >= lineBurst*linePeriod || !b.queue.put(e, share.suppressed, &share.sender) {
		share.suppressed++
		b.suppressed.Inc()
		return
	}
	share.paidUntil, share.suppressed = max(share.paidUntil, now)+linePeriod, 0
}

func (b *logbook) worthALine(e *Event) bool {
	if !e.routine() {
		return true
	}
	if e.Kind == Lookup && len(e.Addrs) == 0 && (e.SearchList || e.Cached) {
		return false
	}
	if skip := b.skip.Load(); skip != nil && e.Name != "" {
		_, skipped := skip.MatchName(e.Name)
		return !skipped
	}
	return true
}

func (b *logbook) run(ctx context.Context) {
	pace := rate.NewLimiter(podLinesPerSecond, allPlaces)
	for pace.Wait(ctx) == nil {
		if l, ok := b.queue.take(ctx); ok {
			b.write(&l)
		}
	}
	// The last decisions before a stop are the ones that somebody will look for.
	for range len(b.queue) {
		l := <-b.queue
		b.write(&l)
	}
}

func (b *logbook) write(l *letter) {
	message, event := "egress outbound", "egress.outbound"
	if !l.Allowed {
		message, event = "egress denied", "egress.denied"
	}
	fields := []zap.Field{zap.String("opensandbox.event", event), zap.String("kind", string(l.Kind)), zap.Stringer("source", l.Source)}
	for _, text := range [][2]string{
		{"subject", l.Subject}, {"rule", l.Rule}, {"target.host", string(l.Name)}, {"type", l.Type}, {"protocol", l.Protocol}, {"error", l.Error},
	} {
		if text[1] != "" {
			fields = append(fields, zap.String(text[0], text[1]))
		}
	}
	if len(l.Addrs) > 0 {
		fields = append(fields, zap.Stringers("target.ips", l.Addrs))
	}
	if l.Destination.IsValid() {
		fields = append(fields, zap.Strings("target.ips", []string{l.Destination.Addr().String()}), zap.Uint16("target.port", l.Destination.Port()))
	}
	if l.suppressed > 0 {
		fields = append(fields, zap.Uint64("suppressed", l.suppressed))
	}
	b.log.Info(message, fields...)
}
