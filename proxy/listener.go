package proxy

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"

	"golang.org/x/sys/unix"
)

// listener is the part of *net.TCPListener that the server uses. Tests make it fail.
type listener interface {
	AcceptTCP() (*net.TCPConn, error)
	Addr() net.Addr
	Close() error
}

func listen(addr netip.AddrPort) (*net.TCPListener, error) {
	config := net.ListenConfig{KeepAlive: -1} // accepted sockets inherit it
	config.Control = func(_, _ string, raw syscall.RawConn) error { return control(raw, prepareListener) }
	config.SetMultipathTCP(false) // MPTCP sockets do not answer SO_ORIGINAL_DST
	network := "tcp6"
	if addr.Addr().Is4() {
		network = "tcp4"
	}
	l, err := config.Listen(context.Background(), network, addr.String())
	if err != nil {
		return nil, err
	}
	return l.(*net.TCPListener), nil
}

var errNotRedirected = errors.New("the connection was made to the proxy's own port")

// originalDestination asks conntrack where the client meant to connect. If that
// fails, it returns the proxy's own address with the error.
func originalDestination(client *socket) (netip.AddrPort, error) {
	local := addrPortOf(client.LocalAddr())
	query := originalIPv6
	if local.Addr().Is4() {
		query = originalIPv4
	}
	var destination netip.AddrPort
	err := control(client.raw, func(fd int) (err error) {
		destination, err = query(fd)
		return err
	})
	switch {
	case err != nil:
		return local, fmt.Errorf("conntrack does not know the connection: %w", err)
	case destination == local:
		return local, errNotRedirected
	}
	return destination, nil
}

// originalIPv4 reads SO_ORIGINAL_DST, which is a sockaddr_in. Package unix has no
// getter for that type, so the getter of another type provides the 16 bytes.
func originalIPv4(fd int) (netip.AddrPort, error) {
	value, err := unix.GetsockoptIPv6Mreq(fd, unix.SOL_IP, unix.SO_ORIGINAL_DST)
	if err != nil {
		return netip.AddrPort{}, err
	}
	port, addr := value.Multiaddr[2:4], value.Multiaddr[4:8]
	return netip.AddrPortFrom(netip.AddrFrom4([4]byte(addr)), binary.BigEndian.Uint16(port)), nil
}

// originalIPv6 reads the IPv6 option of the same number, through the getter of a
// type that starts with a sockaddr_in6.
func originalIPv6(fd int) (netip.AddrPort, error) {
	value, err := unix.GetsockoptIPv6MTUInfo(fd, unix.SOL_IPV6, unix.SO_ORIGINAL_DST)
	if err != nil {
		return netip.AddrPort{}, err
	}
	port := binary.NativeEndian.AppendUint16(nil, value.Addr.Port)
	return netip.AddrPortFrom(canonical(netip.AddrFrom16(value.Addr.Addr)), binary.BigEndian.Uint16(port)), nil
}

func addrPortOf(addr net.Addr) netip.AddrPort {
	tcp, _ := addr.(*net.TCPAddr)
	addrPort := tcp.AddrPort()
	return netip.AddrPortFrom(canonical(addrPort.Addr()), addrPort.Port())
}

// canonical removes the IPv4 mapping and the zone, so that equal addresses compare equal.
func canonical(addr netip.Addr) netip.Addr { return addr.Unmap().WithZone("") }
