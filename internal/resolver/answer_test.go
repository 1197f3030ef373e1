package resolver

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/miekg/dns"

	"fastlet-egress/internal/policy"
	"fastlet-egress/internal/resolver/resolvertest"
)

var epoch = new(resolvertest.Clock).Now()

const soa = "test. 900 SOA ns.test. admin.test. 1 1 1 1 30"

func answerOf(t testing.TB, qtype uint16, reply *dns.Msg) *Answer {
	t.Helper()
	answer, err := NewAnswer(Query{Name: "a.test", Type: qtype}, reply, epoch)
	if err != nil {
		t.Fatal(err)
	}
	return answer
}

// seenAt lists the records that a client gets at the given time.
func seenAt(t testing.TB, answer *Answer, now time.Time) (records []string) {
	t.Helper()
	msg, err := answer.Message(now, dns.MaxMsgSize)
	if err != nil {
		t.Fatal(err)
	}
	for _, rr := range slices.Concat(msg.Answer, msg.Ns, msg.Extra) {
		records = append(records, strings.ReplaceAll(strings.Replace(rr.String(), "\tIN", "", 1), "\t", " "))
	}
	return records
}

func summary(r policy.Resolution) string {
	var parts []string
	for _, hop := range r.Chain {
		parts = append(parts, fmt.Sprint(hop.Target, "/", hop.Expires.Sub(epoch).Seconds()))
	}
	for _, addr := range r.Addrs {
		parts = append(parts, fmt.Sprint(addr.Addr, "/", addr.Expires.Sub(epoch).Seconds()))
	}
	return strings.Join(parts, " ")
}

func TestAnswerKeepsOnlyTheChain(t *testing.T) {
	for name, c := range map[string]struct {
		qtype      uint16
		rcode      int
		in, out    []string
		resolution string
		lifetime   time.Duration
	}{
		"any order and case": {
			qtype:      dns.TypeA,
			in:         []string{"c.test. 9000 A 192.0.2.1", "b.test. 20 CNAME c.test.", "A.TEST. 10 CNAME B.test."},
			out:        []string{"a.test. 10 CNAME B.test.", "b.test. 20 CNAME c.test.", "c.test. 300 A 192.0.2.1"},
			resolution: "b.test/10 c.test/20 192.0.2.1/300", lifetime: 10,
		},
		"strays, repeats, other families and classes": {
			qtype: dns.TypeA,
			in: []string{
				"x.test. 1 A 192.0.2.66", "x.test. 1 CNAME a.test.", "a.test. 60 A 192.0.2.1", "a.test. 90 A 192.0.2.1",
				"a.test. 1 AAAA 2001:db8::1", "a.test. 1 CH A 192.0.2.67", "a.test. 1 CH CNAME x.test.", soa,
			},
			out:        []string{"a.test. 60 A 192.0.2.1"},
			resolution: "192.0.2.1/60", lifetime: 60,
		},
		"one TTL for an RRset, and no repeats of any type": {
			qtype:      dns.TypeA,
			in:         []string{"a.test. 90 A 192.0.2.1", "a.test. 20 A 192.0.2.2", `a.test. 60 TXT "x"`, `A.test. 50 TXT "x"`},
			out:        []string{"a.test. 20 A 192.0.2.1", "a.test. 20 A 192.0.2.2", `a.test. 50 TXT "x"`},
			resolution: "192.0.2.1/20 192.0.2.2/20", lifetime: 20,
		},
		"a TTL with its top bit set": {
			qtype: dns.TypeA, in: []string{"a.test. 2147483648 A 192.0.2.1"}, out: []string{"a.test. 0 A 192.0.2.1"}, resolution: "192.0.2.1/0",
		},
		"rival CNAMEs": {
			qtype:      dns.TypeA,
			in:         []string{"a.test. 60 CNAME b.test.", "a.test. 60 CNAME c.test.", "b.test. 60 A 192.0.2.1", "c.test. 60 A 192.0.2.2"},
			out:        []string{"a.test. 60 CNAME b.test.", "b.test. 60 A 192.0.2.1"},
			resolution: "b.test/60 192.0.2.1/60", lifetime: 60,
		},
		"DNAME": {
			qtype:      dns.TypeA,
			in:         []string{"a.example. 60 A 192.0.2.1", "a.test. 60 CNAME a.example.", "test. 60 DNAME example.", "other. 60 DNAME example."},
			out:        []string{"test. 60 DNAME example.", "a.test. 60 CNAME a.example.", "a.example. 60 A 192.0.2.1"},
			resolution: "a.example/60 192.0.2.1/60", lifetime: 60,
		},
		"a mapped address": {
			qtype: dns.TypeAAAA, in: []string{"a.test. 60 AAAA ::ffff:10.0.0.1"}, out: []string{"a.test. 60 AAAA ::ffff:10.0.0.1"},
			resolution: "10.0.0.1/60", lifetime: 60,
		},
		"ANY shows no address": {
			qtype: dns.TypeANY, in: []string{"a.test. 60 A 192.0.2.1", `a.test. 60 TXT "x"`}, out: []string{`a.test. 60 TXT "x"`}, lifetime: 60,
		},
		"NXDOMAIN at the end of a chain": {
			qtype: dns.TypeA, rcode: dns.RcodeNameError,
			in:         []string{"a.test. 60 CNAME b.test.", "b.test. 60 A 192.0.2.1", soa},
			out:        []string{"a.test. 60 CNAME b.test.", "test. 30 SOA ns.test. admin.test. 1 1 1 1 30"},
			resolution: "b.test/60", lifetime: 30,
		},
		"no data and no SOA": {
			qtype: dns.TypeA, in: []string{"a.test. 60 CNAME b.test."}, out: []string{"a.test. 60 CNAME b.test."}, resolution: "b.test/60",
		},
		"address hints": {
			qtype: dns.TypeHTTPS,
			in: []string{
				"a.test. 60 HTTPS 1 . mandatory=alpn,ipv4hint alpn=h2 ipv4hint=192.0.2.1 ipv6hint=2001:db8::1",
				"a.test. 60 SVCB 2 . mandatory=ipv4hint ipv4hint=192.0.2.1",
			},
			out:      []string{`a.test. 60 HTTPS 1 . mandatory="alpn" alpn="h2"`, "a.test. 60 SVCB 2 ."},
			lifetime: 60,
		},
	} {
		t.Run(name, func(t *testing.T) {
			reply := resolvertest.Message(c.rcode, c.in...)
			reply.Ns = append(reply.Ns, resolvertest.Record("a.test. 1 A 192.0.2.68"))
			reply.Extra = append(reply.Extra, resolvertest.Record("a.test. 1 A 192.0.2.69"))
			answer := answerOf(t, c.qtype, reply)
			if diff := cmp.Diff(c.out, seenAt(t, answer, epoch)); diff != "" {
				t.Error(diff)
			}
			if got := summary(answer.Resolution); got != c.resolution {
				t.Errorf("resolution %q, want %q", got, c.resolution)
			}
			if answer.lifetime != c.lifetime*time.Second {
				t.Errorf("cached for %v, want %d s", answer.lifetime, c.lifetime)
			}
		})
	}
}

