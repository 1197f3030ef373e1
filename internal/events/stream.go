package events

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"fastlet-egress/internal/policy"
)

// Config holds the stream's settings.
type Config struct {
	// Subjects answers the stream's questions. If it is nil, every UID counts as a subject.
	Subjects Subjects

	// SandboxID is what the webhook calls the sidecar's subject.
	SandboxID string

	// Webhook is the URL that hears of denied lookups, or empty. Dial connects to it.
	Webhook string
	Dial    func(ctx context.Context, network, address string) (net.Conn, error)
}

// keptAddrs bounds an event, since whoever owns a name chooses the size of its answer.
const keptAddrs = 8

// Stream keeps a journal for each subject, and feeds the log and the webhook.
// Subjects share no ring and no rate, so none can crowd out another.
// Run starts all its goroutines and waits for them.
type Stream struct {
	journals sync.Map // UID to *journal
	strays   journal  // of sources that are no subject
	subjects atomic.Pointer[Subjects]

	sequence          atomic.Uint64
	ringRoom, useRoom budget

	log     *logbook
	webhook *webhook // nil if there is none
}

// New returns a stream. Until Run runs, log lines and alerts only queue.
func New(cfg Config, reg prometheus.Registerer, log *zap.Logger) (*Stream, error) {
	s := &Stream{log: newLogbook(reg, log)}
	if cfg.Subjects != nil {
		s.SetSubjects(cfg.Subjects)
	}
	// Counting from the clock keeps a reader's cursor good across a restart.
	s.sequence.Store(uint64(time.Now().UnixMicro()))
	s.ringRoom.fill(sharedEvents)
	s.useRoom.fill(sharedUses)
	var err error
	s.webhook, err = newWebhook(cfg, reg, log)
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

// SetLogSkip names what is not logged when it succeeds.
func (s *Stream) SetLogSkip(names policy.List) { s.log.skip.Store(&names) }

// Subjects is what a stream asks about the subjects.
type Subjects interface {
	// Exists keeps an event that comes after Forget from bringing a journal back.
	Exists(uid string) bool

	// UIDAt names the subject at a source. DNS and the proxy know only active ones.
	UIDAt(source netip.Addr) string

	// NeedsAddressRule reports whether allowing the names that the subject has
	// used would not be enough for an allowed connection.
	NeedsAddressRule(connection Event) bool
}

// SetSubjects may be called at any time. Until then, every UID counts as a subject.
func (s *Stream) SetSubjects(subjects Subjects) { s.subjects.Store(&subjects) }

// Record takes an event. It waits for no I/O and no reader's pace.
func (s *Stream) Record(event Event) {
	if extra := len(event.Addrs) - keptAddrs; extra > 0 {
		event.Addrs, event.MoreAddrs = slices.Clone(event.Addrs[:keptAddrs]), extra
	}
	switch subjects := s.subjects.Load(); {
	case subjects == nil, event.Kind == Packet:
	case event.Subject == "":
		event.Subject = (*subjects).UIDAt(event.Source)
	case event.Kind == Connection && event.Allowed && event.Error == "" && (*subjects).NeedsAddressRule(event):
		s.Dialled(event.Subject, Dial{event.Destination.Addr(), event.Destination.Port()})
	}
	j := s.journal(event.Subject)
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.closed {
		return
	}
	// Under the lock, so that a reader who sees a number also finds its event.
	event.Sequence = s.sequence.Add(1)
	j.latest = event.Sequence
	j.counters.count(&event)
	lane := j.lane(&event)
	lane.ring.add(&event, &s.ringRoom)
	if j != &s.strays {
		j.uses.note(&event, &s.useRoom)
	}
	s.log.offer(&event, &lane.log)
	if s.webhook != nil {
		s.webhook.offer(&event, &j.alerts)
	}
}

func (s *Stream) journal(uid string) *journal {
	if uid == "" {
		return &s.strays
	}
	if j := s.find(uid); j != nil {
		return j
	}
	if !s.known(uid) {
		return &s.strays
	}
	j, _ := s.journals.LoadOrStore(uid, &journal{})
	if !s.known(uid) { // it left meanwhile, and Forget may have come too early
		s.Forget(uid)
	}
	return j.(*journal)
}

func (s *Stream) find(uid string) *journal {
	found, _ := s.journals.Load(uid)
	j, _ := found.(*journal)
	return j
}

func (s *Stream) known(uid string) bool {
	subjects := s.subjects.Load()
	return subjects == nil || (*subjects).Exists(uid)
}

// Forget drops all that is kept about a subject. Call it once the subject has gone.
func (s *Stream) Forget(uid string) {
	found, ok := s.journals.LoadAndDelete(uid)
	if !ok {
		return
	}
	j := found.(*journal)
	j.mu.Lock()
	defer j.mu.Unlock()
	j.closed = true
	j.routine.ring.release(&s.ringRoom)
	j.notable.ring.release(&s.ringRoom)
	j.uses.release(&s.useRoom)
}
