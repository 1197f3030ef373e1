package proxy

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/goleak"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"fastlet-egress/internal/credentials"
	"fastlet-egress/internal/events"
	"fastlet-egress/internal/policy"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// generous bounds the wait for things that should happen.
const generous = 20 * time.Second

var (
	loopback = netip.MustParseAddrPort("127.0.0.1:0")
	boxA     = netip.MustParseAddr("127.0.0.2")
	boxB     = netip.MustParseAddr("127.0.0.3")
)

// world is everything around a proxy: subjects, DNS, conntrack and origins. All
// traffic stays on loopback: whatever the proxy dials leads to one listener.
type world struct {
	t       testing.TB
	server  *Server
	logs    *observer.ObservedLogs
	origin  *net.TCPListener
	stop    func()
	history *events.Stream // gets only the meters

	// dialling is held from a client's connect until its destination is known.
	dialling     sync.RWMutex
	destinations map[netip.AddrPort]netip.AddrPort

	mu                 sync.Mutex
	subjects           map[netip.Addr]policy.Subject
	leases, remembered map[netip.Addr]policy.Lease
	leasedNames        map[netip.Addr][]policy.Name
	zone, cache        map[policy.Name]policy.Resolution
	asked              []string
	dialled            []string
	events             []events.Event
	beforeDial         func(ctx context.Context, to netip.AddrPort) error
	beforeAnswer       func() error
}

func newWorld(t testing.TB, adjust ...func(*Server)) *world {
	t.Helper()
	core, logs := observer.New(zap.InfoLevel)
	w := &world{
		t: t, logs: logs, destinations: map[netip.AddrPort]netip.AddrPort{},
		subjects: map[netip.Addr]policy.Subject{}, zone: map[policy.Name]policy.Resolution{},
		leases: map[netip.Addr]policy.Lease{}, remembered: map[netip.Addr]policy.Lease{}, leasedNames: map[netip.Addr][]policy.Name{},
	}
	var err error
	w.history, err = events.New(events.Config{}, prometheus.NewRegistry(), zap.NewNop())
	must(t, err)
	w.origin, err = net.ListenTCP("tcp", net.TCPAddrFromAddrPort(loopback))
	must(t, err)
	t.Cleanup(func() { w.origin.Close() })
	w.server, err = Listen(Config{Addrs: []netip.AddrPort{loopback}}, w, w, w, prometheus.NewRegistry(), zap.New(core))
	must(t, err)
	w.server.destination, w.server.dialer = w.destination, w
	// No time limit plays a part unless the test sets it.
	w.server.timeouts = timeouts{time.Hour, time.Hour, time.Hour, time.Hour, time.Hour, time.Hour, generous, time.Hour, time.Hour, time.Hour}
	for _, f := range adjust {
		f(w.server)
	}
	ctx, cancel := context.WithCancel(context.Background())
	served := make(chan error)
	go func() { served <- w.server.Serve(ctx) }()
	w.stop = sync.OnceFunc(func() {
		cancel()
		must(t, <-served)
		if lent := w.server.pools.pipes.lent; lent != 0 {
			t.Errorf("%d pipes were never returned", lent)
		}
		s := w.server
		eventually(t, "the interceptor has given its memory back", func() bool { return s.sessions.InUse() == 0 })
		if spares := s.spares.quota.InUse(); spares != 0 {
			t.Errorf("%d spares are still charged", spares)
		}
		if relays, preambles, buffers := s.relays.InUse(), s.preambles.InUse(), s.buffers.quota.InUse(); relays != 0 || preambles != 0 || buffers != 0 {
			t.Errorf("%d relays, %d preambles and %d bytes of buffers are still charged", relays, preambles, buffers)
		}
	})
	t.Cleanup(w.stop)
	return w
}

func shortSilence(s *Server) {
	const short = 10 * time.Millisecond
	s.timeouts.silence, s.timeouts.slowStarter, s.timeouts.leasedSilence = short, short, short
}

// configured gives the server the quotas of another Config.
func configured(cfg Config) func(*Server) {
	return func(s *Server) {
		cfg.MaxRelays = cmp.Or(cfg.MaxRelays, DefaultMaxRelays)
		s.cfg, s.relays, s.preambles, s.buffers = cfg, newRelayQuota(cfg), newPreambleQuota(cfg), newBufferQuota(cfg)
		s.sessions, s.spares = newSessionQuota(cfg), newSpares(cfg)
		s.ports = newSourcePorts(cfg, defaultPortCount)
	}
}

func (w *world) with(change func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	change()
}

func (w *world) Active(source netip.Addr) (subject policy.Subject, ok bool) {
	w.with(func() { subject, ok = w.subjects[source] })
	return subject, ok
}

