package dns

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"github.com/miekg/dns"

	"fastlet-egress/internal/events"
	"fastlet-egress/internal/policy"
	"fastlet-egress/internal/resolver"
	"fastlet-egress/internal/resolver/resolvertest"
)

func TestVerdicts(t *testing.T) {
	overBothTransports(t, func(t *testing.T, network string) {
		r := start(t, setup{})
		for _, c := range []struct {
			source    netip.Addr
			name      string
			qtype     uint16
			want      string
			forwarded bool
		}{
			{stranger, "a.test", dns.TypeA, noSubject, false},
			{picky, "a.test", dns.TypeA, addrOfA, true},
			{stranger, "a.test", dns.TypeA, noSubject, false},
			{picky, "A.tEsT", dns.TypeA, "NOERROR; A.tEsT. 60 A 192.0.2.1", false},
			{picky, "a.test", dns.TypeAAAA, "NOERROR", false},
			{picky, "bad.test", dns.TypeA, denied, false},
			{open, "bad.test", dns.TypeA, "NOERROR; bad.test. 60 A 192.0.2.1", true},
			{picky, "BAD.test", dns.TypeA, denied, false},
			{picky, "bad.test", dns.TypeAAAA, denied, false},
			{picky, "bad.test", dns.TypeTXT, denied, false},
			{picky, `secret\.test`, dns.TypeA, denied, false},
			{picky, ".", dns.TypeNS, denied, false},
			{picky, `b\195\188cher.test`, dns.TypeA, `NOERROR; b\195\188cher.test. 60 A 192.0.2.1`, true},
			{picky, "xn--bcher-kva.test", dns.TypeA, "NOERROR; xn--bcher-kva.test. 60 A 192.0.2.1", false},
			{picky, "alias.test", dns.TypeA, "NOERROR; alias.test. 300 CNAME edge.test.; edge.test. 60 A 192.0.2.2", true},
			{open, "cloaked.test", dns.TypeA, `NOERROR; cloaked.test. 60 CNAME bad.test.; bad.test. 60 A 192.0.2.66; bad.test. 60 TXT "x"`, true},
			{picky, "cloaked.test", dns.TypeA, denied, false},
			{picky, "cloaked.test", dns.TypeTXT, denied, true},
			{picky, "cloaked-gone.test", dns.TypeA, denied, true},
			{picky, "gone.test", dns.TypeA, "NXDOMAIN; test. 30 SOA ns.test. admin.test. 1 1 1 1 30", true},
			{picky, "broken.test", dns.TypeA, servfail, true},
			{picky, "a.test", dns.TypeAXFR, "REFUSED", false},
			{picky, "a.test", dns.TypeIXFR, "REFUSED", false},
			{picky, "svc.test", dns.TypeHTTPS, `NOERROR; svc.test. 60 HTTPS 1 . alpn="h2" ech="AAAA"`, true},
			{refusing, "svc.test", dns.TypeHTTPS, `NOERROR; svc.test. 60 HTTPS 1 . alpn="h2"`, false},
			{refusing, "svc.test", dns.TypeHTTPS, `NOERROR; svc.test. 60 HTTPS 1 . alpn="h2"`, false},
			{picky, "gone.test", dns.TypeAAAA, "NXDOMAIN; test. 30 SOA ns.test. admin.test. 1 1 1 1 30", false},
			{picky, "broken.test", dns.TypeAAAA, servfail, true},
			{picky, "cloaked.test", dns.TypeAAAA, denied, false},
			{picky, "new.test", dns.TypeAAAA, "NOERROR", true},
			{picky, "new.test", dns.TypeA, "NOERROR; new.test. 60 A 192.0.2.1", false},
			{refusing, "1.2.0.192.in-addr.arpa", dns.TypePTR, denied, false},
			{refusing, "a.example", dns.TypeA, "REFUSED", false},
			{refusing, "a.test.cluster.local", dns.TypeA, denied, false},
		} {
			before := len(r.upstream.Queries())
			conn := r.dial(network, c.source)
			conn.expect(c.name, c.qtype, c.want)
			conn.Close()
			if forwarded := len(r.upstream.Queries()) > before; forwarded != c.forwarded {
				t.Errorf("%s from %s: forwarded is %t", c.name, c.source, forwarded)
			}
		}
	})
}

