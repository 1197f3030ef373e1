package proxy

import (
	"cmp"
	"errors"
	"io"
	"net"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// keepAlive gives up on a peer that has vanished after a minute of silence.
var keepAlive = net.KeepAliveConfig{Enable: true, Idle: 30 * time.Second, Interval: 10 * time.Second, Count: 3}

func setKeepAlive(fd int) error {
	return errors.Join(
		setOption(fd, unix.SOL_SOCKET, unix.SO_KEEPALIVE, 1),
		setOption(fd, unix.SOL_TCP, unix.TCP_KEEPIDLE, int(keepAlive.Idle.Seconds())),
		setOption(fd, unix.SOL_TCP, unix.TCP_KEEPINTVL, int(keepAlive.Interval.Seconds())),
		setOption(fd, unix.SOL_TCP, unix.TCP_KEEPCNT, keepAlive.Count),
	)
}

// socket is one end of a relay: the client's connection or the upstream one.
type socket struct {
	*net.TCPConn

	// raw lets a reader wait for bytes before it borrows a buffer for them.
	raw syscall.RawConn

	// These fields are set before the socket is shared.
	afterClose       func()   // may be nil
	tunnel           net.Conn // TLS to a chained proxy, through which all bytes go; or nil
	chained          bool     // the peer is the chained proxy
	largeFirstWindow bool     // the handshake offered more than a small buffer holds

	largeWrites atomic.Bool // the send buffer is charged for more than a chunk beyond its size
	closedFirst atomic.Bool // our FIN went before the peer's, which leaves the port in TIME_WAIT
	writing     atomic.Bool // a write is under way, or has failed
	drained     atomic.Bool // reading has reached the end of the stream
}

func newSocket(conn *net.TCPConn) *socket {
	raw, _ := conn.SyscallConn() // fails only for a nil connection
	return &socket{TCPConn: conn, raw: raw}
}

// close returns once no system call uses the socket.
func (s *socket) close() {
	if err := s.Close(); !errors.Is(err, net.ErrClosed) && s.afterClose != nil {
		s.afterClose()
	}
}

// closeWrite sends a FIN. If the socket has failed, its reader finds out.
func (s *socket) closeWrite() {
	s.closedFirst.Store(!s.drained.Load())
	if tunnel, ok := s.tunnel.(interface{ CloseWrite() error }); ok {
		_ = tunnel.CloseWrite()
	}
	_ = s.raw.Control(sendFIN)
}

func (s *socket) Read(p []byte) (int, error) {
	if s.tunnel != nil {
		return s.tunnel.Read(p)
	}
	return s.receive(p)
}

// receive fails as net.Conn's Read does.
func (s *socket) receive(into []byte) (n int, err error) {
	if len(into) == 0 {
		return 0, nil
	}
	waitErr := s.raw.Read(func(fd uintptr) (done bool) {
		n, err = readNow(fd, into)
		return !wouldBlock(err)
	})
	if waitErr == nil && err != nil && !errors.Is(err, io.EOF) {
		err = &net.OpError{Op: "read", Net: "tcp", Err: err}
	}
	return n, cmp.Or(waitErr, err)
}

func (s *socket) Write(p []byte) (int, error) {
	if s.tunnel != nil {
		return s.tunnel.Write(p)
	}
	return s.send(p)
}

// send writes data a chunk at a time.
func (s *socket) send(data []byte) (sent int, err error) {
	step := chunkSize
	if s.largeWrites.Load() {
		step = int(spliceOvershoot)
	}
	waitErr := s.raw.Write(func(fd uintptr) (done bool) {
		for err = nil; sent < len(data) && err == nil; {
			var n int
			n, err = sendNow(fd, data[sent:min(sent+step, len(data))])
			sent += n
		}
		return !wouldBlock(err)
	})
	return sent, cmp.Or(waitErr, err)
}

// reset closes the socket with a RST.
func (s *socket) reset() {
	_ = s.SetLinger(0)
	s.close()
}

// idle reports whether the socket is open, and the peer has neither sent anything nor closed it.
func (s *socket) idle() (idle bool) {
	_ = s.raw.Control(func(fd uintptr) { idle = nothingToRead(fd) })
	return idle
}

// dead reports whether the kernel has finished with the connection, in good order or not.
func (s *socket) dead() bool {
	dead := true
	_ = s.raw.Control(func(fd uintptr) { dead = disconnected(fd) })
	return dead
}

func disconnected(fd uintptr) bool {
	_, err := unix.Getpeername(int(fd))
	return err != nil
}

// unsent is the number of bytes that were written but have not left yet.
func (s *socket) unsent() int {
	return s.query(func(fd int) (int, error) { return unix.IoctlGetInt(fd, unix.SIOCOUTQNSD) })
}

// awaitEnd blocks until a drained socket is dead or closed.
func (s *socket) awaitEnd() { _ = s.raw.Read(disconnected) }

// hasFailed reports whether the connection has ended with a reset or a timeout.
func (s *socket) hasFailed() bool {
	return s.query(func(fd int) (int, error) { return unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_ERROR) }) != 0
}

// query returns a number from the kernel, or zero if the socket is closed.
func (s *socket) query(ask func(fd int) (int, error)) (n int) {
	_ = s.raw.Control(func(fd uintptr) {
		if answer, err := ask(int(fd)); err == nil {
			n = answer
		}
	})
	return n
}

// control runs f on the socket's descriptor, unless the socket is closed.
func control(raw syscall.RawConn, f func(fd int) error) error {
	var err error
	closed := raw.Control(func(fd uintptr) { err = f(int(fd)) })
	return cmp.Or(closed, err)
}

func wouldBlock(err error) bool { return errors.Is(err, unix.EAGAIN) }
