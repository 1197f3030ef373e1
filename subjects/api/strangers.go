package api

import (
	"context"
	"net"
	"net/http"
	"slices"
	"sync"
)

// strangers are the connections on which no request has shown the token yet. A sidecar's workload
// can reach the listener, and must not be able to keep the operator out by holding all its connections.
// A nil value tracks nothing.
type strangers struct {
	limit int

	mu    sync.Mutex
	conns []net.Conn // the oldest first
}

// add closes the oldest stranger if there are too many.
func (s *strangers) add(conn net.Conn) {
	if s == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.conns = append(s.conns, conn)
	if len(s.conns) > s.limit {
		_ = s.conns[0].Close() // it may have closed already
		s.conns = slices.Delete(s.conns, 0, 1)
	}
}

func (s *strangers) remove(conn net.Conn) {
	if s == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.conns = slices.DeleteFunc(s.conns, func(other net.Conn) bool { return other == conn })
}

type trustKey struct{}

// connContext lets a connection's requests call trustConnection.
func (s *strangers) connContext(ctx context.Context, conn net.Conn) context.Context {
	return context.WithValue(ctx, trustKey{}, func() { s.remove(conn) })
}

// trustConnection says that a request has shown the token.
func trustConnection(r *http.Request) {
	if trust, ok := r.Context().Value(trustKey{}).(func()); ok {
		trust()
	}
}
