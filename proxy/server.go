package proxy

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"fastlet-egress/internal/events"
	"fastlet-egress/internal/policy"
)

// warnEvery is how often each kind of warning may be logged.
const warnEvery = 10 * time.Second

// Server is the proxy. Serve starts all its goroutines and waits for them.
type Server struct {
	cfg      Config
	timeouts timeouts
	subjects Subjects
	resolver Resolver
	recorder events.Recorder
	log      *zap.Logger
	metrics  metrics

	// The network, which tests replace.
	listeners   []listener
	destination func(*socket) (netip.AddrPort, error)
	dial        func(context.Context, attempt) (*socket, error)

	conns   registry
	pipes   pipePool
	buffers sync.Pool // of *buffer
	workers sync.WaitGroup
	crew    crew

	warnTotal, warnSubject, warnAccept rate.Sometimes
}

// Listen binds cfg.Addrs. Connections wait until Serve is called.
func Listen(cfg Config, subjects Subjects, resolver Resolver, recorder events.Recorder, registerer prometheus.Registerer, log *zap.Logger) (*Server, error) {
	cfg, err := cfg.withDefaults()
	if err != nil {
		return nil, fmt.Errorf("proxy: %w", err)
	}
	s := &Server{
		cfg: cfg, timeouts: defaultTimeouts(),
		subjects: subjects, resolver: resolver, recorder: recorder, log: log,
		destination: originalDestination,
		dial:        newDialer(cfg.Mark).dialElsewhere,
		buffers:     sync.Pool{New: func() any { return new(buffer) }},
		warnTotal:   rate.Sometimes{Interval: warnEvery},
		warnSubject: rate.Sometimes{Interval: warnEvery},
		warnAccept:  rate.Sometimes{Interval: warnEvery},
	}
	for _, addr := range cfg.Addrs {
		l, err := listen(addr)
		if err != nil {
			s.Close()
			return nil, fmt.Errorf("proxy: %w", err)
		}
		s.listeners = append(s.listeners, l)
	}
	s.crew = crew{workers: &s.workers, next: make(chan *conn)}
	s.metrics = newMetrics(registerer)
	s.conns = newRegistry(cfg, s.metrics.relays)
	return s, nil
}

// Addrs returns the bound addresses, in the order of Config.Addrs.
func (s *Server) Addrs() []netip.AddrPort {
	addrs := make([]netip.AddrPort, len(s.listeners))
	for i, l := range s.listeners {
		addrs[i] = l.addr()
	}
	return addrs
}

// Close releases the ports of a server that will not be served. Serve does so itself.
func (s *Server) Close() {
	for _, l := range s.listeners {
		l.close()
	}
}

// Serve runs the proxy until ctx ends, then resets every connection and returns
// nil once its goroutines are gone. Call it once.
func (s *Server) Serve(ctx context.Context) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	failures := make([]error, len(s.listeners))
	var accepting sync.WaitGroup
	for i, l := range s.listeners {
		accepting.Go(func() {
			failures[i] = s.accept(ctx, l)
			stop()
		})
	}
	<-ctx.Done()
	s.Close()
	accepting.Wait()
	s.crew.dismiss()
	for _, c := range s.conns.all() {
		c.reset()
	}
	s.workers.Wait()
	s.pipes.close()
	return errors.Join(failures...)
}

// Rejudge holds the connections of the subject with this Addr to the current
// snapshot. When it returns, those that are forbidden, or whose subject is gone or
// bound anew, have been reset and carry no more bytes. It calls Subjects but waits
// for no peer.
func (s *Server) Rejudge(subject netip.Addr) (ended int) {
	for _, c := range s.conns.of(plain(subject)) {
		if c.rejudge() {
			ended++
		}
	}
	return ended
}

func (s *Server) accept(ctx context.Context, l listener) error {
	const shortestPause, longestPause = 5 * time.Millisecond, 250 * time.Millisecond
	pause := shortestPause
	for {
		client, from, err := l.accept()
		switch {
		case err == nil:
			pause = shortestPause
			s.take(client, from.Addr())
			continue
		case ctx.Err() != nil:
			return nil //nolint:nilerr // Serve has closed the listener
		case errors.Is(err, net.ErrClosed):
			return fmt.Errorf("proxy: %w", err)
		}
		// EMFILE and its like pass as relays end. Clients wait in the backlog.
		s.metrics.acceptErrors.Inc()
		s.warnAccept.Do(func() { s.log.Warn("the proxy cannot accept connections; retrying", zap.Error(err)) })
		select {
		case <-ctx.Done():
		case <-time.After(pause):
		}
		pause = min(2*pause, longestPause)
	}
}

// take starts work on a connection. One that is past a limit costs no goroutine.
func (s *Server) take(client *socket, source netip.Addr) {
	subject, active := s.subjects.Active(source)
	if !active {
		destination, _ := s.destination(client) // only for the record
		s.record(events.Event{Source: source, Destination: destination, Rule: policy.ReasonInactive.String()})
		client.reset()
		return
	}
	c := newConn(s, client, source, subject)
	if err := s.conns.add(c); err != nil {
		s.turnAway(subject, err)
		c.reset()
		return
	}
	s.crew.open(c)
}

func (s *Server) turnAway(subject policy.Subject, cause error) {
	counter, warn, limit, setting := s.metrics.overTotal, &s.warnTotal, s.cfg.MaxRelays, "MAX_RELAYS"
	if errors.Is(cause, errSubjectFull) {
		counter, warn, limit, setting = s.metrics.overSubject, &s.warnSubject, s.cfg.MaxRelaysPerSubject, "MAX_RELAYS_PER_SUBJECT"
	}
	counter.Inc()
	warn.Do(func() {
		s.log.Warn("resetting new connections: "+cause.Error(), zap.String("subject", subject.UID),
			zap.Int("limit", limit), zap.String("setting", "OPENSANDBOX_EGRESS_"+setting))
	})
}

func (s *Server) record(event events.Event) {
	switch {
	case !event.Allowed:
		s.metrics.denied.Inc()
	case event.Error != "":
		s.metrics.failed.Inc()
	default:
		s.metrics.allowed.Inc()
	}
	event.Time, event.Kind, event.Protocol = time.Now(), events.Connection, "tcp"
	s.recorder.Record(event)
}
