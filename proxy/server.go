package proxy

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"fastlet-egress/internal/background"
	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/events"
	"fastlet-egress/internal/policy"
	"fastlet-egress/proxy/intercept"
)

// Server is the proxy. Serve starts all its goroutines and waits for them.
type Server struct {
	cfg      Config
	timeouts timeouts
	subjects Subjects
	resolver Resolver
	recorder Recorder
	log      *zap.Logger
	metrics  metrics

	// The network, which tests replace.
	listeners           []listener
	destination         func(*socket) (netip.AddrPort, error)
	dialer, chainDialer Dialer

	interceptor *intercept.Interceptor

	conns   registry
	pools   pools
	workers sync.WaitGroup // the goroutines of all connections

	// What subjects share.
	relays, preambles, sessions, decrypted *budget.Quota
	pacer                                  pacer
	buffers                                *bufferQuota
	spares                                 *spares
	ports                                  *sourcePorts
	limits                                 limits
	rejections                             rejectionRates

	warnAccept rate.Sometimes
}

// Listen binds cfg.Addrs. Connections wait until Serve is called.
func Listen(cfg Config, subjects Subjects, resolver Resolver, recorder Recorder, registerer prometheus.Registerer, log *zap.Logger) (*Server, error) {
	cfg, err := cfg.withDefaults()
	if err != nil {
		return nil, fmt.Errorf("proxy: %w", err)
	}
	s := &Server{
		cfg: cfg, timeouts: defaultTimeouts(),
		subjects: subjects, resolver: resolver, recorder: recorder, log: log,
		destination: originalDestination,
		dialer:      directDialer{mark: cfg.Mark},
		relays:      newRelayQuota(cfg),
		chainDialer: directDialer{mark: cfg.Mark, trusted: true},
		interceptor: intercept.New(cfg.Intercept),
		sessions:    newSessionQuota(cfg),
		decrypted:   budget.NewQuota(budget.Limits{Total: cfg.MaxDecrypted, Minimum: math.MaxInt, Max: cfg.MaxDecryptedPerSubject}),
		preambles:   newPreambleQuota(cfg),
		pacer:       cfg.Pacer,
		buffers:     newBufferQuota(cfg),
		spares:      newSpares(cfg),
		ports:       newSourcePorts(cfg, countEphemeralPorts()),
		rejections:  newRejectionRates(),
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
	s.metrics = newMetrics(registerer, s.decrypted, cfg.MaxDecrypted)
	s.conns = newRegistry(s.metrics.relays)
	s.limits = newLimits(s.metrics.turnedAway)
	return s, nil
}

// Addrs returns the bound addresses, in the order of Config.Addrs.
func (s *Server) Addrs() []netip.AddrPort {
	addrs := make([]netip.AddrPort, len(s.listeners))
	for i, l := range s.listeners {
		addrs[i] = addrPortOf(l.Addr())
	}
	return addrs
}

// Close releases the ports of a server that will not be served. Serve does so itself.
func (s *Server) Close() {
	for _, l := range s.listeners {
		_ = l.Close()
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
	for _, c := range s.conns.all() {
		c.reset()
	}
	s.workers.Wait()
	s.spares.closeAll()
	s.pools.pipes.close()
	return errors.Join(failures...)
}

// Rejudge judges the connections of the subject with this Addr by its current rules.
// When it returns, the connections that are forbidden, or whose subject has been closed,
// have been reset and carry no more bytes, and its spares are closed. It calls Subjects but waits for no peer.
func (s *Server) Rejudge(subject netip.Addr) (ended int) {
	for _, c := range s.conns.of(canonical(subject)) {
		if c.rejudge() {
			ended++
		}
	}
	s.spares.closeOf(canonical(subject)) // last, as a connection may have left one until it was judged
	return ended
}

// ResetUnread resets the subject's relays that an HTTP rule would have to read, and that have passed
// unread because they are older than the rule. Call it after every change of a subject's rules.
func (s *Server) ResetUnread(subject netip.Addr) (ended int) {
	for _, c := range s.conns.of(canonical(subject)) {
		if c.resetIfUnread() {
			ended++
		}
	}
	return ended
}

func (s *Server) accept(ctx context.Context, l listener) error {
	const shortestPause, longestPause = 5 * time.Millisecond, 250 * time.Millisecond
	pause := shortestPause
	for {
		client, err := l.AcceptTCP()
		switch {
		case err == nil:
			pause = shortestPause
			s.start(newSocket(client))
			continue
		case ctx.Err() != nil:
			return nil //nolint:nilerr // Serve has closed the listener
		case errors.Is(err, net.ErrClosed):
			return fmt.Errorf("proxy: %w", err)
		}
		// Errors such as EMFILE go away as relays end. Meanwhile clients wait in the backlog.
		s.metrics.acceptErrors.Inc()
		s.warnAccept.Do(func() { s.log.Warn("the proxy cannot accept connections; retrying", zap.Error(err)) })
		background.Sleep(ctx, pause)
		pause = min(2*pause, longestPause)
	}
}

// start begins to serve a client. A connection that is past a limit costs no goroutine.
func (s *Server) start(client *socket) {
	source := addrPortOf(client.RemoteAddr()).Addr()
	subject, active := s.subjects.Active(source)
	if !active {
		s.refuse(client, events.Event{Source: source, Rule: policy.ReasonInactive.String()})
		return
	}
	if r := s.takeRelay(subject.UID); r != nil {
		s.pacer.Charge(subject.UID, refusalWork) // this goroutine serves all subjects, so it must not wait
		s.refuse(client, events.Event{Subject: subject.UID, Source: source, Rule: r.rule, Error: r.cause.Error()})
		return
	}
	c := newConn(s, client, source, subject)
	s.conns.add(c)
	s.workers.Go(c.serve)
}

func (s *Server) refuse(client *socket, event events.Event) {
	event.Destination, _ = s.destination(client) // on failure it is the proxy's own address
	s.record(event)
	client.reset()
}