func (w *world) Lease(_ policy.Subject, addr netip.Addr) (lease policy.Lease) {
	w.with(func() { lease = w.leases[addr] })
	return lease
}

func (w *world) Remembered(_ policy.Subject, addr netip.Addr) (lease policy.Lease) {
	w.with(func() { lease = w.leases[addr].Join(w.remembered[addr]) })
	return lease
}

func (w *world) LeasedNames(_ policy.Subject, addr netip.Addr) (names []policy.Name) {
	w.with(func() { names = w.leasedNames[addr] })
	return names
}

func (w *world) Vault(subject policy.Subject) *credentials.Vault {
	vault, _ := subject.Rules.Vault.(*credentials.Vault)
	return vault
}

func (w *world) IsNXDomain(_ context.Context, name policy.Name) (missing bool) {
	w.with(func() { missing = w.zone[name].Name == "" })
	return missing
}

func (w *world) Addresses(_ context.Context, name policy.Name, ipv6 bool) (answer policy.Resolution, err error) {
	var hook func() error
	w.with(func() {
		answer, hook = w.zone[name], w.beforeAnswer
		w.asked = append(w.asked, string(name)+map[bool]string{true: " AAAA"}[ipv6])
	})
	if hook != nil {
		err = hook()
	}
	return answer, err
}

func (w *world) CachedAddresses(name policy.Name, _ bool) (answer policy.Resolution, cached bool) {
	w.with(func() { answer, cached = w.cache[name] })
	return answer, cached
}

func (w *world) Record(event events.Event) { w.with(func() { w.events = append(w.events, event) }) }

func (w *world) Meter(uid string, target events.Target) *events.Meter {
	return w.history.Meter(uid, target)
}

func (w *world) destination(client *socket) (netip.AddrPort, error) {
	w.dialling.RLock()
	defer w.dialling.RUnlock()
	return w.destinations[addrPortOf(client.RemoteAddr())], nil
}

func (w *world) Dial(ctx context.Context, to netip.AddrPort, writesFirst bool) (*net.TCPConn, error) {
	var hook func(context.Context, netip.AddrPort) error
	w.with(func() { hook, w.dialled = w.beforeDial, append(w.dialled, to.String()) })
	if hook != nil {
		if err := hook(ctx, to); err != nil {
			return nil, err
		}
	}
	return directDialer{}.connect(ctx, addrPortOf(w.origin.Addr()), writesFirst)
}

// bind publishes a policy written as "deny", "allow a.test", ...
func (w *world) bind(source netip.Addr, defaultAction string, rules ...string) {
	list := make([]string, len(rules))
	for i, rule := range rules {
		action, target, _ := strings.Cut(rule, " ")
		list[i] = `{"action":"` + action + `","target":"` + target + `"}`
	}
	pod := &policy.Pod{
		Proxy:         true,
		SearchDomains: []policy.Name{"svc.test"},
		SlotNets:      []netip.Prefix{netip.MustParsePrefix("10.99.0.0/24")},
		Addrs:         []netip.Addr{netip.MustParseAddr("198.51.100.9")},
	}
	own := policy.MustParse(`{"defaultAction":"` + defaultAction + `","egress":[` + strings.Join(list, ",") + `]}`)
	w.with(func() {
		w.subjects[source] = policy.Subject{
			UID: "box-" + source.String(), Addr: source, Activation: w.subjects[source].Activation,
			Rules: policy.Evaluator{Pod: pod, Overlay: &policy.Overlay{}, Policy: own},
		}
	})
}

func (w *world) rebind(source netip.Addr) {
	w.with(func() {
		subject := w.subjects[source]
		subject.Activation++
		w.subjects[source] = subject
	})
}

// publish takes addresses and CNAME targets.
func (w *world) publish(name policy.Name, records ...string) {
	answer := policy.Resolution{Name: name}
	for _, record := range records {
		if addr, err := netip.ParseAddr(record); err == nil {
			answer.Addrs = append(answer.Addrs, policy.TimedAddr{Addr: addr})
		} else {
			answer.Chain = append(answer.Chain, policy.Hop{Target: policy.Name(record)})
		}
	}
	w.with(func() { w.zone[name] = answer })
}

func (w *world) lease(text string, through ...policy.Name) {
	addr := netip.MustParseAddr(text)
	w.with(func() { w.leases[addr], w.leasedNames[addr] = policy.Lease{Open: true}, through })
}

// peer is a client or an origin.
type peer struct {
	*net.TCPConn
	t testing.TB
}

func (w *world) peer(conn *net.TCPConn, err error) peer {
	w.t.Helper()
	must(w.t, err)
	w.t.Cleanup(func() { conn.Close() })
	return peer{conn, w.t}
}

