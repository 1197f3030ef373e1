package events

import (
	"context"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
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

	// WebhookAuth is the webhook's Authorization header, and WebhookKinds the kinds of
	// denial that it gets. Without any, it gets lookups.
	WebhookAuth  string
	WebhookKinds []Kind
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
	uid      string                   // empty for the state that all unknown sources share
	identity atomic.Pointer[Identity] // never nil; replaced when the UID is bound again
	hasLeft  atomic.Bool              // from Depart until the UID is seen to be back

	mu        sync.Mutex // guards the fields below
	forgotten bool
	journal   journal
	flows     flowHistory
	source    netip.Addr // see sourceOf
	meters    map[*Meter]struct{}
	log       subjectLog
}

// Stream passes events to its sinks. Run starts all its goroutines and waits for them.
type Stream struct {
	states   sync.Map // from UID to *subjectState
	unknown  subjectState
	subjects Subjects // may be nil
	sequence atomic.Uint64
	departed departures

	flows     *flowKeeper
	auditHits *prometheus.CounterVec

	sinks    []sink
	journals *journalSink
	log      *logSink
	webhook  *webhook
}

// New returns a stream. Until Run runs, log lines and alerts only queue.
func New(cfg Config, reg prometheus.Registerer, log *zap.Logger) (*Stream, error) {
	s := &Stream{subjects: cfg.Subjects, journals: newJournalSink(cfg.Memory), log: newLogSink(cfg.Memory, reg, log)}
	s.unknown.identity.Store(&Identity{})
	s.departed.left = map[string]time.Time{}
	s.flows = newFlowKeeper(cfg.Memory, &flowLog{log: log}, reg)
	s.auditHits = newAuditHits(reg)
	// Counting from the clock keeps a reader's cursor valid across a restart.
	s.sequence.Store(uint64(time.Now().UnixMicro()))
	s.sinks = []sink{s.journals, s.log}
	var err error
	s.webhook, err = newWebhook(cfg, reg, log)
	if s.webhook != nil {
		s.sinks = append(s.sinks, s.webhook)
	}
	return s, err
}

func newAuditHits(reg prometheus.Registerer) *prometheus.CounterVec {
	hits := promauto.With(reg).NewCounterVec(prometheus.CounterOpts{
		Name: "egress_audit_hits_total", Help: "Allowed lookups, connections and flows that an audit rule would deny.",
	}, []string{"kind"})
	for _, kind := range []Kind{Lookup, Connection, OpenFlow} {
		hits.WithLabelValues(string(kind))
	}
	return hits
}

// Run writes the log, calls the webhook and looks after the histories until ctx ends.
func (s *Stream) Run(ctx context.Context) {
	var tasks sync.WaitGroup
	if s.webhook != nil {
		for range webhookWorkers {
			tasks.Go(func() { s.webhook.run(ctx) })
		}
	}
	tasks.Go(func() { s.runFlows(ctx) })
	s.log.run(ctx)
	tasks.Wait()
}

// SetLogSkip sets the names whose allowed lookups and connections are not logged.
func (s *Stream) SetLogSkip(names policy.List) { s.log.skip.Store(&names) }

// Subjects is what a stream asks about the subjects.
type Subjects interface {
	// Exists reports whether the subject is still there. An event that comes after
	// its history has been dropped must not create another.
	Exists(uid string) bool

	// Identity returns what the Fastlet calls the subject.
	Identity(uid string) Identity

	// UIDAt returns the subject that has a source address, active or not. The DNS
	// server and the proxy know only active subjects.
	UIDAt(source netip.Addr) string

	// NeedsAddressRule reports whether allowing the names that the subject has
	// used would not be enough for an allowed connection.
	NeedsAddressRule(connection Event) bool

	// NameOf returns the name that most lately led the subject to an address, or "".
	NameOf(uid string, addr netip.Addr) policy.Name

	// AuditFlow returns the audit rule that would deny a flow, or "".
	AuditFlow(uid string, target Target) string

	// AddrOf returns the subject's address. It is the zero value if the subject has gone, or is a sidecar's.
	AddrOf(uid string) netip.Addr
}

// Record takes an event. It never waits for I/O or for a reader.
func (s *Stream) Record(event Event) {
	event.trim()
	if event.WouldDeny != "" {
		s.auditHits.WithLabelValues(string(event.Kind)).Inc()
	}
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
	created := &subjectState{uid: uid}
	s.readIdentity(created)
	state, _ := s.states.LoadOrStore(uid, created)
	if !s.exists(uid) { // the subject left meanwhile, and Depart may have found nothing yet
		s.Depart(uid)
	}
	return state.(*subjectState)
}

func (s *Stream) readIdentity(subject *subjectState) {
	var identity Identity
	if s.subjects != nil {
		identity = s.subjects.Identity(subject.uid)
	}
	subject.identity.Store(&identity)
}

// Open gives a subject a history, if it has none yet. Flows that are counted after it has gone need one.
func (s *Stream) Open(uid string) { s.sourceOf(s.stateOf(uid)) }

// sourceOf returns the address that a subject has, or last had.
func (s *Stream) sourceOf(subject *subjectState) netip.Addr {
	var now netip.Addr
	if s.subjects != nil {
		now = s.subjects.AddrOf(subject.uid)
	}
	subject.mu.Lock()
	defer subject.mu.Unlock()
	if now.IsValid() {
		subject.source = now
	}
	return subject.source
}

// selectStates returns one subject's state, or for the empty UID all states.
func (s *Stream) selectStates(uid string) (states []*subjectState) {
	if subject := s.find(uid); subject != nil {
		return []*subjectState{subject}
	}
	if uid != "" {
		return nil
	}
	for _, state := range s.states.Range {
		subject := state.(*subjectState)
		s.noticeReturn(subject)
		states = append(states, subject)
	}
	return append(states, &s.unknown)
}

func (s *Stream) find(uid string) *subjectState {
	state, _ := s.states.Load(uid)
	subject, found := state.(*subjectState)
	if found {
		s.noticeReturn(subject)
	}
	return subject
}

func (s *Stream) exists(uid string) bool {
	return s.subjects == nil || s.subjects.Exists(uid)
}
