package proxy

import (
	"cmp"
	"os"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"
)

// socket is one end of a relay. It is a bare descriptor under Go's poller: a
// net.TCPConn costs several more system calls and allocations to set up.
type socket struct {
	file *os.File
	raw  syscall.RawConn

	writing atomic.Bool // a write is under way, or has failed
	drained atomic.Bool // reading has reached the end
}

// newSocket takes over a non-blocking descriptor.
func newSocket(fd uintptr) *socket { return socketOf(os.NewFile(fd, "socket")) }

func socketOf(file *os.File) *socket {
	raw, _ := file.SyscallConn() // fails only for a nil file
	return &socket{file: file, raw: raw}
}

// close returns once no system call uses the socket.
func (s *socket) close() { _ = s.file.Close() }

// reset closes the socket with a RST.
func (s *socket) reset() {
	_ = s.raw.Control(func(fd uintptr) {
		_ = unix.SetsockoptLinger(int(fd), unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
	})
	s.close()
}

// set is for options that only change timing, so a failure does no harm.
func (s *socket) set(option socketOption) {
	_ = s.raw.Control(func(fd uintptr) { _ = option.set(fd) })
}

func (s *socket) write(data []byte) (err error) {
	waitErr := s.raw.Write(func(fd uintptr) bool {
		for err = nil; len(data) > 0 && err == nil; {
			var n int
			n, err = send(fd, data, false)
			data = data[n:]
		}
		return !wouldBlock(err)
	})
	return cmp.Or(waitErr, err)
}

// closeWrite sends a FIN. If the socket has failed, its reader finds out.
func (s *socket) closeWrite() { _ = s.raw.Control(shutDownWriting) }

// dead reports whether the kernel has given up the connection.
func (s *socket) dead() bool {
	dead := true
	_ = s.raw.Control(func(fd uintptr) {
		_, err := unix.Getpeername(int(fd))
		dead = err != nil
	})
	return dead
}

// unsent is the number of bytes that were written but have not left yet.
func (s *socket) unsent() (n int) {
	_ = s.raw.Control(func(fd uintptr) { n, _ = unix.IoctlGetInt(int(fd), unix.SIOCOUTQNSD) })
	return n
}

// awaitFailure blocks until a drained socket is reset, times out or is closed.
func (s *socket) awaitFailure() (failed bool) {
	return s.raw.Read(func(fd uintptr) bool {
		errno, err := unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_ERROR)
		return errno != 0 || err != nil
	}) == nil
}
