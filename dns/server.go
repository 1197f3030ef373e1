package dns

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"syscall"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/events"
)

// Server answers sandboxes. Listen binds its sockets. Serve starts all its
// goroutines, and closes the sockets once they are gone.
type Server struct {
	cfg      Config
	subjects Subjects
	resolver Resolver
	recorder events.Recorder
	log      *zap.Logger
	metrics  *metrics
	rules    ruleTexts

	// Cached answers that only lack a lease have a quota of their own, so that they never wait
	// behind a subject's slow lookups. So do AAAA questions that wait for the name's A lookup,
	// or each call of getaddrinfo would count twice.
	resolving, leasing, following *quota
	connections, unknownSources   *quota
	largeAnswers                  *budget.Quota
	backlogs                      backlogs

	listeners []*net.TCPListener
	udp       udpSockets

	handlers sync.WaitGroup // of TCP connections, and of UDP queries that have to wait
}

// Listen binds cfg.Addrs. The caller must go on to Serve or Close.
func Listen(cfg Config, subjects Subjects, upstream Resolver, recorder events.Recorder, reg prometheus.Registerer, log *zap.Logger) (*Server, error) {
	cfg, err := cfg.withDefaults()
	if err != nil {
		return nil, err
	}
	s := &Server{cfg: cfg, subjects: subjects, resolver: upstream, recorder: recorder, log: log}
	for _, addr := range cfg.Addrs {
		if err := s.bind(addr); err != nil {
			s.Close()
			return nil, fmt.Errorf("listening for DNS on %s: %w", addr, err)
		}
	}
	s.metrics = newMetrics(reg, s.udp.dropped)
	quota := func(limits budget.Limits, label string) *quota {
		return newQuota(limits, s.metrics.overLimit.WithLabelValues(label), cfg.Now)
	}
	s.resolving = quota(queryLimits(cfg), "queries")
	s.following = quota(queryLimits(cfg), "queries")
	s.leasing = quota(queryLimits(cfg), "lease_waits")
	s.connections = quota(connectionLimits(cfg), "connections")
	s.unknownSources = quota(unknownSourceLimits(cfg), "unknown_connections")
	s.largeAnswers = budget.NewQuota(largeAnswerLimits(cfg))
	s.backlogs = backlogs{memory: cfg.Memory, queues: map[int]*backlog{}}
	return s, nil
}

// bind takes the TCP port first. That fails if another egress process is
// running, whose SO_REUSEPORT group our UDP sockets would otherwise join silently.
func (s *Server) bind(addr netip.AddrPort) error {
	for retries := 10; ; retries-- {
		listener, err := listenTCP(addr)
		if err != nil {
			return err
		}
		bound := netip.AddrPortFrom(addr.Addr(), listener.Addr().(*net.TCPAddr).AddrPort().Port())
		if err = s.udp.bind(bound); err == nil {
			s.listeners = append(s.listeners, listener)
			return nil
		}
		listener.Close()
		// A port that the kernel chose for TCP may be taken for UDP.
		if addr.Port() != 0 || retries == 0 || !errors.Is(err, syscall.EADDRINUSE) {
			return err
		}
	}
}

// Serve answers until ctx ends, and then returns nil. It may be called once.
func (s *Server) Serve(ctx context.Context) error {
	defer s.Close()
	defer s.handlers.Wait()
	loops, ctx := errgroup.WithContext(ctx)
	for _, listener := range s.listeners {
		loops.Go(func() error { return s.serveTCP(ctx, listener) })
	}
	for _, sockets := range s.udp.split(udpWorkers()) {
		loops.Go(func() error { return s.serveUDP(ctx, sockets) })
	}
	loops.Go(func() error { s.backlogs.run(ctx); return nil })
	return loops.Wait()
}

// Close frees the sockets of a Server that is not serving. To stop one that
// is, end the context of Serve.
func (s *Server) Close() {
	for _, listener := range s.listeners {
		listener.Close()
	}
	s.udp.close()
}