func TestAAAAWithIPv6(t *testing.T) {
	r := start(t, setup{Config: Config{IPv6: true}})
	r.dial("udp", picky).expect("a.test", dns.TypeAAAA, "NOERROR; a.test. 60 AAAA 2001:db8::1")
}

func TestAnEmptyAAAAEarnsNoLeaseAndFailsWithTheKernel(t *testing.T) {
	subjects := newSubjects()
	var broken atomic.Bool
	subjects.onAdmit = func(context.Context, *policy.Lookup) error {
		if broken.Load() {
			return errors.New("netlink is down")
		}
		return nil
	}
	conn := start(t, setup{subjects: subjects}).dial("udp", picky)
	conn.expect("alias.test", dns.TypeAAAA, "NOERROR")
	if got := subjects.lastAdmitted.Load(); len(got.Addrs)+len(got.Chain) > 0 {
		t.Errorf("the question earned %+v", got)
	}
	broken.Store(true)
	conn.expect("a.test", dns.TypeAAAA, servfail)
}

func TestADenialSaysWhy(t *testing.T) {
	r := start(t, setup{})
	for _, c := range []struct {
		source     netip.Addr
		name, want string
	}{
		{picky, "bad.test", "egress[0]"}, {picky, "cloaked.test", "egress[0]"}, {picky, `a\.b.example`, "default"},
		{refusing, "a.example", "default"}, {open, "malware.test", "deny.always"},
	} {
		reply := r.dial("udp", c.source).exchange(question(c.name, dns.TypeA).SetEdns0(1232, false))
		want := []dns.EDNS0{&dns.EDNS0_EDE{InfoCode: dns.ExtendedErrorCodeBlocked, ExtraText: c.want}}
		if diff := cmp.Diff(want, reply.IsEdns0().Option); diff != "" {
			t.Errorf("%s: %s", c.name, diff)
		}
	}
}

func TestNoAnswerLeavesBeforeItsLease(t *testing.T) {
	overBothTransports(t, func(t *testing.T, network string) {
		subjects, committed := newSubjects(), make(chan error)
		subjects.onAdmit = func(ctx context.Context, _ *policy.Lookup) error {
			select {
			case err := <-committed:
				return err
			case <-ctx.Done():
				return ctx.Err()
			}
		}
		r := start(t, setup{subjects: subjects, Config: Config{AdmitTimeout: time.Hour}})
		// The first asks the upstream, and the others find its answer cached.
		for i, c := range []struct {
			source netip.Addr
			commit error
			want   string
		}{{picky, nil, addrOfA}, {open, errors.New("netlink is down"), servfail}, {open, nil, addrOfA}} {
			conn := r.dial(network, c.source)
			conn.post("a.test")
			resolvertest.Eventually(t, "Admit runs", func() bool { return int(subjects.admits.Load()) > i })
			conn.expect("malware.test", dns.TypeA, denied) // fails if the answer came first
			committed <- c.commit
			if got := brief(unpack(t, conn.receive())); got != c.want {
				t.Errorf("got %q, want %q", got, c.want)
			}
		}
		r.clock.Advance(10500 * time.Millisecond)
		r.dial(network, open).expect("a.test", dns.TypeA, "NOERROR; a.test. 49 A 192.0.2.1")
		if admits, queries := subjects.admits.Load(), len(r.upstream.Queries()); admits != 3 || queries != 1 {
			t.Errorf("%d calls of Admit and %d upstream queries", admits, queries)
		}
	})
}

func TestAdmitHasTheLastWord(t *testing.T) {
	byRule := policy.Verdict{Reason: policy.ReasonRule}
	for want, now := range map[string]policy.Lookup{
		noSubject: {},
		denied:    {Verdict: byRule},
		"REFUSED": {Verdict: byRule, Refuse: true},
		servfail:  {Verdict: policy.Verdict{Allowed: true}, Fault: errors.New("no usable server")},
	} {
		subjects := newSubjects()
		subjects.onAdmit = func(_ context.Context, verdict *policy.Lookup) error {
			*verdict = now
			return nil
		}
		start(t, setup{subjects: subjects}).dial("udp", picky).expect("a.test", dns.TypeA, want)
	}
}

