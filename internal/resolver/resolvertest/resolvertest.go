// Package resolvertest has a scripted upstream DNS server on loopback, and the
// other things that the tests of the resolver and of its users share.
package resolvertest

import (
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/miekg/dns"
	"github.com/prometheus/client_golang/prometheus"
)

// Patience is how long a test waits for something that should happen.
const Patience = 20 * time.Second

// Query is a message that an Upstream received.
type Query struct {
	*dns.Msg
	From netip.AddrPort
	TCP  bool

	// Writer takes raw packets, for replies that no server should send.
	Writer dns.ResponseWriter
}

// Reply returns a reply to q, with the records as Message places them.
func (q Query) Reply(rcode int, records ...string) *dns.Msg {
	return Message(rcode, records...).SetRcode(q.Msg, rcode)
}

// Message returns a response that holds records in zone file syntax: SOAs in
// the authority section, and all others as answers.
func Message(rcode int, records ...string) *dns.Msg {
	msg := &dns.Msg{MsgHdr: dns.MsgHdr{Response: true, RecursionAvailable: true, Rcode: rcode}, Compress: true}
	for _, text := range records {
		if rr := Record(text); rr.Header().Rrtype == dns.TypeSOA {
			msg.Ns = append(msg.Ns, rr)
		} else {
			msg.Answer = append(msg.Answer, rr)
		}
	}
	return msg
}

// Record reads one record in zone file syntax, or panics.
func Record(text string) dns.RR {
	rr, err := dns.NewRR(text)
	if err != nil {
		panic(err)
	}
	return rr
}

// Handler returns the reply to a query, or nil to stay silent.
type Handler func(Query) *dns.Msg

// Upstream is a DNS server that lasts as long as its test.
type Upstream struct {
	Addr netip.AddrPort

	mu      sync.Mutex
	queries []Query
}

// Start serves UDP and TCP on a free port of 127.0.0.1. Replies over UDP are
// truncated to the size that the query allows.
func Start(t testing.TB, handle Handler) *Upstream {
	t.Helper()
	tcp, udp := listen(t)
	u := &Upstream{Addr: netip.MustParseAddrPort(tcp.Addr().String())}
	for _, server := range []*dns.Server{{Listener: tcp}, {PacketConn: udp}} {
		started := make(chan struct{})
		server.NotifyStartedFunc = func() { close(started) }
		server.Handler = dns.HandlerFunc(func(w dns.ResponseWriter, msg *dns.Msg) {
			u.serve(Query{msg, netip.MustParseAddrPort(w.RemoteAddr().String()), server.Listener != nil, w}, handle)
		})
		go func() { _ = server.ActivateAndServe() }()
		<-started
		t.Cleanup(func() { _ = server.Shutdown() })
	}
	return u
}

func listen(t testing.TB) (net.Listener, net.PacketConn) {
	for range 20 {
		tcp, err := net.Listen("tcp4", "127.0.0.1:0")
		if err != nil {
			t.Fatal(err)
		}
		if udp, err := net.ListenPacket("udp4", tcp.Addr().String()); err == nil {
			return tcp, udp
		}
		tcp.Close()
	}
	t.Fatal("no port is free for both TCP and UDP")
	return nil, nil
}

// recentQueries is how far back a repeat is looked for.
const recentQueries = 64

func (q Query) repeats(earlier Query) bool { return q.From == earlier.From && q.Id == earlier.Id }

func (u *Upstream) serve(q Query, handle Handler) {
	u.mu.Lock()
	if !slices.ContainsFunc(u.queries[max(0, len(u.queries)-recentQueries):], q.repeats) {
		u.queries = append(u.queries, q)
	}
	u.mu.Unlock()
	reply := handle(q)
	if reply == nil {
		return
	}
	if !q.TCP {
		size := dns.MinMsgSize
		if opt := q.IsEdns0(); opt != nil {
			size = int(opt.UDPSize())
		}
		reply.Truncate(size)
	}
	_ = q.Writer.WriteMsg(reply)
}

// Queries returns what the server has received so far. A datagram that was sent
// again counts once, so that a stalled machine changes no count.
func (u *Upstream) Queries() []Query {
	u.mu.Lock()
	defer u.mu.Unlock()
	return slices.Clone(u.queries)
}

// Clock stands still until it is advanced.
type Clock struct{ elapsed atomic.Int64 }

// Now returns the clock's time.
func (c *Clock) Now() time.Time { return time.Unix(1_700_000_000, c.elapsed.Load()) }

// Advance moves the clock on.
func (c *Clock) Advance(d time.Duration) { c.elapsed.Add(int64(d)) }

// Eventually waits until done returns true, and fails the test after Patience.
func Eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(Patience); !done(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// Metric returns the value of the counter or gauge that has the given name and,
// unless it is empty, label value.
func Metric(t testing.TB, reg prometheus.Gatherer, name, label string) float64 {
	t.Helper()
	families, err := reg.Gather()
	if err != nil {
		t.Fatal(err)
	}
	for _, family := range families {
		for _, metric := range family.GetMetric() {
			if family.GetName() == name && (label == "" || metric.GetLabel()[0].GetValue() == label) {
				return metric.GetCounter().GetValue() + metric.GetGauge().GetValue()
			}
		}
	}
	t.Fatalf("no metric %s{%s}", name, label)
	return 0
}
