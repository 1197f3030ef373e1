package proxy

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func listenOnLoopback(t *testing.T) (*net.TCPListener, netip.AddrPort) {
	t.Helper()
	l, err := listen(loopback)
	must(t, err)
	t.Cleanup(func() { l.Close() })
	return l, addrPortOf(l.Addr())
}

// congested returns the address of a listener that ignores SYNs, because its backlog is full.
func congested(t *testing.T) netip.AddrPort {
	t.Helper()
	l, addr := listenOnLoopback(t)
	raw, err := l.SyscallConn()
	must(t, err)
	must(t, control(raw, func(fd int) error { return unix.Listen(fd, 0) }))
	first, err := directDialer{}.connect(t.Context(), addr, false)
	must(t, err)
	t.Cleanup(func() { first.Close() })
	eventually(t, "the backlog is full", func() (full bool) {
		must(t, raw.Control(func(fd uintptr) {
			info, err := unix.GetsockoptTCPInfo(int(fd), unix.SOL_TCP, unix.TCP_INFO)
			full = err == nil && info.Unacked == 1 // a listener's count of waiting connections
		}))
		return full
	})
	return addr
}

func TestAFailedDialSaysWhyAndKeepsNoSocket(t *testing.T) {
	gone, closed := listenOnLoopback(t)
	_, open := listenOnLoopback(t)
	silent := congested(t)
	must(t, gone.Close())
	const briefly = 20 * time.Millisecond
	files := openFiles(t)
	fails := func(ctx context.Context, to netip.AddrPort, want error) {
		t.Helper()
		_, err := directDialer{}.Dial(ctx, to, false)
		if failure, ok := errors.AsType[*net.OpError](err); !ok || !errors.Is(err, want) || failure.Addr.String() != to.String() {
			t.Errorf("got %v, want %v for %v", err, want, to)
		}
	}
	fails(t.Context(), closed, syscall.ECONNREFUSED)
	fails(t.Context(), open, errOwnAddress)
	ctx, cancel := context.WithCancel(t.Context())
	time.AfterFunc(briefly, cancel)
	fails(ctx, silent, context.Canceled)
	eventually(t, "the sockets are closed", func() bool { return openFiles(t) <= files })
}

func TestOutgoingSocketsCarryTheMark(t *testing.T) {
	_, addr := listenOnLoopback(t)
	upstream, err := directDialer{mark: 0x2a}.connect(t.Context(), addr, false)
	if errors.Is(err, syscall.EPERM) {
		return // without CAP_NET_ADMIN the dial must fail rather than go out unmarked
	}
	must(t, err)
	defer upstream.Close()
	if mark := option(t, newSocket(upstream), unix.SOL_SOCKET, unix.SO_MARK); mark != 0x2a {
		t.Errorf("the mark is %#x", mark)
	}
}
