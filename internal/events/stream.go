package events

import (
	"context"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/policy"
)

// Config holds the stream's settings.
type Config struct {
	// Subjects answers the stream's questions. If it is nil, every UID counts as a subject.
	Subjects Subjects

	// Memory pays for the journals and the queues. If it is nil, only their counts limit them.
	Memory *budget.Account

	// SandboxID is what the webhook calls the sidecar's subject.
	SandboxID string

	// Webhook is the URL that denied lookups are posted to, or empty. Dial connects to it.
	Webhook string
	Dial    func(ctx context.Context, network, address string) (net.Conn, error)
}

// sink is a destination of events.
type sink interface {
	// accept is called with subject.mu held, and must not wait. The event is a
	// copy, because a pointer passed through an interface would cost an allocation.
	accept(e Event, subject *subjectState)
}

// subjectState is what the sinks keep about one subject. Subjects share no ring
// and no rate limit, so none can crowd out another.
type subjectState struct {
	uid string // empty for the state that all unknown sources share

	mu                     sync.Mutex // guards the fields below
	forgotten              bool
	journal                journal
	routineLog, notableLog logLimiter
}

// Stream passes events to its sinks. Run starts all its goroutines and waits for them.
type Stream struct {
	states   sync.Map // from UID to *subjectState
	unknown  subjectState
	subjects Subjects // may be nil
	sequence atomic.Uint64

	sinks    []sink
	journals *journalSink
	log      *logSink
	webhook  *webhook
}

// New returns a stream. Until Run runs, log lines and alerts only queue.
func New(cfg Config, reg prometheus.Registerer, log *zap.Logger) (*Stream, error) {
	s := &Stream{subjects: cfg.Subjects, journals: newJournalSink(cfg.Memory), log: newLogSink(cfg.Memory, reg, log)}
	// Counting from the clock keeps a reader's cursor valid across a restart.
	s.sequence.Store(uint64(time.Now().UnixMicro()))
	s.sinks = []sink{s.journals, s.log}
	var err error
	if s.webhook, err = newWebhook(cfg, reg, log); s.webhook != nil {
		s.sinks = append(s.sinks, s.webhook)
	}
	return s, err
}

// Run writes the log and calls the webhook until ctx ends.
func (s *Stream) Run(ctx context.Context) {
	var tasks sync.WaitGroup
	if s.webhook != nil {
		for range webhookWorkers {
			tasks.Go(func() { s.webhook.run(ctx) })
		}
	}
	s.log.run(ctx)
	tasks.Wait()
}

// SetLogSkip sets the names whose allowed lookups and connections are not logged.
func (s *Stream) SetLogSkip(names policy.List) { s.log.skip.Store(&names) }

// Subjects is what a stream asks about the subjects.
type Subjects interface {
	// Exists reports whether the subject is still there. An event that comes after
	// Forget must not create its journal again.
	Exists(uid string) bool

	// UIDAt returns the subject that has a source address, active or not. The DNS
	// server and the proxy know only active subjects.
	UIDAt(source netip.Addr) string

	// NeedsAddressRule reports whether allowing the names that the subject has
	// used would not be enough for an allowed connection.
	NeedsAddressRule(connection Event) bool
}

// Record takes an event. It never waits for I/O or for a reader.
func (s *Stream) Record(event Event) {
	event.trim()
	switch {
	case s.subjects == nil, event.Kind == Packet:
	case event.Subject == "":
		event.Subject = s.subjects.UIDAt(event.Source)
	case event.Kind == Connection && event.Allowed && event.Error == "" && s.subjects.NeedsAddressRule(event):
		s.Dialled(event.Subject, Dial{event.Destination.Addr(), event.Destination.Port()})
	}
	subject := s.stateOf(event.Subject)
	subject.mu.Lock()
	defer subject.mu.Unlock()
	if subject.forgotten {
		return
	}
	// The number is drawn under the lock, so that a reader who sees it also finds its event.
	event.Sequence = s.sequence.Add(1)
	for _, sink := range s.sinks {
		sink.accept(event, subject)
	}
}

// stateOf returns a subject's state, and creates it at the subject's first event.
func (s *Stream) stateOf(uid string) *subjectState {
	if subject := s.find(uid); subject != nil {
		return subject
	}
	if uid == "" || !s.exists(uid) {
		return &s.unknown
	}
	state, _ := s.states.LoadOrStore(uid, &subjectState{uid: uid})
	if !s.exists(uid) { // the subject left meanwhile, and Forget may have found nothing yet
		s.Forget(uid)
	}
	return state.(*subjectState)
}

func (s *Stream) find(uid string) *subjectState {
	state, _ := s.states.Load(uid)
	subject, _ := state.(*subjectState)
	return subject
}

func (s *Stream) exists(uid string) bool {
	return s.subjects == nil || s.subjects.Exists(uid)
}

// Forget drops all that is kept about a subject. Call it once the subject has gone.
func (s *Stream) Forget(uid string) {
	state, ok := s.states.LoadAndDelete(uid)
	if !ok {
		return
	}
	subject := state.(*subjectState)
	subject.mu.Lock()
	defer subject.mu.Unlock()
	subject.forgotten = true
	s.journals.release(subject)
}
