package proxy

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"

	"golang.org/x/sys/unix"
)

// listener is an interface so that tests can make it fail.
type listener interface {
	// accept returns net.ErrClosed once the listener is closed.
	accept() (client *socket, from netip.AddrPort, err error)
	addr() netip.AddrPort
	close()
}

type tcpListener struct {
	*socket
	bound netip.AddrPort
}

func listen(addr netip.AddrPort) (*tcpListener, error) {
	var config net.ListenConfig
	config.SetMultipathTCP(false) // MPTCP sockets do not answer SO_ORIGINAL_DST
	network := "tcp6"
	if addr.Addr().Is4() {
		network = "tcp4"
	}
	l, err := config.Listen(context.Background(), network, addr.String())
	if err != nil {
		return nil, err
	}
	defer l.Close()
	file, err := l.(*net.TCPListener).File()
	if err != nil {
		return nil, err
	}
	s := socketOf(file)
	// Accepted sockets inherit the options, which saves setting them on each.
	var bound netip.AddrPort
	_ = s.raw.Control(func(fd uintptr) { bound, err = localAddress(fd), setAll(fd, relayOptions) })
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return &tcpListener{s, bound}, nil
}

func (l *tcpListener) addr() netip.AddrPort { return l.bound }

func (l *tcpListener) accept() (client *socket, from netip.AddrPort, err error) {
	var accepted int
	closed := l.raw.Read(func(fd uintptr) bool {
		for err = unix.ECONNABORTED; errors.Is(err, unix.ECONNABORTED); { // gone while it waited
			accepted, from, err = acceptFrom(fd)
		}
		return !wouldBlock(err)
	})
	switch {
	case closed != nil:
		return nil, from, net.ErrClosed
	case err != nil:
		return nil, from, os.NewSyscallError("accept4", err)
	}
	return newSocket(uintptr(accepted)), from, nil
}

var errNotRedirected = errors.New("the connection was made to the proxy's own port")

// originalDestination asks conntrack where the client meant to connect.
func originalDestination(client *socket) (destination netip.AddrPort, err error) {
	var local netip.AddrPort
	closed := client.raw.Control(func(fd uintptr) {
		local = localAddress(fd)
		destination, err = originalAddress(fd, local.Addr())
	})
	switch {
	case closed != nil:
		return local, closed
	case err != nil:
		return local, fmt.Errorf("conntrack does not know the connection: %w", err)
	case destination == local:
		return local, errNotRedirected
	}
	return destination, nil
}
