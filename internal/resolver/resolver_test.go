package resolver

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/miekg/dns"
	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/goleak"
	"go.uber.org/zap"

	"fastlet-egress/internal/policy"
	"fastlet-egress/internal/resolver/resolvertest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// shortTimeout is for tests that wait for a silent server.
const shortTimeout = time.Second

type rig struct {
	*Resolver
	t     testing.TB
	clock *resolvertest.Clock
	reg   *prometheus.Registry
}

func newRig(t testing.TB, cfg Config, servers ...*resolvertest.Upstream) rig {
	t.Helper()
	r := rig{t: t, clock: new(resolvertest.Clock), reg: prometheus.NewRegistry()}
	for _, server := range servers {
		cfg.Servers = append(cfg.Servers, server.Addr)
	}
	if cfg.Timeout == 0 {
		cfg.Timeout = resolvertest.Patience
	}
	cfg.Now = r.clock.Now
	var err error
	if r.Resolver, err = New(cfg, r.reg, zap.NewNop()); err != nil {
		t.Fatal(err)
	}
	return r
}

func (r rig) must(q Query) *Answer {
	r.t.Helper()
	answer, err := r.Resolve(r.t.Context(), q)
	if err != nil {
		r.t.Fatal(err)
	}
	return answer
}

func (r rig) expect(name policy.Name, addr string) {
	r.t.Helper()
	if got := fmt.Sprint(r.must(queryA(name)).Addrs); got != "["+addr+"]" {
		r.t.Errorf("%s resolves to %s, want %s", name, got, addr)
	}
}

func (r rig) metric(name, label string) float64 { return resolvertest.Metric(r.t, r.reg, name, label) }

func queryA(name policy.Name) Query { return Query{Name: name, Type: dns.TypeA} }

func gives(addr string) resolvertest.Handler {
	return func(q resolvertest.Query) *dns.Msg {
		return q.Reply(dns.RcodeSuccess, q.Question[0].Name+" 60 A "+addr)
	}
}

func replies(rcode int, records ...string) resolvertest.Handler {
	return func(q resolvertest.Query) *dns.Msg { return q.Reply(rcode, records...) }
}

func silent(resolvertest.Query) *dns.Msg { return nil }

func wantQueries(t testing.TB, u *resolvertest.Upstream, want int) {
	t.Helper()
	if got := len(u.Queries()); got != want {
		t.Errorf("the upstream got %d queries, want %d", got, want)
	}
}

func TestCacheLifetime(t *testing.T) {
	for name, c := range map[string]struct {
		handler  resolvertest.Handler
		lifetime time.Duration
	}{
		"its TTL":              {gives("192.0.2.1"), time.Minute},
		"a long TTL":           {replies(dns.RcodeSuccess, "a.test. 86400 A 192.0.2.1"), policy.MaxTTL},
		"TTL 0":                {replies(dns.RcodeSuccess, "a.test. 0 A 192.0.2.1"), 0},
		"NXDOMAIN":             {replies(dns.RcodeNameError, soa), 30 * time.Second},
		"no data":              {replies(dns.RcodeSuccess, soa), 30 * time.Second},
		"NXDOMAIN with no SOA": {replies(dns.RcodeNameError), 0},
	} {
		t.Run(name, func(t *testing.T) {
			upstream := resolvertest.Start(t, c.handler)
			r := newRig(t, Config{}, upstream)
			first := r.must(queryA("a.test"))
			if c.lifetime > 0 {
				r.clock.Advance(c.lifetime - time.Second)
				if r.must(queryA("a.test")) != first || r.Cached(queryA("a.test")) != first {
					t.Error("the answer was not cached")
				}
				r.clock.Advance(time.Millisecond)
			}
			wantQueries(t, upstream, 1)
			r.must(queryA("a.test"))
			wantQueries(t, upstream, 2)
		})
	}
}

func TestCacheKey(t *testing.T) {
	upstream := resolvertest.Start(t, replies(dns.RcodeSuccess, soa))
	r := newRig(t, Config{}, upstream)
	r.customPort = upstream.Addr.Port()
	queries := []Query{
		queryA("a.test"), queryA("b.test"), {Name: "a.test", Type: dns.TypeTXT},
		{Name: "a.test", Type: dns.TypeA, DNSSECOK: true}, {Name: "a.test", Type: dns.TypeA, CheckingDisabled: true},
		{Name: "a.test", Type: dns.TypeA, Servers: []netip.Addr{upstream.Addr.Addr()}},
		{Name: "a.test", Type: dns.TypeA, Servers: []netip.Addr{upstream.Addr.Addr(), upstream.Addr.Addr()}},
	}
	for range 2 {
		for _, q := range queries {
			r.must(q)
		}
		wantQueries(t, upstream, len(queries))
	}
	if hits := r.metric("egress_dns_cache_hits_total", ""); int(hits) != len(queries) {
		t.Errorf("%v hits, want %d", hits, len(queries))
	}
}

