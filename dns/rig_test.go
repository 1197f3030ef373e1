package dns

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/miekg/dns"
	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/goleak"
	"go.uber.org/zap"

	"fastlet-egress/internal/events"
	"fastlet-egress/internal/policy"
	"fastlet-egress/internal/resolver"
	"fastlet-egress/internal/resolver/resolvertest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// The sandboxes are loopback addresses.
var (
	picky    = netip.MustParseAddr("127.0.0.2") // allows *.test, except bad.test
	open     = netip.MustParseAddr("127.0.0.3") // allows everything
	refusing = netip.MustParseAddr("127.0.0.4") // allow_out, and so proxied
	tenant   = netip.MustParseAddr("127.0.0.5")
	stranger = netip.MustParseAddr("127.0.0.9")
)

// fakeSubjects judges with real policies. A lease is a name that a subject has had admitted.
type fakeSubjects struct {
	known  map[netip.Addr]policy.Subject
	leased sync.Map
	admits atomic.Int32

	lastAdmitted atomic.Pointer[policy.Resolution]

	onAsk   func(policy.Name, *policy.Lookup)
	onAdmit func(context.Context, *policy.Lookup) error
}

type lease struct {
	addr netip.Addr
	name policy.Name
}

func newSubjects() *fakeSubjects {
	f := &fakeSubjects{known: map[netip.Addr]policy.Subject{}}
	pod := &policy.Pod{SearchDomains: []policy.Name{"cluster.local"}}
	var feed policy.ListBuilder
	feed.Add(policy.Target{Pattern: policy.Pattern{Name: "malware.test"}}, "deny.always.feed", 12)
	overlay := &policy.Overlay{Deny: feed.List()}
	for addr, text := range map[netip.Addr]string{
		picky:                `{"defaultAction":"deny","egress":[{"action":"deny","target":"bad.test"},{"action":"allow","target":"*.test"}]}`,
		open:                 `{"defaultAction":"allow"}`,
		netip.IPv6Loopback(): `{"defaultAction":"allow"}`,
		refusing:             `{"allow_out":["*.test"]}`,
		tenant:               `{"dns":["192.0.2.53"],"egress_ip":["192.0.2.0/24"]}`,
	} {
		rules := policy.Evaluator{Pod: pod, Overlay: overlay, Policy: policy.MustParse(text)}
		f.known[addr] = policy.Subject{UID: "uid-" + addr.String(), Addr: addr, Rules: rules}
	}
	return f
}

func (f *fakeSubjects) Ask(source netip.Addr, name policy.Name, _ bool) (policy.Subject, policy.Lookup) {
	subject, ok := f.known[source]
	if !ok {
		return policy.Subject{}, policy.Lookup{}
	}
	if f.onAsk != nil {
		verdict := subject.Rules.Lookup(name)
		f.onAsk(name, &verdict)
		return subject, verdict
	}
	return subject, subject.Rules.Lookup(name)
}

func (f *fakeSubjects) Leased(subject policy.Subject, answer policy.Resolution) bool {
	_, ok := f.leased.Load(lease{subject.Addr, answer.Name})
	return ok
}

func (f *fakeSubjects) Admit(ctx context.Context, subject policy.Subject, answer policy.Resolution) (policy.Lookup, error) {
	f.admits.Add(1)
	f.lastAdmitted.Store(&answer)
	verdict := subject.Rules.Lookup(answer.Name)
	verdict.Verdict = subject.Rules.LookupViaCNAMEs(answer.Name, answer.Via())
	if f.onAdmit != nil {
		if err := f.onAdmit(ctx, &verdict); err != nil {
			return verdict, err
		}
	}
	if verdict.Allowed {
		f.leased.Store(lease{subject.Addr, answer.Name}, true)
	}
	return verdict, nil
}

// zone answers by a name's first label. Names that start with "slow" get no reply.
func zone(q resolvertest.Query) *dns.Msg {
	name := q.Question[0].Name
	label, _, _ := strings.Cut(name, ".")
	var count int
	if _, err := fmt.Sscanf(label, "many%d", &count); err == nil {
		records := make([]string, min(max(count, 0), 500))
		for i := range records {
			records[i] = fmt.Sprintf("%s 60 A 198.18.%d.%d", name, i>>8, i&255)
		}
		return q.Reply(dns.RcodeSuccess, records...)
	}
	switch {
	case strings.HasPrefix(label, "slow"):
		return nil
	case label == "broken":
		return q.Reply(dns.RcodeRefused)
	case label == "gone":
		return q.Reply(dns.RcodeNameError, "test. 60 SOA ns.test. admin.test. 1 1 1 1 30")
	case label == "cloaked":
		return q.Reply(dns.RcodeSuccess, name+" 60 CNAME bad.test.", "bad.test. 60 A 192.0.2.66", `bad.test. 60 TXT "x"`)
	case label == "cloaked-gone":
		return q.Reply(dns.RcodeNameError, name+" 60 CNAME bad.test.")
	case label == "alias":
		return q.Reply(dns.RcodeSuccess, name+" 900 CNAME edge.test.", "edge.test. 60 A 192.0.2.2", "stray.test. 60 A 192.0.2.66")
	case label == "svc":
		return q.Reply(dns.RcodeSuccess, name+" 60 HTTPS 1 . alpn=h2 ipv4hint=192.0.2.1 ech=AAAA")
	}
	reply := q.Reply(dns.RcodeSuccess, "x. 60 A 192.0.2.1", "x. 60 AAAA 2001:db8::1")
	for _, rr := range reply.Answer {
		rr.Header().Name = name
	}
	return reply
}

