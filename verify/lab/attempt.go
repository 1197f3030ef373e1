package lab

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// Attempt is a socket whose connection has been begun and not waited for, so
// that a test can start many and wait for silence once. Writing to it waits for
// the handshake.
type Attempt struct {
	net.Conn
	TCP bool
}

// Begin connects from a source port, from any goroutine. The SYN of a TCP attempt
// has been sent when it returns. A port that was used before may still have a
// conntrack entry, and would then pass as an open flow.
func (h *Host) Begin(tcp bool, from uint16, to netip.AddrPort) (Attempt, error) {
	if _, err := destination(to.String()); err != nil {
		return Attempt{}, err
	}
	family, kind := unix.AF_INET6, unix.SOCK_DGRAM
	var self, peer unix.Sockaddr = &unix.SockaddrInet6{Port: int(from)}, &unix.SockaddrInet6{Addr: to.Addr().As16(), Port: int(to.Port())}
	if to.Addr().Is4() {
		family, self, peer = unix.AF_INET, &unix.SockaddrInet4{Port: int(from)}, &unix.SockaddrInet4{Addr: to.Addr().As4(), Port: int(to.Port())}
	}
	if tcp {
		kind = unix.SOCK_STREAM
	}
	var fd int
	if err := h.Do(func() (err error) {
		fd, err = unix.Socket(family, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		return err
	}); err != nil {
		return Attempt{}, err
	}
	file := os.NewFile(uintptr(fd), "attempt")
	defer file.Close()
	// Closing sends a reset, so nothing is retransmitted into a later test step.
	if err := errors.Join(unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}), unix.Bind(fd, self)); err != nil {
		return Attempt{}, err
	}
	if err := unix.Connect(fd, peer); err != nil && !errors.Is(err, unix.EINPROGRESS) {
		return Attempt{}, err
	}
	conn, err := net.FileConn(file)
	return Attempt{conn, tcp}, err
}

// Heard reports, without waiting, what has come back: Dropped for nothing at
// all, Reset, Passes for unread data, or Stalled for only a TCP handshake.
func (a Attempt) Heard() (outcome Outcome) {
	raw, err := a.Conn.(syscall.Conn).SyscallConn()
	if err == nil {
		err = raw.Control(func(fd uintptr) { outcome = heard(int(fd), a.TCP) })
	}
	if err != nil {
		return outcomeOf(err)
	}
	return outcome
}

func heard(fd int, tcp bool) Outcome {
	switch size, _, err := unix.Recvfrom(fd, make([]byte, 1), unix.MSG_PEEK|unix.MSG_DONTWAIT); {
	case size > 0:
		return Passes
	case err == nil:
		return Reset
	case !errors.Is(err, unix.EAGAIN):
		return outcomeOf(err)
	}
	if _, err := unix.Getpeername(fd); tcp && err == nil {
		return Stalled
	}
	return Dropped
}

// OutcomeOf is the outcome of a probe that ended with an error.
func OutcomeOf(err error) Outcome { return outcomeOf(err) }

// Drain returns once the World's echo servers have dealt with what had reached them.
func (w *World) Drain() {
	w.drainUDP()
	w.probe("tcp", "", "127.0.0.1", 8080, Patience)
}
