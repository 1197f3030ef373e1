package api

import (
	"context"
	"net"
	"net/http"
	"time"

	"go.uber.org/zap"

	"fastlet-egress/internal/budget"
	"fastlet-egress/subjects/state"
)

const (
	maxHeaderSize = 32 << 10

	headerTimeout = 5 * time.Second
	readTimeout   = 10 * time.Second
	writeTimeout  = 30 * time.Second
	idleTimeout   = 2 * time.Minute // longer than Go's clients keep a connection, so that they close it first

	// stopTimeout lets the changes that are under way finish.
	stopTimeout = 2 * time.Second

	// startPatience is longer than any start that is not waiting for its rules.
	startPatience = time.Second
)

// Server is one HTTP listener. It can be bound before its routes exist, so that
// a taken port stops a start before anything has changed.
type Server struct {
	listener    net.Listener
	connections *connections
	log         *zap.Logger
	opened      chan struct{}
	routes      http.Handler
}

// Listen binds the API's address, and charges its connections to an account. Requests wait for Serve.
func Listen(address string, memory *budget.Account, log *zap.Logger) (*Server, error) {
	return listen(address, newConnections(memory, maxConnections), log)
}

// ListenForProbes is Listen for the metrics port, which needs few connections.
func ListenForProbes(address string, memory *budget.Account, log *zap.Logger) (*Server, error) {
	return listen(address, newConnections(memory, 2*minConnections), log)
}

func listen(address string, connections *connections, log *zap.Logger) (*Server, error) {
	listener, err := connections.listen(address)
	if err != nil {
		return nil, err
	}
	return &Server{listener: listener, connections: connections, log: log, opened: make(chan struct{})}, nil
}

// ExpectStrangers keeps half of the connections for callers that have the token. Call it before Serve.
func (s *Server) ExpectStrangers() {
	s.connections.strangers = &strangers{limit: s.connections.limit / 2}
}

// Port is the port that the server is bound to.
func (s *Server) Port() uint16 { return s.listener.Addr().(*net.TCPAddr).AddrPort().Port() }

// Open gives the server its routes, once. Until then, every request gets 503.
func (s *Server) Open(routes http.Handler) {
	s.routes = routes
	close(s.opened)
}

func (s *Server) route(w http.ResponseWriter, r *http.Request) error {
	if s.connections.crowded() {
		w.Header().Set("Connection", "close")
	}
	select {
	case <-s.opened:
	default:
		select {
		case <-s.opened:
		case <-time.After(startPatience):
			return refusal{http.StatusServiceUnavailable, state.ErrStarting}
		}
	}
	s.routes.ServeHTTP(w, r)
	return nil
}

// Serve answers until ctx ends, and then closes the listener.
func (s *Server) Serve(ctx context.Context) error {
	errorLog, err := zap.NewStdLogAt(s.log, zap.WarnLevel)
	if err != nil {
		return err
	}
	server := &http.Server{
		Handler: handler(s.route), ErrorLog: errorLog, MaxHeaderBytes: maxHeaderSize,
		ReadHeaderTimeout: headerTimeout, ReadTimeout: readTimeout, WriteTimeout: writeTimeout, IdleTimeout: idleTimeout,
		ConnState: s.connections.track, ConnContext: s.connections.strangers.connContext,
		BaseContext: func(net.Listener) context.Context { return ctx },
	}
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(s.listener) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}
	patience, cancel := context.WithTimeout(context.WithoutCancel(ctx), stopTimeout)
	defer cancel()
	if server.Shutdown(patience) != nil {
		_ = server.Close() // only slow clients are left
	}
	<-failed
	return nil
}