func TestAdmitHasATimeLimit(t *testing.T) {
	subjects := newSubjects()
	subjects.onAdmit = func(ctx context.Context, _ *policy.Lookup) error {
		<-ctx.Done()
		return ctx.Err()
	}
	r := start(t, setup{subjects: subjects, Config: Config{AdmitTimeout: 10 * time.Millisecond}})
	r.dial("udp", picky).expect("a.test", dns.TypeA, servfail)
	if r.metric("egress_dns_lease_failed_total", "") != 1 || !strings.Contains(r.events.latest().Error, "leasing") {
		t.Errorf("not reported: %+v", r.events.latest())
	}
}

// instantResolver answers from zone with no network, and caches nothing.
type instantResolver struct {
	last atomic.Pointer[resolver.Query]
}

func (*instantResolver) Cached(resolver.Query) *resolver.Answer { return nil }

func (r *instantResolver) Resolve(_ context.Context, q resolver.Query) (*resolver.Answer, error) {
	r.last.Store(&q)
	reply := zone(resolvertest.Query{Msg: question(string(q.Name), q.Type)})
	if reply == nil {
		return nil, errors.New("no reply")
	}
	return resolver.NewAnswer(q, reply, new(resolvertest.Clock).Now())
}

func TestServersAndFault(t *testing.T) {
	subjects, upstream := newSubjects(), new(instantResolver)
	subjects.onAsk = func(name policy.Name, verdict *policy.Lookup) {
		if name == "fault.test" {
			verdict.Fault = errors.New("no usable server")
		}
	}
	conn := start(t, setup{subjects: subjects, resolver: upstream}).dial("udp", tenant)
	conn.expect("a.test", dns.TypeA, addrOfA)
	conn.expect("fault.test", dns.TypeA, servfail)
	if q := upstream.last.Load(); q.Name != "a.test" || fmt.Sprint(q.Servers) != "[192.0.2.53]" {
		t.Errorf("the last query was %+v", q)
	}
}

func TestEventsAndMetrics(t *testing.T) {
	r := start(t, setup{})
	addrs := []netip.Addr{netip.MustParseAddr("192.0.2.1")}
	for _, want := range []events.Event{
		{Source: picky, Name: "a.test", Allowed: true, Rule: "egress[1]", Addrs: addrs, Records: 1},
		{Source: picky, Name: "a.test", Allowed: true, Rule: "egress[1]", Addrs: addrs, Records: 1, Cached: true},
		{Source: picky, Name: "cloaked.test", Rule: "egress[0]"},
		{Source: picky, Name: "a.cluster.local", Rule: "default", SearchList: true},
		{Source: picky, Name: "a.test.cluster.local", Rule: "default", SearchList: true, Incidental: true},
		{Source: picky, Name: "1.2.0.192.in-addr.arpa", Rule: "default", Incidental: true},
		{Source: picky, Name: "broken.test", Allowed: true, Rule: "egress[1]", Error: fmt.Sprintf("resolver %s: replied REFUSED", r.upstream.Addr)},
		{Source: stranger, Name: "a.test", Rule: "inactive"},
	} {
		r.dial("udp", want.Source).exchange(question(string(want.Name), dns.TypeA))
		want.Time, want.Kind, want.Type, want.Subject = r.clock.Now(), events.Lookup, "A", r.fake.known[want.Source].UID
		if diff := cmp.Diff(want, r.events.latest(), cmpopts.EquateComparable(netip.Addr{}, netip.AddrPort{})); diff != "" {
			t.Error(diff)
		}
	}
	for outcome, want := range map[string]int{"answered": 2, "denied": 2, "incidental": 2, "failed": 1, "unknown_source": 1, "malformed": 0} {
		if got := r.metric("egress_dns_queries_total", outcome); got != want {
			t.Errorf("%d %s, want %d", got, outcome, want)
		}
	}
	if got := r.metric("egress_policy_denied_total", ""); got != 2 {
		t.Errorf("%d denials, want 2", got)
	}
}

func TestRuleTextsTellPlacesApart(t *testing.T) {
	var texts ruleTexts
	for number := range 3 * len(texts) {
		verdict := policy.Verdict{Place: policy.Place{File: "deny.always", Number: number}}
		if got := texts.of(verdict).text; got != verdict.Rule() {
			t.Fatalf("got %s, want %s", got, verdict.Rule())
		}
	}
}
