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

// socket is one end of a relay: the client's connection or the upstream one.
type socket struct {
	*net.TCPConn

	// raw lets a reader wait for bytes before it borrows a buffer for them.
	raw syscall.RawConn

	writing atomic.Bool // a write is under way, or has failed
	drained atomic.Bool // reading has reached the end of the stream
}

func newSocket(conn *net.TCPConn) *socket {
	raw, _ := conn.SyscallConn() // fails only for a nil connection
	return &socket{TCPConn: conn, raw: raw}
}

// close returns once no system call uses the socket.
func (s *socket) close() { _ = s.Close() }

// reset closes the socket with a RST.
func (s *socket) reset() {
	_ = s.SetLinger(0)
	s.close()
}

// dead reports whether the kernel has given up the connection.
func (s *socket) dead() bool {
	return control(s.raw, func(fd int) error {
		_, err := unix.Getpeername(fd)
		return err
	}) != nil
}

// unsent is the number of bytes that were written but have not left yet.
func (s *socket) unsent() (n int) {
	_ = s.raw.Control(func(fd uintptr) { n, _ = unix.IoctlGetInt(int(fd), unix.SIOCOUTQNSD) })
	return n
}

// awaitFailure blocks until a drained socket is reset or times out, and then
// returns true. It returns false when the socket is closed.
func (s *socket) awaitFailure() bool {
	return s.raw.Read(func(fd uintptr) bool {
		errno, err := unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_ERROR)
		return errno != 0 || err != nil
	}) == nil
}

// control runs f on the socket's descriptor, unless the socket is closed.
func control(raw syscall.RawConn, f func(fd int) error) error {
	var err error
	closed := raw.Control(func(fd uintptr) { err = f(int(fd)) })
	return cmp.Or(closed, err)
}

// readNow reads what has arrived, without waiting.
func readNow(fd uintptr, into []byte) (int, error) {
	n, err := unix.Read(int(fd), into)
	if n == 0 && err == nil {
		return 0, io.EOF
	}
	return max(n, 0), err
}

func wouldBlock(err error) bool { return errors.Is(err, unix.EAGAIN) }
