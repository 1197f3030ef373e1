package resolver

import (
	"errors"
	"net"
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"fastlet-egress/internal/resolver/resolvertest"
)

func TestASocketIsReusedOnlyWithNoPortAndNothingUnread(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	server, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.MustParseAddrPort("127.0.0.1:0")))
	must(err)
	defer server.Close()
	addr := server.LocalAddr().(*net.UDPAddr).AddrPort()
	var sockets idleSockets
	defer sockets.closeAll()
	connect := func() udpSocket {
		socket, err := sockets.connect(t.Context(), new(net.Dialer), addr)
		must(err)
		return socket
	}
	port := func(socket udpSocket) (port int) {
		must(socket.control(func(fd int) error {
			own, err := unix.Getsockname(fd)
			if err == nil {
				port = own.(*unix.SockaddrInet4).Port
			}
			return err
		}))
		return port
	}

	first := connect()
	sockets.release(addr, first)
	if got := port(first); got != 0 {
		t.Errorf("an idle socket has port %d", got)
	}
	second := connect()
	if second.UDPConn != first.UDPConn {
		t.Fatal("the idle socket was not used again")
	}

	_, err = server.WriteToUDPAddrPort([]byte("late"), netip.AddrPortFrom(addr.Addr(), uint16(port(second))))
	must(err)
	must(second.control(func(fd int) error {
		for {
			if _, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, int(resolvertest.Patience.Milliseconds())); !errors.Is(err, unix.EINTR) {
				return err
			}
		}
	}))
	sockets.release(addr, second)
	if _, found := sockets.take(addr); found {
		t.Error("a socket with an unread datagram was kept")
	}
}
