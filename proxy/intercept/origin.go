package intercept

import (
	"crypto/tls"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"fastlet-egress/internal/budget"
)

// An unused origin connection holds half of an idle connection's memory, and a subject keeps only a few
// large ones for long. One becomes large with a large reply, for which crypto/tls enlarges its buffer to
// 40 KiB for good. One that serves an HTTP/2 client is large from the start, with net/http's goroutines.
const (
	idleOriginLimit = 30 * time.Second

	keptLargeOrigins     = 16
	largeOriginCost      = 64 * budget.KiB        // charged for a kept one, on top of a small one's cost
	idleLargeOriginLimit = 100 * time.Millisecond // long enough for a client that fetches one file after another

	// enlargingRead is the size of a read that only an enlarged buffer can ask for.
	enlargingRead = 12 << 10
)

// originConn is an Origin that knows how long it may idle.
type originConn struct {
	Origin
	session *session
	large   atomic.Bool

	mu           sync.Mutex // guards the fields below
	kept, closed bool       // kept is set while it counts in Interceptor.largeOrigins
}

// detach ends the connection's tie to its session. No other goroutine may be using the connection.
func (o *originConn) detach() Origin {
	origin := o.Origin
	o.stopCounting()
	o.Origin, o.session = nil, nil
	return origin
}

func (o *originConn) attach(s *session, origin Origin) {
	o.Origin, o.session, o.closed = origin, s, false
}

func (o *originConn) Read(p []byte) (int, error) {
	if len(p) >= enlargingRead && o.session.secure {
		o.large.Store(true)
	}
	return o.Origin.Read(p)
}

func (o *originConn) idleLimit() time.Duration {
	if !o.large.Load() {
		return idleOriginLimit
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if !o.kept && !o.closed {
		o.kept = o.session.keepLargeOrigin()
	}
	if o.kept || o.closed {
		return idleOriginLimit
	}
	return idleLargeOriginLimit
}

func (s *session) keepLargeOrigin() (kept bool) {
	if s.largeOrigins.Take(s.uid, 1) != nil {
		return false
	}
	kept = s.gate.ChargeIfSpare(largeOriginCost)
	if !kept {
		s.largeOrigins.Release(s.uid, 1)
	}
	return kept
}

func (o *originConn) isClosed() bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.closed
}

func (o *originConn) Close() error {
	o.stopCounting()
	return o.Origin.Close()
}

func (o *originConn) stopCounting() {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.kept {
		o.session.largeOrigins.Release(o.session.uid, 1)
		o.session.gate.Release(largeOriginCost)
	}
	o.kept, o.closed = false, true
}

// handshakeError is a failure of the TLS handshake with an origin.
type handshakeError struct{ error }

func (e handshakeError) Unwrap() error { return e.error }

// handshake starts TLS on a new origin connection, and closes the connection if that fails.
// The certificate must be valid for the client's SNI, unless the operator has turned
// verification off and no secret is to be sent.
func (s *session) handshake(origin *originConn, withSecret bool, protocols ...string) (*tls.Conn, error) {
	conn := tls.Client(origin, &tls.Config{
		ServerName: string(s.serverName), RootCAs: s.cfg.Roots, NextProtos: protocols,
		InsecureSkipVerify: s.cfg.Insecure && !withSecret,
	})
	if err := s.completeHandshake(conn); err != nil {
		_ = origin.Close()
		return nil, handshakeError{err}
	}
	return conn, nil
}

// completeHandshake ignores errors of SetDeadline, which fails only on a closed connection.
func (s *session) completeHandshake(conn *tls.Conn) error {
	s.gate.Pace(handshakeWork)
	_ = conn.SetDeadline(time.Now().Add(s.timeouts.handshake))
	err := conn.Handshake()
	_ = conn.SetDeadline(time.Time{})
	return err
}

// closeWrite ends one direction of a connection: TLS first, if there is any, and then TCP.
func closeWrite(conn net.Conn) {
	if secure, ok := conn.(*tls.Conn); ok {
		_ = secure.CloseWrite() // it gives a slow reader 5 s to make room, and the FIN follows in any case
		conn = secure.NetConn()
	}
	_ = conn.(Conn).CloseWrite() // if the connection has failed, its reader finds out
}