func (w *world) tryConnect(source netip.Addr, to string) (*net.TCPConn, error) {
	w.dialling.Lock()
	defer w.dialling.Unlock()
	conn, err := new(net.Dialer).DialTCP(context.Background(), "tcp", netip.AddrPortFrom(source, 0), w.server.Addrs()[0])
	if err == nil {
		w.destinations[addrPortOf(conn.LocalAddr())] = netip.MustParseAddrPort(to)
	}
	return conn, err
}

func (w *world) connect(source netip.Addr, to string) peer {
	w.t.Helper()
	return w.peer(w.tryConnect(source, to))
}

func (w *world) accept() peer {
	w.t.Helper()
	must(w.t, w.origin.SetDeadline(time.Now().Add(generous)))
	return w.peer(w.origin.AcceptTCP())
}

// passes opens a relay and shows that it carries bytes both ways.
func (w *world) passes(source netip.Addr, to, first string) (client, origin peer) {
	w.t.Helper()
	client = w.connect(source, to)
	client.send(first)
	origin = w.accept()
	origin.expect(first)
	origin.send("reply")
	client.expect("reply")
	return client, origin
}

// refuses allows for a reset that is faster than the client's connect or write.
func (w *world) refuses(source netip.Addr, to, first string) {
	w.t.Helper()
	conn, err := w.tryConnect(source, to)
	if err == nil {
		defer conn.Close()
		if _, err = conn.Write([]byte(first)); err == nil {
			peer{conn, w.t}.expectReset()
			return
		}
	}
	if !isReset(err) {
		w.t.Fatalf("got %v, want a reset", err)
	}
}

func (w *world) wantDialled(want ...string) {
	w.t.Helper()
	var got []string
	if w.with(func() { got = slices.Clone(w.dialled) }); !slices.Equal(got, want) {
		w.t.Errorf("dialled %q, want %q", got, want)
	}
}

// wantEvents takes "allowed|denied|failed NAME DESTINATION RULE".
func (w *world) wantEvents(want ...string) {
	w.t.Helper()
	var got []string
	eventually(w.t, "the events are recorded", func() bool {
		got = nil
		w.with(func() {
			for _, e := range w.events {
				verdict := "denied"
				if e.Allowed {
					verdict = map[bool]string{true: "allowed", false: "failed"}[e.Error == ""]
				}
				got = append(got, strings.Join([]string{verdict, string(e.Name), e.Destination.String(), e.Rule}, " "))
			}
		})
		return len(got) >= len(want)
	})
	if !slices.Equal(got, want) {
		w.t.Errorf("events:\n got %q\nwant %q", got, want)
	}
}

func (w *world) awaitRelays(want int) {
	w.t.Helper()
	eventually(w.t, "the number of relays settles", func() bool { return len(w.server.conns.all()) == want })
}

func (p peer) send(data string) {
	p.t.Helper()
	_, err := io.WriteString(p, data)
	must(p.t, err)
}

func (p peer) expect(want string) {
	p.t.Helper()
	must(p.t, p.SetReadDeadline(time.Now().Add(generous)))
	got := make([]byte, len(want))
	if n, err := io.ReadFull(p, got); err != nil || !bytes.Equal(got, []byte(want)) {
		p.t.Fatalf("read %d bytes %.40q (%v), want %d bytes %.40q", n, got[:n], err, len(want), want)
	}
}

func (p peer) expectError(within time.Duration, want error) {
	p.t.Helper()
	must(p.t, p.SetReadDeadline(time.Now().Add(within)))
	got := make([]byte, 40)
	if n, err := p.Read(got); !errors.Is(err, want) {
		p.t.Fatalf("read %q (%v), want %v", got[:n], err, want)
	}
}

func (p peer) expectReset() { p.t.Helper(); p.expectError(generous, syscall.ECONNRESET) }
func (p peer) expectEOF()   { p.t.Helper(); p.expectError(generous, io.EOF) }
func (p peer) expectNothing() {
	p.t.Helper()
	p.expectError(50*time.Millisecond, os.ErrDeadlineExceeded)
}

func (p peer) reset() {
	_ = p.SetLinger(0)
	p.Close()
}

func talk(client, origin peer) {
	client.t.Helper()
	client.send("\x00ping")
	origin.expect("\x00ping")
	origin.send("pong")
	client.expect("pong")
}

func request(host string) string { return "GET / HTTP/1.1\r\nHost: " + host + "\r\n\r\n" }

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(generous); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("still waiting until %s", what)
		}
	}
}

func isReset(err error) bool { return errors.Is(err, syscall.ECONNRESET) }
