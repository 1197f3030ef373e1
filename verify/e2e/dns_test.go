package e2e

import (
	"fmt"
	"net"
	"regexp"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/miekg/dns"

	"fastlet-egress/verify/lab"
)

func TestNamesAreJudgedInOrder(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	l.World.Zone.Add("*.test", lab.Web, lab.Web6)
	l.ConfigMap.Publish(lab.Rules{lab.DenyAlways: "never.a.test\nboth.test", lab.AllowAlways: "always.test\nboth.test"})
	l.Egress.Start()
	box := l.Sandbox("a").Activate(lab.DefaultDeny(
		lab.Deny("always.test"), lab.Deny("first.a.test"), lab.Allow("*.A.test."), lab.Deny("late.a.test"), lab.Allow("exact.test"), lab.Allow("bücher.test"),
	))
	for _, name := range []string{"always.test", "x.a.test", "x.y.a.test", "late.a.test", "ExAcT.test", "xn--bcher-kva.test"} {
		box.Resolves(name, lab.Web)
	}
	denied := []string{"never.a.test", "NEVER.a.test", "both.test", "first.a.test", "a.test", "xa.test", `x\.a.test`, "sub.exact.test", "exact.test.evil.test"}
	for _, name := range denied {
		for _, kind := range []uint16{dns.TypeA, dns.TypeAAAA, dns.TypeTXT, dns.TypeHTTPS, dns.TypeANY} {
			answer := box.Ask("udp", lab.Query(name, kind))
			if answer.Code() != "NXDOMAIN" || len(answer.Ns) != 1 || answer.Ns[0].Header().Ttl != 5 || l.World.Resolver.Asked(name) > 0 {
				t.Errorf("want NXDOMAIN with a 5 s SOA and no upstream query, got\n%v", answer)
			}
		}
	}
	if got := l.Metric("egress_policy_denied_total"); int(got) != 5*len(denied) {
		t.Errorf("%v denied lookups are counted, want %d", got, 5*len(denied))
	}
	if answer := box.Ask("udp", lab.Query("exact.test", dns.TypeAAAA)); answer.Code() != "NOERROR" || len(answer.Answer) > 0 {
		t.Errorf("want an empty NOERROR for AAAA, got\n%v", answer)
	}

	open := l.Sandbox("open").Activate(lab.DefaultAllow(lab.Deny("*.evil.test")))
	for _, name := range []string{`\000.evil.test`, `a\ b.EVIL.test`, `\255\..evil.test`, "*.evil.test", "-.evil.test", `x.\101vil.test`} {
		open.NXDomain(name) // the zone has them all
	}

	// The cache is shared, and its verdicts and leases are not.
	asked := l.World.Resolver.Asked("exact.test")
	other, closed := l.Sandbox("b").Activate(lab.DefaultDeny(lab.Allow("exact.test"))), l.Sandbox("c").Activate("{}")
	closed.NXDomain("exact.test")
	wantDrop(t, tcpTo(other, lab.Web, 443), tcpTo(closed, lab.Web, 443))
	other.Resolves("exact.test", lab.Web)
	if got := other.TCP(lab.Web, 443); got != lab.Passes || l.World.Resolver.Asked("exact.test") != asked {
		t.Errorf("a cache hit should bring its lease: %s, after %d upstream queries", got, l.World.Resolver.Asked("exact.test"))
	}
}

