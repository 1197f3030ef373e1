package proxy

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"
)

// A peer that has vanished is given up on after 30 + 3 × 10 seconds of silence.
const (
	keepAliveIdle     = 30
	keepAliveInterval = 10
	keepAliveProbes   = 3
)

// socket is one end of a relay.
type socket struct {
	*net.TCPConn
	raw syscall.RawConn

	writing atomic.Bool // a write is under way, or has failed
	drained atomic.Bool // reading has reached the end
}

func newSocket(conn *net.TCPConn) *socket {
	raw, _ := conn.SyscallConn() // fails only for a nil connection
	return &socket{TCPConn: conn, raw: raw}
}

// reset closes the socket with a RST. It returns once no system call uses it.
func (s *socket) reset() {
	_ = s.SetLinger(0)
	_ = s.Close()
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

var errNotRedirected = errors.New("the connection was made to the proxy's own port")

// originalDestination asks conntrack where the client meant to connect.
func originalDestination(client *socket) (destination netip.AddrPort, err error) {
	local := addrPortOf(client.LocalAddr())
	query := originalDestination6
	if local.Addr().Is4() {
		query = originalDestination4
	}
	if closed := client.raw.Control(func(fd uintptr) { destination, err = query(int(fd)) }); closed != nil {
		return local, closed
	}
	switch {
	case err != nil:
		return local, fmt.Errorf("conntrack does not know the connection: %w", err)
	case destination == local:
		return local, errNotRedirected
	}
	return destination, nil
}

// x/sys has no getter for a socket address, so these two borrow getters whose
// results are large enough to hold one.

func originalDestination4(fd int) (netip.AddrPort, error) {
	result, err := unix.GetsockoptIPv6Mreq(fd, unix.SOL_IP, unix.SO_ORIGINAL_DST)
	if err != nil {
		return netip.AddrPort{}, err
	}
	sockaddr := result.Multiaddr
	return netip.AddrPortFrom(netip.AddrFrom4([4]byte(sockaddr[4:8])), binary.BigEndian.Uint16(sockaddr[2:4])), nil
}

func originalDestination6(fd int) (netip.AddrPort, error) {
	result, err := unix.GetsockoptIPv6MTUInfo(fd, unix.SOL_IPV6, unix.SO_ORIGINAL_DST) // IP6T_SO_ORIGINAL_DST is the same number
	if err != nil {
		return netip.AddrPort{}, err
	}
	port := binary.BigEndian.Uint16(binary.NativeEndian.AppendUint16(nil, result.Addr.Port))
	return netip.AddrPortFrom(plain(netip.AddrFrom16(result.Addr.Addr)), port), nil
}

func listen(addr netip.AddrPort) (*net.TCPListener, error) {
	// Accepted sockets inherit keepalive, which saves four calls on each.
	config := net.ListenConfig{KeepAlive: -1, Control: keepAliveAnd()}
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

type dialer struct{ listening, speaking net.Dialer }

func newDialer(mark uint32) *dialer {
	var options []socketOption
	if mark != 0 {
		options = []socketOption{{unix.SOL_SOCKET, unix.SO_MARK, int(mark)}}
	}
	// The handshake's last ACK then travels with the first bytes, which saves a packet.
	delayAck := socketOption{unix.SOL_TCP, unix.TCP_QUICKACK, 0}
	return &dialer{
		listening: net.Dialer{KeepAlive: -1, Control: connectAfter(keepAliveAnd(options...))},
		speaking:  net.Dialer{KeepAlive: -1, Control: connectAfter(keepAliveAnd(append(options, delayAck)...))},
	}
}

// dial connects. speaking promises that bytes will be written at once.
func (d *dialer) dial(ctx context.Context, to netip.AddrPort, speaking bool) (*net.TCPConn, error) {
	chosen := &d.listening
	if speaking {
		chosen = &d.speaking
	}
	// Not DialTCP: it binds first, and a bound port cannot be shared between
	// destinations, so a busy proxy would run out of them.
	conn, err := chosen.DialContext(ctx, "tcp", to.String())
	if err != nil {
		return nil, err
	}
	return conn.(*net.TCPConn), nil
}

var errOwnAddress = errors.New("the address belongs to the pod")

// dialElsewhere also catches an address that the pod has gained since the
// snapshot was made: the kernel reaches a local address from that same address.
func (d *dialer) dialElsewhere(ctx context.Context, to netip.AddrPort, speaking bool) (*net.TCPConn, error) {
	conn, err := d.dial(ctx, to, speaking)
	if err == nil && addrPortOf(conn.LocalAddr()).Addr() == to.Addr() {
		newSocket(conn).reset()
		return nil, fmt.Errorf("dial %s: %w", to, errOwnAddress)
	}
	return conn, err
}

type control = func(network, address string, raw syscall.RawConn) error

// connectAfter starts the handshake by a raw call. The dialer's own connect then
// finds it under way or done, and reports how it went.
func connectAfter(prepare control) control {
	return func(network, address string, raw syscall.RawConn) error {
		to, err := netip.ParseAddrPort(address)
		if err == nil {
			err = prepare(network, address, raw)
		}
		if err != nil || !to.Addr().Is4() {
			return err
		}
		return raw.Control(func(fd uintptr) { startConnecting(fd, to) })
	}
}

type socketOption struct{ level, name, value int }

func keepAliveAnd(more ...socketOption) control {
	options := append([]socketOption{
		{unix.SOL_SOCKET, unix.SO_KEEPALIVE, 1},
		{unix.SOL_TCP, unix.TCP_KEEPIDLE, keepAliveIdle},
		{unix.SOL_TCP, unix.TCP_KEEPINTVL, keepAliveInterval},
		{unix.SOL_TCP, unix.TCP_KEEPCNT, keepAliveProbes},
	}, more...)
	return func(_, _ string, raw syscall.RawConn) (err error) {
		closed := raw.Control(func(fd uintptr) {
			for _, o := range options {
				if err == nil {
					err = o.set(fd)
				}
			}
		})
		return errors.Join(closed, os.NewSyscallError("setsockopt", err))
	}
}

func addrPortOf(addr net.Addr) netip.AddrPort {
	tcp, _ := addr.(*net.TCPAddr)
	addrPort := tcp.AddrPort()
	return netip.AddrPortFrom(plain(addrPort.Addr()), addrPort.Port())
}

// plain gives an address its one spelling.
func plain(addr netip.Addr) netip.Addr { return addr.Unmap().WithZone("") }
