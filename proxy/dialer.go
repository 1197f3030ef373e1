package proxy

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"syscall"

	"golang.org/x/sys/unix"
)

// Dialer opens the upstream connection of a relay. The address has been judged
// already. The context bounds the dial, not the life of the connection.
// writesFirst promises a write as soon as Dial has returned.
type Dialer interface {
	Dial(ctx context.Context, to netip.AddrPort, writesFirst bool) (*net.TCPConn, error)
}

// directDialer connects straight to the address.
type directDialer struct {
	mark uint32 // Config.Mark

	// trusted is for the addresses that the operator has set, which may be the pod's own.
	trusted bool
}

var errOwnAddress = errors.New("the address belongs to the pod")

// Dial refuses an address that the pod has gained since the rules last saw its
// addresses. The kernel connects to a local address from that same address.
func (d directDialer) Dial(ctx context.Context, to netip.AddrPort, writesFirst bool) (*net.TCPConn, error) {
	upstream, err := d.connect(ctx, to, writesFirst)
	if err != nil {
		return nil, err
	}
	if !d.trusted && addrPortOf(upstream.LocalAddr()).Addr() == to.Addr() {
		newSocket(upstream).reset()
		return nil, &net.OpError{Op: "dial", Net: "tcp", Addr: net.TCPAddrFromAddrPort(to), Err: errOwnAddress}
	}
	return upstream, nil
}

// connect binds no source port first. A bound port cannot be shared between
// destinations, so a busy proxy would run out of ports.
func (d directDialer) connect(ctx context.Context, to netip.AddrPort, writesFirst bool) (*net.TCPConn, error) {
	dialer := net.Dialer{KeepAliveConfig: keepAlive, Control: func(_, _ string, raw syscall.RawConn) error {
		return control(raw, func(fd int) error { return d.prepare(fd, writesFirst) })
	}}
	upstream, err := dialer.DialContext(ctx, "tcp", to.String())
	if err != nil {
		return nil, err
	}
	return upstream.(*net.TCPConn), nil
}

func (d directDialer) prepare(fd int, writesFirst bool) error {
	if d.mark != 0 {
		if err := setOption(fd, unix.SOL_SOCKET, unix.SO_MARK, int(d.mark)); err != nil {
			return err
		}
	}
	if writesFirst {
		// On a socket that connects, this makes the handshake's last ACK travel with the first bytes.
		_ = setOption(fd, unix.SOL_TCP, unix.TCP_DEFER_ACCEPT, 1) // without it, there is one more packet
	}
	return prepareDial(fd)
}
