package resolver

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// maxIdleSockets is as many lookups as one subject may have in flight.
const maxIdleSockets = 256

// udpSocket carries one query at a time to one server.
type udpSocket struct {
	*net.UDPConn
	server unix.Sockaddr
}

// idleSockets keeps UDP sockets between queries, since opening and closing one costs a fifth of
// a lookup. An idle socket is disconnected, which takes its port away, and the kernel draws a
// new random port when it is connected again. So a forger learns nothing from earlier queries.
// Resolver.Run closes the idle sockets every second.
type idleSockets struct {
	mu       sync.Mutex // guards the fields below
	byServer map[netip.AddrPort][]udpSocket
	count    int
}

// connect returns a socket with a port of its own, which gets only what comes from the server.
func (s *idleSockets) connect(ctx context.Context, dialer *net.Dialer, server netip.AddrPort) (udpSocket, error) {
	if socket, found := s.take(server); found {
		if socket.control(func(fd int) error { return unix.Connect(fd, socket.server) }) == nil {
			return socket, nil
		}
		socket.Close() // the dialer gives the better error
	}
	conn, err := dialer.DialUDP(ctx, "udp", netip.AddrPort{}, server)
	return udpSocket{UDPConn: conn}, err
}

func (s *idleSockets) take(server netip.AddrPort) (socket udpSocket, found bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	idle := s.byServer[server]
	if len(idle) == 0 {
		return udpSocket{}, false
	}
	s.byServer[server] = idle[:len(idle)-1]
	s.count--
	return idle[len(idle)-1], true
}

// release keeps or closes a socket whose query is over.
func (s *idleSockets) release(server netip.AddrPort, socket udpSocket) {
	if socket.control(socket.disconnect) != nil || !s.keep(server, socket) {
		socket.Close()
	}
}

func (s *idleSockets) keep(server netip.AddrPort, socket udpSocket) (kept bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.count == maxIdleSockets {
		return false
	}
	if s.byServer == nil {
		s.byServer = map[netip.AddrPort][]udpSocket{}
	}
	s.byServer[server] = append(s.byServer[server], socket)
	s.count++
	return true
}

func (s *idleSockets) closeAll() {
	s.mu.Lock()
	byServer := s.byServer
	s.byServer, s.count = nil, 0
	s.mu.Unlock()
	for _, idle := range byServer {
		for _, socket := range idle {
			socket.Close()
		}
	}
}

var errUnread = errors.New("the socket holds a datagram or an error")

// disconnect fails if anything more has arrived, which the next query must not see.
func (s *udpSocket) disconnect(fd int) (err error) {
	if s.server == nil {
		if s.server, err = unix.Getpeername(fd); err != nil {
			return err
		}
	}
	nowhere := unix.RawSockaddr{Family: unix.AF_UNSPEC} // x/sys has no Sockaddr for this family
	if _, _, errno := unix.Syscall(unix.SYS_CONNECT, uintptr(fd), uintptr(unsafe.Pointer(&nowhere)), unsafe.Sizeof(nowhere)); errno != 0 {
		return errno
	}
	var first [1]byte
	if _, err := unix.Read(fd, first[:]); !errors.Is(err, unix.EAGAIN) {
		return errUnread
	}
	return nil
}

func (s *udpSocket) control(use func(fd int) error) error {
	raw, err := s.SyscallConn()
	if err != nil {
		return err
	}
	controlErr := raw.Control(func(fd uintptr) { err = use(int(fd)) })
	return errors.Join(controlErr, err)
}