func TestChainsAndAliases(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	zone := l.World.Zone
	zone.Alias("www.a.test", "edge.cdn.test")
	zone.Alias("edge.cdn.test", "node.cdn.test")
	zone.Set("node.cdn.test", "node.cdn.test. 86400 A "+lab.Web, "stowaway.test. 60 A "+lab.Other, "node.cdn.test. 60 TXT secret")
	zone.Add("tracker.test", lab.Web2)
	zone.Add("malware.test", lab.Web2)
	for name, target := range map[string]string{
		"cloaked.a.test": "tracker.test", "evil.a.test": "malware.test", "loop.a.test": "loop.a.test",
		"cloaked.always.test": "tracker.test", "evil.always.test": "malware.test",
	} {
		zone.Alias(name, target)
	}
	zone.Set("svc.a.test", `svc.a.test. 60 HTTPS 1 . alpn="h2" ipv4hint="`+lab.Other+`"`)
	l.ConfigMap.Publish(lab.Rules{lab.DenyAlways: "malware.test", lab.AllowAlways: "*.always.test"})
	l.Egress.Start()
	policy := lab.DefaultDeny(lab.Deny("tracker.test"), lab.Allow("*.a.test"))
	box, sibling := l.Sandbox("a").Activate(policy), l.Sandbox("b").Activate(policy)

	box.NXDomain("edge.cdn.test")
	answer := box.Lookup("www.a.test")
	if !slices.Equal(answer.Addresses(), []string{lab.Web}) || slices.ContainsFunc(answer.Answer, func(r dns.RR) bool { return r.Header().Ttl > 300 }) {
		t.Errorf("want the chain's address alone, for at most 300 s, got\n%v", answer)
	}
	box.Passes(lab.Web, 443)
	if listing := l.Nft("list", "set", "inet", lab.Table, "leases_v4"); !regexp.MustCompile(`timeout (5m[3-5]\d|6m )`).MatchString(listing) {
		t.Errorf("want a lease of 300 s and the grace:\n%s", listing)
	}
	box.Resolves("edge.cdn.test", lab.Web)
	sibling.NXDomain("edge.cdn.test")
	if answer := box.Ask("udp", lab.Query("node.cdn.test", dns.TypeTXT)); answer.Code() != "NXDOMAIN" {
		t.Errorf("an alias is for addresses only, got\n%v", answer)
	}
	for _, name := range []string{"cloaked.a.test", "evil.a.test", "evil.always.test"} {
		box.NXDomain(name)
	}
	if code := box.Lookup("loop.a.test").Code(); code != "SERVFAIL" {
		t.Errorf("a loop gets %s", code)
	}
	hints := box.Ask("udp", lab.Query("svc.a.test", dns.TypeHTTPS)).String()
	wantText(t, hints, "alpn")
	wantNoText(t, hints, lab.Other)
	wantDrop(t, tcpTo(box, lab.Other, 443), tcpTo(box, lab.Web2, 443))
	box.Resolves("cloaked.always.test", lab.Web2)

	box.PutPolicy("{}").OK()
	box.NXDomain("edge.cdn.test")
	box.Dropped(lab.Web, 443) // the alias's lease was the first name's
}

func TestANameNeverOpensAnInternalAddress(t *testing.T) {
	t.Parallel()
	l := started(t)
	internal := []string{lab.Cluster, lab.LinkLocal, "100.64.0.1", "172.16.0.1", "192.168.0.1", "10.96.200.1"}
	l.World.Zone.Add("rebind.test", append(internal, lab.Web)...)
	l.World.Zone.Add("always.test", internal...)
	l.ConfigMap.Apply(lab.Rules{lab.AllowAlways: "always.test", lab.DenyAlways: "10.96.200.0/24", "leasable.cidrs": "10.96.128.0/17"})
	box := l.Sandbox("a").Activate(lab.DefaultDeny(lab.Allow("*.test")))
	box.Resolves("rebind.test", append(internal, lab.Web)...)
	box.Resolves("always.test", internal...)
	box.Passes(lab.Web, 443)
	var closed []probe
	for _, address := range internal {
		l.Pod.Passes(address, 443)
		closed = append(closed, tcpTo(box, address, 443))
	}
	wantDrop(t, closed...)

	l.World.Zone.Add("service.test", "10.96.128.1")
	box.Resolves("service.test", "10.96.128.1")
	box.Passes("10.96.128.1", 443)
}