// recorder keeps the last event.
type recorder struct {
	mu   sync.Mutex
	last events.Event
}

func (r *recorder) Record(event events.Event) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.last = event
}

func (r *recorder) latest() events.Event {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.last
}

// setup is what a test may choose. Every zero field has a default.
type setup struct {
	Config
	subjects *fakeSubjects
	resolver Resolver // else a real one, which asks rig.upstream
}

type rig struct {
	*Server
	t        testing.TB
	fake     *fakeSubjects
	upstream *resolvertest.Upstream
	events   recorder
	clock    resolvertest.Clock
	reg      *prometheus.Registry
	stop     func()
}

// listen returns a server that is bound and does not serve yet.
func listen(t testing.TB, s setup) *rig {
	t.Helper()
	r := &rig{t: t, fake: cmp.Or(s.subjects, newSubjects()), reg: prometheus.NewRegistry()}
	var err error
	if s.resolver == nil {
		r.upstream = resolvertest.Start(t, zone)
		cfg := resolver.Config{Servers: []netip.AddrPort{r.upstream.Addr}, Timeout: 10 * resolvertest.Patience, Now: r.clock.Now, Memory: s.Memory}
		if s.resolver, err = resolver.New(cfg, r.reg, zap.NewNop()); err != nil {
			t.Fatal(err)
		}
	}
	if s.Addrs == nil {
		s.Addrs = []netip.AddrPort{netip.MustParseAddrPort("127.0.0.1:0")}
	}
	s.Now = r.clock.Now
	s.IdleTimeout = cmp.Or(s.IdleTimeout, 10*resolvertest.Patience)
	if r.Server, err = Listen(s.Config, r.fake, s.resolver, &r.events, r.reg, zap.NewNop()); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(r.Close)
	return r
}

func (r *rig) serve() *rig {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error)
	go func() { done <- r.Serve(ctx) }()
	r.stop = sync.OnceFunc(func() {
		cancel()
		if err := <-done; err != nil {
			r.t.Error(err)
		}
	})
	r.t.Cleanup(r.stop)
	return r
}

func start(t testing.TB, s setup) *rig { return listen(t, s).serve() }

// Addrs returns the bound addresses, in the order of Config.Addrs.
func (r *rig) Addrs() (addrs []netip.AddrPort) {
	for _, listener := range r.listeners {
		addrs = append(addrs, netip.MustParseAddrPort(listener.Addr().String()))
	}
	return addrs
}

func (r *rig) metric(name, label string) int {
	return int(resolvertest.Metric(r.t, r.reg, name, label))
}

func (r *rig) dial(network string, source netip.Addr) client {
	r.t.Helper()
	return dial(r.t, network, source, netip.AddrPortFrom(netip.MustParseAddr("127.0.0.1"), r.Addrs()[0].Port()))
}

func tryDial(t testing.TB, network string, source netip.Addr, server netip.AddrPort) (client, error) {
	dialer := net.Dialer{LocalAddr: net.UDPAddrFromAddrPort(netip.AddrPortFrom(source, 0))}
	if network == "tcp" {
		dialer.LocalAddr = net.TCPAddrFromAddrPort(netip.AddrPortFrom(source, 0))
	}
	conn, err := dialer.Dial(network, server.String())
	if err == nil {
		t.Cleanup(func() { conn.Close() })
	}
	return client{&dns.Conn{Conn: conn, UDPSize: dns.MaxMsgSize}, t}, err
}

func dial(t testing.TB, network string, source netip.Addr, server netip.AddrPort) client {
	t.Helper()
	c, err := tryDial(t, network, source, server)
	if err != nil {
		t.Fatal(err)
	}
	return c
}

func question(name string, qtype uint16) *dns.Msg {
	return new(dns.Msg).SetQuestion(dns.Fqdn(name), qtype)
}

func overBothTransports(t *testing.T, test func(t *testing.T, network string)) {
	for _, network := range []string{"udp", "tcp"} {
		t.Run(network, func(t *testing.T) { test(t, network) })
	}
}
