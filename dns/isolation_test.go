package dns

import (
	"context"
	"fmt"
	"net/netip"
	"strconv"
	"testing"
	"time"

	"github.com/miekg/dns"
	"github.com/prometheus/client_golang/prometheus"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/policy"
	"fastlet-egress/internal/resolver/resolvertest"
)

func TestSlowLookupsUseUpOnlyTheirOwnQuota(t *testing.T) {
	overBothTransports(t, func(t *testing.T, network string) {
		r := start(t, setup{Config: Config{QueriesPerSubject: 4}})
		greedy, quiet := r.dial(network, picky), r.dial(network, open)
		for i := range 4 {
			greedy.post(fmt.Sprintf("slow%d.test", i))
		}
		greedy.expect("a.test", dns.TypeA, servfail)
		quiet.expect("a.test", dns.TypeA, addrOfA)
		// Now it is cached: first without a lease, then with one.
		greedy.expect("a.test", dns.TypeA, addrOfA)
		greedy.expect("a.test", dns.TypeA, addrOfA)
		greedy.expect("bad.test", dns.TypeA, denied)
		if got := r.metric("egress_dns_turned_away_total", "queries"); got != 1 {
			t.Errorf("%d turned away, want 1", got)
		}
	})
}

func TestLeaseWaitsAreBounded(t *testing.T) {
	subjects := newSubjects()
	subjects.onAdmit = func(ctx context.Context, verdict *policy.Lookup) error {
		if verdict.Reason == policy.ReasonRule { // picky
			<-ctx.Done()
		}
		return ctx.Err()
	}
	r := start(t, setup{subjects: subjects, Config: Config{QueriesPerSubject: 1, AdmitTimeout: time.Hour}})
	r.dial("udp", open).expect("a.test", dns.TypeA, addrOfA)
	conn := r.dial("udp", picky)
	conn.post("a.test")
	conn.expect("a.test", dns.TypeA, servfail)
	if got := r.metric("egress_dns_turned_away_total", "lease_waits"); got != 1 {
		t.Errorf("%d turned away, want 1", got)
	}
}

// connects reports whether a new TCP connection gets a reply.
func (r *rig) connects(source netip.Addr) bool {
	conn, err := tryDial(r.t, "tcp", source, r.Addrs()[0])
	if err == nil {
		_, err = conn.Write(pack(r.t, question("a.test", dns.TypeA)))
	}
	if err == nil {
		_, err = conn.tryReceive()
	}
	return err == nil
}

func TestConnectionQuotas(t *testing.T) {
	r := start(t, setup{Config: Config{ConnectionsPerSubject: 2}})
	first := r.dial("tcp", picky)
	first.expect("a.test", dns.TypeA, addrOfA)
	if !r.connects(picky) || r.connects(picky) {
		t.Error("the quota is not two connections")
	}
	unknown := netip.MustParseAddr("127.0.1.1")
	for range unknownConnections {
		if unknown = unknown.Next(); !r.connects(unknown) {
			t.Fatalf("%s was turned away", unknown)
		}
	}
	if r.connects(stranger) || !r.connects(open) {
		t.Error("unknown sources do not perSubject one pool of their own")
	}
	for _, limit := range []string{"connections", "unknown_connections"} {
		if got := r.metric("egress_dns_turned_away_total", limit); got != 1 {
			t.Errorf("%d turned away for %s, want 1", got, limit)
		}
	}
	first.Close()
	resolvertest.Eventually(t, "the place is free again", func() bool { return r.connects(picky) })
}

// However many flood before it, a subject that comes late gets something.
func TestQuotaKeepsRoomForQuietSubjects(t *testing.T) {
	for limit, subjects := range map[budget.Bytes]int{256 * budget.MiB: 64, 4 * budget.GiB: 256} {
		memory := budget.New(limit, nil).Account(budget.Lookups)
		cfg := Config{QueriesPerSubject: DefaultQueriesPerSubject, ConnectionsPerSubject: DefaultConnectionsPerSubject, Memory: memory}
		for _, limits := range []budget.Limits{queryLimits(cfg), connectionLimits(cfg)} {
			q := newQuota(limits, prometheus.NewCounter(prometheus.CounterOpts{Name: "refused"}), time.Now)
			var taken []string
			for subject := range subjects {
				uid := strconv.Itoa(subject)
				for q.take(uid) {
					taken = append(taken, uid)
				}
				if got := q.Held(uid); got > limits.Max || subject == 0 && got < limits.Max || got < limits.Minimum {
					t.Fatalf("within %v, subject %d got %d under %+v", limit, subject, got, limits)
				}
			}
			for _, uid := range taken {
				q.release(uid)
			}
			if memory.Held() != 0 {
				t.Errorf("%v are still held", memory.Held())
			}
		}
	}
}

// The flood arrives before the server reads, so its queue is sure to overflow.
func TestAFloodLosesOnlyItsOwnDatagrams(t *testing.T) {
	r := listen(t, setup{Config: Config{Addrs: []netip.AddrPort{wildcard}}})
	packet := pack(t, question("bad.test", dns.TypeA))
	for range 50 { // ports, which would spread over all queues if those were chosen by hash
		flooder := r.dial("udp", picky)
		for range 100 {
			flooder.send(packet)
		}
	}
	quiet := r.dial("udp", open)
	for range 20 {
		quiet.post("a.test")
	}
	resolvertest.Eventually(t, "the flood overflows", func() bool { return r.metric("egress_dns_datagrams_dropped_total", "") > 4000 })
	r.serve()
	for range 20 {
		if got := brief(unpack(t, quiet.receive())); got != addrOfA {
			t.Fatalf("got %q", got)
		}
	}
}