func TestLargeAnswersAndMalformedQueries(t *testing.T) {
	t.Parallel()
	l := started(t)
	addresses := make([]string, 200)
	for i := range addresses {
		addresses[i] = fmt.Sprint("198.18.0.", i+1)
	}
	l.World.Zone.Add("large.test", addresses...)
	box := l.Sandbox("a").Activate(lab.DefaultDeny(lab.Allow("*.test")))

	private := lab.Query("large.test", dns.TypeA).SetEdns0(4096, false)
	private.IsEdns0().Option = []dns.EDNS0{&dns.EDNS0_LOCAL{Code: dns.EDNS0LOCALSTART, Data: []byte("smuggled")}}
	for _, c := range []struct {
		network string
		query   *dns.Msg
		limit   int
		whole   bool
	}{
		{"udp", private, 4096, true},
		{"udp", lab.Query("large.test", dns.TypeA), 512, false},
		{"udp", lab.Query("large.test", dns.TypeA).SetEdns0(1232, false), 1232, false},
		{"tcp", lab.Query("large.test", dns.TypeA), dns.MaxMsgSize, true},
	} {
		answer := box.Ask(c.network, c.query)
		if answer.Size > c.limit || answer.Truncated == c.whole || (len(answer.Answer) == len(addresses)) != c.whole || (answer.IsEdns0() == nil) != (c.query.IsEdns0() == nil) {
			t.Errorf("%s up to %d: %d bytes, %d records, TC %t", c.network, c.limit, answer.Size, len(answer.Answer), answer.Truncated)
		}
	}
	box.Passes(addresses[len(addresses)-1], 443)
	questions := l.World.Resolver.Questions()
	if !slices.ContainsFunc(questions, func(q lab.Question) bool { return q.TCP }) ||
		slices.ContainsFunc(questions, func(q lab.Question) bool { return q.EDNS != nil && len(q.EDNS.Option) > 0 }) {
		t.Errorf("want a second try over TCP, and none of the client's options: %+v", questions)
	}

	two := lab.Query("a.test", dns.TypeA)
	two.Question = append(two.Question, dns.Question{Name: "secret.example.", Qtype: dns.TypeA, Qclass: dns.ClassINET})
	if code := box.Ask("udp", two).Code(); code != "FORMERR" {
		t.Errorf("two questions get %s", code)
	}
	for _, garbage := range []string{"", "x", "\x00\x01\x01\x00\x00\x01\x00\x00\x00\x00\x00\x00\xc0\x0c\x00\x01\x00\x01", string(make([]byte, 9000))} {
		sendUDP(t, box.Host, lab.HostPort(lab.Gateway, 53), garbage)
	}
	box.Resolves("a.test", lab.Web)
}

func TestResolversFailOver(t *testing.T) {
	t.Parallel()
	l := started(t, lab.Settings{"DNS_UPSTREAM": lab.Resolver1 + "," + lab.Resolver2, "DNS_UPSTREAM_PROBE_INTERVAL_SEC": "1"})
	first, second := l.World.Resolver, l.World.Resolver2
	l.World.Zone.Add("*.many.test", lab.Web)
	box := l.Sandbox("a").Activate(lab.DefaultAllow())
	box.NXDomain("missing.test")
	if second.Asked("missing.test") > 0 {
		t.Error("NXDOMAIN is not final")
	}
	first.Fail(dns.RcodeRefused)
	box.Resolves("1.many.test", lab.Web)
	second.Fail(dns.RcodeServerFailure)
	if code := box.Lookup("2.many.test").Code(); code != "SERVFAIL" {
		t.Errorf("with no resolver left: %s", code)
	}
	box.Resolves("1.many.test", lab.Web) // from the cache

	first.Silence()
	second.Resume()
	box.Resolves("2.many.test", lab.Web)
	box.Resolves("3.many.test", lab.Web)
	if first.Asked("3.many.test") > 0 {
		t.Error("a resolver that has just timed out is still tried first")
	}
	first.Resume()
	next := 3
	l.Eventually("the first resolver is back in use", func() bool {
		next++
		name := fmt.Sprint(next, ".many.test")
		box.Resolves(name, lab.Web)
		return first.Asked(name) > 0
	})
}

func TestALostDatagramFailsNoLookupAndAnOutageFailsBothTypes(t *testing.T) {
	t.Parallel()
	l := started(t)
	l.World.Zone.Add("*.lossy.test", lab.Web)
	l.World.Resolver.Handle(func(query *dns.Msg) *dns.Msg {
		if l.World.Resolver.Asked("a.lossy.test") < 2 {
			return nil
		}
		return l.World.Zone.Answer(query)
	})
	box := l.Sandbox("a").Activate(lab.DefaultDeny(lab.Allow("*.lossy.test")))
	box.Resolves("a.lossy.test", lab.Web)

	l.World.Resolver.Fail(dns.RcodeServerFailure)
	for _, kind := range []uint16{dns.TypeA, dns.TypeAAAA} {
		if code := box.Ask("udp", lab.Query("b.lossy.test", kind)).Code(); code != "SERVFAIL" {
			t.Errorf("%s gets %s during an outage", dns.Type(kind), code)
		}
	}
}