func TestCacheBounds(t *testing.T) {
	for _, cfg := range []Config{{CacheEntries: 10}, {CacheBytes: 6000}} {
		r := newRig(t, cfg, resolvertest.Start(t, gives("192.0.2.1")))
		popular := r.must(queryA("popular.test"))
		for i := range 50 {
			r.must(queryA(policy.Name(fmt.Sprintf("n%d.test", i))))
			if r.Cached(queryA("popular.test")) != popular {
				t.Fatal("an answer in use was evicted")
			}
		}
		if entries, bytes := r.cache.usage(); entries > r.cfg.CacheEntries || bytes > r.cfg.CacheBytes || entries < 5 {
			t.Errorf("%d entries and %d bytes under %+v", entries, bytes, cfg)
		}
		r.clock.Advance(time.Hour)
		last := r.must(queryA("last.test"))
		if entries, bytes := r.cache.usage(); entries != 1 || bytes != cost(queryA("last.test").key(), last) {
			t.Errorf("%d entries and %d bytes are left when all but one have expired", entries, bytes)
		}
	}
}

func TestIdenticalQueriesJoinAndSurviveACancellation(t *testing.T) {
	release := make(chan struct{})
	upstream := resolvertest.Start(t, func(q resolvertest.Query) *dns.Msg {
		select {
		case <-release:
		case <-t.Context().Done():
		}
		return q.Reply(dns.RcodeSuccess, "a.test. 0 A 192.0.2.1")
	})
	r := newRig(t, Config{}, upstream)
	results := make(chan error, 10)
	ask := func(ctx context.Context) {
		_, err := r.Resolve(ctx, queryA("a.test"))
		results <- err
	}
	first, cancel := context.WithCancel(t.Context())
	go ask(first)
	resolvertest.Eventually(t, "the first has asked", func() bool { return len(upstream.Queries()) == 1 })
	for range 9 {
		go ask(t.Context())
	}
	resolvertest.Eventually(t, "all wait", func() bool { return r.metric("egress_dns_cache_misses_total", "") == 10 })
	cancel()
	if err := <-results; !errors.Is(err, context.Canceled) {
		t.Errorf("the cancelled caller got %v", err)
	}
	close(release)
	for range 9 {
		if err := <-results; err != nil {
			t.Error(err)
		}
	}
	wantQueries(t, upstream, 1)
}

func TestTheLastCallerEndsTheQuery(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	r := newRig(t, Config{Timeout: time.Hour}, resolvertest.Start(t, func(resolvertest.Query) *dns.Msg {
		cancel()
		return nil
	}))
	if _, err := r.Resolve(ctx, queryA("a.test")); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
	if len(r.flights) != 0 || r.configured[0].demoted(r.clock.Now()) || r.metric("egress_dns_query_failed_total", "upstream_error") != 0 {
		t.Error("a cancelled query left a trace")
	}
}

func TestCustomServersReplaceOurs(t *testing.T) {
	ours, theirs := resolvertest.Start(t, gives("192.0.2.1")), resolvertest.Start(t, gives("192.0.2.2"))
	r := newRig(t, Config{}, ours)
	r.customPort = theirs.Addr.Port()
	q := Query{Name: "a.test", Type: dns.TypeA, Servers: []netip.Addr{theirs.Addr.Addr()}}
	if got := fmt.Sprint(r.must(q).Addrs); got != "[192.0.2.2]" {
		t.Errorf("got %s", got)
	}
	wantQueries(t, ours, 0)
	r.expect("a.test", "192.0.2.1")

	for i := range 2 * maxCustomLists {
		q.Servers = []netip.Addr{netip.AddrFrom4([4]byte{127, 1, byte(i >> 8), byte(i)})}
		r.upstreamsFor(q.key(), q)
	}
	if got := r.custom.Len(); got != maxCustomLists {
		t.Errorf("%d lists are remembered", got)
	}
}

func TestAddresses(t *testing.T) {
	r := newRig(t, Config{}, resolvertest.Start(t, func(q resolvertest.Query) *dns.Msg {
		switch q.Question[0].Name {
		case "a.test.":
			return q.Reply(dns.RcodeSuccess, "a.test. 60 A 192.0.2.1", "a.test. 60 AAAA 2001:db8::1")
		case "gone.test.":
			return q.Reply(dns.RcodeNameError)
		}
		return q.Reply(dns.RcodeServerFailure)
	}))
	for ipv6, want := range map[bool]string{false: "192.0.2.1/60", true: "2001:db8::1/60"} {
		if got, cached := r.CachedAddresses("a.test", ipv6); cached {
			t.Errorf("%s is cached before it was asked for", summary(got))
		}
		if got, err := r.Addresses(t.Context(), "a.test", ipv6); err != nil || summary(got) != want {
			t.Errorf("got %s, %v; want %s", summary(got), err, want)
		}
		if got, cached := r.CachedAddresses("a.test", ipv6); !cached || summary(got) != want {
			t.Errorf("the cache gave %s, want %s", summary(got), want)
		}
	}
	if got, err := r.Addresses(t.Context(), "gone.test", false); err != nil || got.Name != "gone.test" || len(got.Addrs) > 0 {
		t.Errorf("NXDOMAIN gave %v, %v", got, err)
	}
	if _, err := r.Addresses(t.Context(), "broken.test", false); err == nil {
		t.Error("SERVFAIL gave no error")
	}
}

func BenchmarkCached(b *testing.B) {
	r := newRig(b, Config{}, resolvertest.Start(b, gives("192.0.2.1")))
	r.must(queryA("a.test"))
	b.ReportAllocs()
	for b.Loop() {
		if r.Cached(queryA("a.test")) == nil {
			b.Fatal("not cached")
		}
	}
}
