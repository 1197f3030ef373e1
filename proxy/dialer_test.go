package proxy

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func patiently(to netip.AddrPort) attempt { return attempt{to: to, deadline: time.Now().Add(generous)} }

func listenOn(t *testing.T, addr netip.AddrPort) *tcpListener {
	t.Helper()
	l, err := listen(addr)
	must(t, err)
	t.Cleanup(l.close)
	return l
}

// congested returns a listener that ignores SYNs until it has accepted once.
func congested(t *testing.T) *tcpListener {
	t.Helper()
	l := listenOn(t, loopback)
	var err error
	must(t, l.raw.Control(func(fd uintptr) { err = unix.Listen(int(fd), 0) }))
	must(t, err)
	first, err := newDialer(0).dial(t.Context(), patiently(l.addr()))
	must(t, err)
	t.Cleanup(first.close)
	eventually(t, "the backlog is full", func() (full bool) {
		must(t, l.raw.Control(func(fd uintptr) {
			info, err := unix.GetsockoptTCPInfo(int(fd), unix.SOL_TCP, unix.TCP_INFO)
			full = err == nil && info.Unacked == 1 // a listener's count of waiting connections
		}))
		return full
	})
	return l
}

func TestBothFamiliesAreDialledAndAccepted(t *testing.T) {
	for _, addr := range []string{"127.0.0.1:0", "[::1]:0"} {
		l, err := listen(netip.MustParseAddrPort(addr))
		if errors.Is(err, syscall.EADDRNOTAVAIL) || errors.Is(err, syscall.EAFNOSUPPORT) {
			t.Skip("no IPv6 loopback:", err)
		}
		must(t, err)
		t.Cleanup(l.close)
		dialled, err := newDialer(0).dial(t.Context(), patiently(l.addr()))
		must(t, err)
		accepted, from, err := l.accept()
		must(t, err)
		var want netip.AddrPort
		must(t, dialled.raw.Control(func(fd uintptr) { want = localAddress(fd) }))
		if from != want || from.Addr() != l.addr().Addr() {
			t.Errorf("accepted from %v, dialled from %v", from, want)
		}
		dialled.close()
		accepted.close()
	}
}

func TestAHandshakeThatTakesTimeIsAwaited(t *testing.T) {
	l := congested(t)
	a := patiently(l.addr())
	fd, err := newDialer(0).start(a)
	must(t, err)
	s := newSocket(fd)
	defer s.close()
	if !s.dead() {
		t.Fatal("the first SYN was answered")
	}
	waiting, _, err := l.accept()
	must(t, err)
	defer waiting.close()
	must(t, s.awaitHandshake(t.Context(), a))
	must(t, s.write([]byte("ping")))
}

func TestAFailedDialSaysWhyAndKeepsNoSocket(t *testing.T) {
	closed := listenOn(t, loopback)
	silent, open := congested(t).addr(), listenOn(t, loopback).addr()
	closed.close()
	const briefly = 20 * time.Millisecond
	files := openFiles(t)
	fails := func(ctx context.Context, a attempt, want error) {
		t.Helper()
		_, err := newDialer(0).dialElsewhere(ctx, a)
		if failure, ok := errors.AsType[*net.OpError](err); !ok || !errors.Is(err, want) || failure.Addr.String() != a.to.String() {
			t.Errorf("got %v, want %v for %v", err, want, a.to)
		}
	}
	fails(t.Context(), patiently(closed.addr()), syscall.ECONNREFUSED)
	fails(t.Context(), patiently(open), errOwnAddress)
	fails(t.Context(), attempt{to: silent, deadline: time.Now().Add(briefly)}, os.ErrDeadlineExceeded)
	ctx, cancel := context.WithCancel(t.Context())
	time.AfterFunc(briefly, cancel)
	fails(ctx, patiently(silent), context.Canceled)
	eventually(t, "the sockets are closed", func() bool { return openFiles(t) <= files })
}

func TestOutgoingSocketsCarryTheMark(t *testing.T) {
	s, err := newDialer(0x2a).dial(t.Context(), patiently(listenOn(t, loopback).addr()))
	if errors.Is(err, syscall.EPERM) {
		return // without CAP_NET_ADMIN the dial must fail rather than go out unmarked
	}
	must(t, err)
	defer s.close()
	if mark := option(t, s, unix.SOL_SOCKET, unix.SO_MARK); mark != 0x2a {
		t.Errorf("the mark is %#x", mark)
	}
}