func TestChainLimits(t *testing.T) {
	links := func(n int, end string) *dns.Msg {
		records, owner := []string{}, "a.test."
		for i := range n {
			target := fmt.Sprintf("n%d.test.", i)
			records, owner = append(records, owner+" 60 CNAME "+target), target
		}
		return resolvertest.Message(dns.RcodeSuccess, append(records, owner+" 60 "+end)...)
	}
	if got := answerOf(t, dns.TypeA, links(maxChain, "A 192.0.2.1")).Resolution; len(got.Chain) != maxChain || len(got.Addrs) != 1 {
		t.Errorf("the longest chain gave %s", summary(got))
	}
	for want, reply := range map[error]*dns.Msg{errChainLength: links(maxChain+1, "A 192.0.2.1"), errChainLoop: links(2, "CNAME A.test.")} {
		if _, err := NewAnswer(Query{Name: "a.test", Type: dns.TypeA}, reply, epoch); !errors.Is(err, want) {
			t.Errorf("got %v, want %v", err, want)
		}
	}
}

func TestTTLsCountDownAndRoundDown(t *testing.T) {
	answer := answerOf(t, dns.TypeA, resolvertest.Message(dns.RcodeSuccess, "a.test. 60 A 192.0.2.1"))
	for age, ttl := range map[time.Duration]int{-time.Hour: 60, 0: 60, 1: 59, time.Second: 59, 59500 * time.Millisecond: 0, time.Hour: 0} {
		if got, want := seenAt(t, answer, epoch.Add(age))[0], fmt.Sprintf("a.test. %d A 192.0.2.1", ttl); got != want {
			t.Errorf("after %v: got %q, want %q", age, got, want)
		}
	}
}