func TestDenialsSayWhyAndReverseLookupsAreNone(t *testing.T) {
	t.Parallel()
	l := started(t)
	l.ConfigMap.Apply(lab.Rules{lab.DenyAlways: "# the list\nmalware.test"})
	box := l.Sandbox("a").Activate(`{"allow_out":["a.test"]}`)
	for name, place := range map[string]string{"malware.test": "deny.always", "b.test": "default"} {
		wantText(t, box.Ask("udp", lab.Query(name, dns.TypeA).SetEdns0(1232, false)).String(), "15 (Blocked): ("+place+")")
	}
	if code := box.Ask("udp", lab.Query("10.113.0.203.in-addr.arpa", dns.TypePTR)).Code(); code != "NXDOMAIN" {
		t.Errorf("a reverse lookup gets %s", code)
	}
	if got := l.Metric("egress_policy_denied_total"); got != 2 {
		t.Errorf("%v denials are counted, want 2", got)
	}
}

// holdAnswers keeps the resolver from answering until release is called.
func holdAnswers(t *testing.T, l *lab.Lab, held func(name string) bool) (release func()) {
	gate := make(chan struct{})
	release = sync.OnceFunc(func() { close(gate) })
	t.Cleanup(release)
	l.World.Resolver.Handle(func(query *dns.Msg) *dns.Msg {
		if held(query.Question[0].Name) {
			<-gate
		}
		return l.World.Zone.Answer(query)
	})
	return release
}

func TestAnswerInFlightIsJudgedAgain(t *testing.T) {
	t.Parallel()
	l := started(t, lab.Settings{"DNS_UPSTREAM_TIMEOUT": "30"})
	l.World.Zone.Add("*.slow.test", lab.Web)
	policy := lab.DefaultDeny(lab.Allow("*.slow.test"))
	for uid, change := range map[string]func(*lab.Sandbox){
		"put":      func(box *lab.Sandbox) { box.PutPolicy("{}").OK() },
		"reload":   func(*lab.Sandbox) { l.ConfigMap.Apply(lab.Rules{lab.DenyAlways: "reload.slow.test"}) },
		"takeover": func(box *lab.Sandbox) { box.Reset("usurper").Activate(policy) },
	} {
		box, name := l.Sandbox(uid).Activate(policy), uid+".slow.test"
		release := holdAnswers(t, l, func(asked string) bool { return asked == name+"." })
		sendUDP(t, box.Host, lab.HostPort(lab.Gateway, 53), packed(t, lab.Query(name, dns.TypeA)))
		l.Eventually("the query is upstream", func() bool { return l.World.Resolver.Asked(name) > 0 })
		done := l.Metric("egress_dns_queries_total")
		change(box)
		release()
		l.Eventually("the query is done", func() bool { return l.Metric("egress_dns_queries_total") > done })
		box.Dropped(lab.Web, 443)
	}
}

func packed(t *testing.T, query *dns.Msg) string {
	t.Helper()
	wire, err := query.Pack()
	noError(t, err)
	return string(wire)
}

func TestOneSandboxCannotUseUpDNS(t *testing.T) {
	t.Parallel()
	l := started(t, lab.Settings{"DNS_UPSTREAM_TIMEOUT": "30"})
	holdAnswers(t, l, func(name string) bool { return dns.IsSubDomain("slow.test.", name) })
	greedy, modest := l.Sandbox("greedy").Activate(lab.DefaultAllow()), l.Sandbox("modest").Activate(lab.DefaultAllow())
	greedy.Resolves("a.test", lab.Web)
	const queries, connections = 256, 32 // the quotas in docs/dns.md
	for i := range queries + 10 {
		sendUDP(t, greedy.Host, lab.HostPort(lab.Gateway, 53), packed(t, lab.Query(fmt.Sprint(i, ".slow.test"), dns.TypeA)))
	}
	for range connections + 10 {
		if conn, err := greedy.DialWith(t.Context(), &net.Dialer{Timeout: 5 * time.Second}, "tcp", lab.HostPort(lab.Gateway, 53)); err == nil {
			defer conn.Close()
		}
	}
	for _, limit := range []string{`limit="queries"`, `limit="connections"`} {
		l.Eventually("the excess is counted under "+limit, func() bool { return l.Metric("egress_dns_turned_away_total", limit) > 0 })
	}
	greedy.Resolves("a.test", lab.Web) // cached answers have no limit
	if answer := modest.Ask("tcp", lab.Query("b.test", dns.TypeA)); answer.Code() != "NOERROR" {
		t.Errorf("a sibling gets %s", answer.Code())
	}
}
