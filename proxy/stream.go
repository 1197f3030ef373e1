package proxy

import (
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"

	"fastlet-egress/internal/budget"
	"fastlet-egress/proxy/intercept"
)

// stream is a socket as the net.Conn that crypto/tls and net/http need. Its buffers grow as a relay's do.
type stream struct {
	net.Conn
	conn    *conn
	socket  *socket
	in, out *tuner
}

func (c *conn) newStream(s *socket) stream {
	return stream{Conn: s.TCPConn, conn: c, socket: s, in: c.newTuner(s, nil), out: c.newTuner(nil, s)}
}

func (s *stream) Read(p []byte) (int, error) {
	n, err := s.socket.Read(p)
	s.in.moved(budget.Bytes(n))
	if n > 0 {
		s.conn.paceChunk(n, parseWorkPerKiB)
	}
	if errors.Is(err, io.EOF) {
		s.socket.drained.Store(true)
	}
	return n, err
}

func (s *stream) Write(p []byte) (int, error) {
	s.out.moved(budget.Bytes(len(p)))
	return s.socket.Write(p)
}

func (s *stream) CloseWrite() error {
	s.socket.closeWrite()
	return nil
}

// clientStream gives the interceptor the preamble again, and leaves the closing to conn.finish.
type clientStream struct {
	stream
	metrics *metrics
	unread  []byte
}

func (c *conn) newClientStream(preamble []byte) *clientStream {
	return &clientStream{stream: c.newStream(c.client), metrics: &c.server.metrics, unread: preamble}
}

func (s *clientStream) Read(p []byte) (n int, err error) {
	if len(s.unread) == 0 {
		n, err = s.stream.Read(p)
	} else {
		n = copy(p, s.unread)
		s.unread = s.unread[n:]
	}
	if len(s.unread) == 0 {
		s.unread = nil // frees the preamble
	}
	s.metrics.sent.Add(float64(n))
	return n, err
}

func (s *clientStream) Write(p []byte) (int, error) {
	n, err := s.stream.Write(p)
	s.metrics.received.Add(float64(n))
	return n, err
}

func (s *clientStream) Close() error { return s.CloseWrite() }

// originStream is the intercept.Origin of a conn without a client.
type originStream struct {
	stream
	release func()

	halfClosed atomic.Bool
	closeOnce  sync.Once
	proven     bool // BelongsToName has been true, which a later change in DNS does not undo
}

func (s *originStream) Read(p []byte) (int, error) {
	n, err := s.stream.Read(p)
	s.conn.count(0, n)
	return n, err
}

func (s *originStream) Write(p []byte) (int, error) {
	s.conn.count(len(p), 0)
	return s.stream.Write(p)
}

func (s *originStream) CloseWrite() error {
	s.halfClosed.Store(true)
	return s.stream.CloseWrite()
}

// Close resets the connection, which leaves no source port in TIME_WAIT. HTTP has
// its own framing, so only the last bytes before a half-close need time to leave.
func (s *originStream) Close() error {
	s.closeOnce.Do(func() {
		if s.halfClosed.Load() {
			s.conn.passReset(s.socket)
		}
		s.release()
	})
	return nil
}

func (s *originStream) Leave(tls *intercept.Spare) {
	if !s.halfClosed.Load() && s.Idle() {
		s.conn.leaveSpare(s.stream, tls)
	}
	_ = s.Close() // it never fails
}

func (s *originStream) Idle() bool { return s.socket.idle() }

func (s *originStream) BelongsToName() bool {
	s.proven = s.proven || s.conn.belongsToName()
	return s.proven
}