func TestAnswerIsCutBetweenRecords(t *testing.T) {
	answer := answerOf(t, dns.TypeA, resolvertest.Message(dns.RcodeNameError, "a.test. 60 CNAME b.test.", "b.test. 60 CNAME c.test.", soa))
	sizes := map[string]int{}
	for limit := 200; limit >= 24; limit-- { // down to the end of the question
		packet, msg := answer.AppendTo([]byte("kept"), epoch, limit)[4:], new(dns.Msg)
		if err := msg.Unpack(packet); err != nil || len(packet) > limit {
			t.Fatalf("within %d bytes: %x, %v", limit, packet, err)
		}
		sizes[fmt.Sprint(packet[answerCount+1], packet[authorityCount+1], msg.Truncated)] = limit
	}
	if diff := cmp.Diff(map[string]int{"0 0 true": 24, "1 0 true": 40, "2 0 true": 56, "2 1 false": 101}, sizes); diff != "" {
		t.Error(diff)
	}
}

func TestWithoutECH(t *testing.T) {
	answer := answerOf(t, dns.TypeHTTPS, resolvertest.Message(dns.RcodeSuccess, "a.test. 60 HTTPS 1 . mandatory=ech alpn=h2 ech=AAAA"))
	got := slices.Concat(seenAt(t, answer, epoch), seenAt(t, answer.WithoutECH(), epoch))
	want := []string{`a.test. 60 HTTPS 1 . mandatory="ech" alpn="h2" ech="AAAA"`, `a.test. 60 HTTPS 1 . alpn="h2"`}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
}

// FuzzUpstreamReply checks that whatever an upstream sends, a client sees no
// address or CNAME that policy was not told of, and none for longer.
func FuzzUpstreamReply(f *testing.F) {
	for qtype, records := range map[uint16][]string{
		dns.TypeA:     {"b.test. 60 A 192.0.2.1", "a.test. 900 CNAME b.test.", "x.test. 60 A 192.0.2.2", "test. 5 DNAME example."},
		dns.TypeAAAA:  {"a.test. 60 AAAA ::ffff:10.0.0.1", "a.test. 60 AAAA 2001:db8::1"},
		dns.TypeHTTPS: {"a.test. 60 HTTPS 1 . mandatory=ipv4hint alpn=h2 ipv4hint=192.0.2.1 ech=AAAA"},
		dns.TypeTXT:   {soa, `a.test. 60 TXT "x"`},
	} {
		msg := resolvertest.Message(dns.RcodeSuccess, records...)
		msg.Question = []dns.Question{{Name: "a.test.", Qtype: qtype, Qclass: dns.ClassINET}}
		packet, err := msg.Pack()
		if err != nil {
			f.Fatal(err)
		}
		f.Add(qtype, packet)
	}
	f.Fuzz(func(t *testing.T, qtype uint16, packet []byte) {
		x := attempt{resolver: &Resolver{parser: newParser(Config{Now: func() time.Time { return epoch }})}, query: Query{Name: "a.test", Type: qtype}}
		if got, _ := x.read(t.Context(), packet, false); got.answer != nil {
			checkAccounted(t, got.answer)
			checkAccounted(t, got.answer.WithoutECH())
		}
	})
}

func checkAccounted(t *testing.T, answer *Answer) {
	now := epoch.Add(1500 * time.Millisecond)
	msg, err := answer.Message(now, dns.MaxMsgSize)
	if err != nil {
		t.Fatal(err)
	}
	names := append([]policy.Name{"a.test"}, answer.Resolution.Via()...)
	for _, rr := range slices.Concat(msg.Answer, msg.Ns, msg.Extra) {
		ttl := time.Duration(rr.Header().Ttl) * time.Second
		covers := func(expires time.Time) bool { return ttl == 0 || !now.Add(ttl).After(expires) }
		ok := ttl <= policy.MaxTTL && !removeParams([]dns.RR{rr}, dns.SVCB_IPV4HINT, dns.SVCB_IPV6HINT)
		if addr, isAddr := addressOf(rr); isAddr {
			ok = ok && slices.Contains(names, policy.NameFromDNS(rr.Header().Name)) &&
				slices.ContainsFunc(answer.Resolution.Addrs, func(a policy.TimedAddr) bool { return a.Addr == addr && covers(a.Expires) })
		}
		if cname, isCNAME := rr.(*dns.CNAME); isCNAME {
			ok = ok && slices.ContainsFunc(answer.Resolution.Chain, func(h policy.Hop) bool {
				return h.Target == policy.NameFromDNS(cname.Target) && covers(h.Expires)
			})
		}
		if !ok {
			t.Fatalf("the client sees %v, and policy %q", rr, summary(answer.Resolution))
		}
	}
}
