package proxy

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"
)

type exhaustedListener struct {
	listener
	failures int
}

func (l *exhaustedListener) AcceptTCP() (*net.TCPConn, error) {
	if l.failures--; l.failures >= 0 {
		return nil, os.NewSyscallError("accept4", syscall.EMFILE)
	}
	return l.listener.AcceptTCP()
}

func TestAcceptErrorsAreSurvived(t *testing.T) {
	w := newWorld(t, func(s *Server) { s.listeners[0] = &exhaustedListener{s.listeners[0], 3} })
	w.bind(boxA, "allow")
	w.passes(boxA, "192.0.2.1:443", "\x00ping")
	if count := testutil.ToFloat64(w.server.metrics.acceptErrors); count != 3 || w.logs.Len() != 1 {
		t.Errorf("%v errors counted and %d logged", count, w.logs.Len())
	}
}

func TestADirectConnectionIsRefused(t *testing.T) {
	w := newWorld(t, func(s *Server) { s.destination = originalDestination })
	w.bind(boxA, "allow", "allow a.test")
	w.publish("a.test", "192.0.2.1")
	w.refuses(boxA, "192.0.2.1:443", hello("a.test"))
	w.wantEvents("denied  " + w.server.Addrs()[0].String() + " local")
	w.wantDialled()
}

func option(t *testing.T, s *socket, level, name int) (value int) {
	var err error
	must(t, s.raw.Control(func(fd uintptr) { value, err = unix.GetsockoptInt(int(fd), level, name) }))
	must(t, err)
	return value
}

func TestBothEndsAreKeptAlive(t *testing.T) {
	w, _, _ := openRelay(t)
	c := w.server.conns.all()[0]
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, s := range []*socket{c.client, c.upstream} {
		if on, idle := option(t, s, unix.SOL_SOCKET, unix.SO_KEEPALIVE), option(t, s, unix.SOL_TCP, unix.TCP_KEEPIDLE); on != 1 || idle != int(keepAlive.Idle.Seconds()) {
			t.Errorf("keepalive is %d, after %d s", on, idle)
		}
	}
}

func TestListenSaysWhatIsWrong(t *testing.T) {
	w := newWorld(t)
	for want, cfg := range map[string]Config{
		"no address":     {},
		"negative":       {Addrs: []netip.AddrPort{loopback}, MaxRelays: -1},
		"already in use": {Addrs: []netip.AddrPort{loopback, w.server.Addrs()[0]}},
	} {
		if _, err := Listen(cfg, w, w, w, prometheus.NewRegistry(), zap.NewNop()); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestServeReportsALostListener(t *testing.T) {
	w := newWorld(t)
	s, err := Listen(Config{Addrs: []netip.AddrPort{loopback, loopback}}, w, w, w, prometheus.NewRegistry(), zap.NewNop())
	must(t, err)
	must(t, s.listeners[1].Close())
	if err := s.Serve(context.Background()); !errors.Is(err, net.ErrClosed) {
		t.Errorf("got %v", err)
	}
}

func memoryInUse() uint64 {
	runtime.GC()
	runtime.GC() // empties the pools
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return stats.HeapInuse + stats.StackInuse
}

func openFiles(t testing.TB) int {
	entries, err := os.ReadDir("/proc/self/fd")
	must(t, err)
	return len(entries)
}

// idleRelays opens n relays that have each carried a burst, and returns the
// memory that they take, the test's own ends included.
func idleRelays(t testing.TB, n int) (bytes int) {
	w := newWorld(t, configured(Config{Sidecar: true}))
	w.bind(boxA, "deny", "allow a.test")
	w.publish("a.test", "192.0.2.1")
	first, burst := hello("a.test"), noise(48<<10)
	memory, files := memoryInUse(), openFiles(t)
	for range n {
		client, origin := w.passes(boxA, "192.0.2.1:443", first)
		origin.send(burst)
		client.expect(burst)
	}
	eventually(t, "no relay holds a pipe", func() bool { return w.pipesLent() == 0 })
	if extra := openFiles(t) - files - 4*n; extra > 2*maxIdlePipes {
		t.Errorf("%d descriptors are open beyond the sockets", extra)
	}
	w.with(func() { w.events, w.asked, w.dialled = nil, nil, nil })
	return int(memoryInUse()) - int(memory)
}

func TestIdleRelaysAreSmall(t *testing.T) {
	const relays, budget = 512, 64 << 20 / DefaultMaxRelays
	each := idleRelays(t, relays) / relays
	if t.Logf("%d bytes a relay", each); each > budget {
		t.Errorf("want at most %d", budget)
	}
}
