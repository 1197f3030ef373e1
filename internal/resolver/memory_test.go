package resolver

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"
	"testing"

	"github.com/miekg/dns"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/policy"
	"fastlet-egress/internal/resolver/resolvertest"
)

// longName has the longest text that a name can have.
var longName = policy.Name(strings.Repeat(strings.Repeat(`\255`, 61)+".", 4) + "test")

// repeats answers with so many records, each made by record.
func repeats(count int, record func(dns.RR_Header, int) dns.RR) resolvertest.Handler {
	return func(q resolvertest.Query) *dns.Msg {
		reply := q.Reply(dns.RcodeSuccess)
		reply.Truncated = !q.TCP
		for i := 0; q.TCP && i < count; i++ {
			header := dns.RR_Header{Name: q.Question[0].Name, Rrtype: q.Question[0].Qtype, Class: dns.ClassINET, Ttl: 60}
			reply.Answer = append(reply.Answer, record(header, i))
		}
		return reply
	}
}

func address(header dns.RR_Header, i int) dns.RR {
	return &dns.A{Hdr: header, A: net.IPv4(198, 18, byte(i>>8), byte(i))}
}

func TestTheLargestAnswerFitsAndLeavesOnlyItsCacheEntry(t *testing.T) {
	memory := budget.New(256*budget.MiB, nil).Account(budget.Lookups)
	r := newRig(t, Config{Memory: memory}, resolvertest.Start(t, repeats(4000, address)))
	if got := len(r.must(queryA(longName)).Addrs); got != 4000 {
		t.Errorf("got %d addresses", got)
	}
	if _, cached := r.cache.usage(); cached == 0 || memory.Held() != budget.Bytes(cached) {
		t.Errorf("%v are held for a cache of %d bytes", memory.Held(), cached)
	}
}

func TestAReplyThatExpandsIsRefused(t *testing.T) {
	r := newRig(t, Config{}, resolvertest.Start(t, repeats(3500, func(header dns.RR_Header, _ int) dns.RR {
		return &dns.MINFO{Hdr: header, Rmail: header.Name, Email: header.Name}
	})))
	if _, err := r.Resolve(t.Context(), Query{Name: longName, Type: dns.TypeMINFO}); !errors.Is(err, errExpands) {
		t.Errorf("got %v", err)
	}
}

func TestOneSubjectsQueriesLeaveMemoryForAnother(t *testing.T) {
	memory := budget.New(64*budget.MiB, nil).Account(budget.Lookups)
	upstream := resolvertest.Start(t, func(q resolvertest.Query) *dns.Msg {
		if q.Question[0].Name != "quiet.test." {
			return nil
		}
		return gives("192.0.2.1")(q)
	})
	r := newRig(t, Config{Memory: memory}, upstream)
	noisy, stop := context.WithCancel(WithSubject(t.Context(), "noisy"))
	const flood = 300
	var asking sync.WaitGroup
	results := make(chan error, flood)
	for i := range flood {
		asking.Go(func() {
			_, err := r.Resolve(noisy, queryA(policy.Name(fmt.Sprintf("n%d.test", i))))
			results <- err
		})
	}
	if err := <-results; !errors.Is(err, ErrBusy) {
		t.Errorf("the first lookup to end got %v", err)
	}
	if _, err := r.Resolve(WithSubject(t.Context(), "quiet"), queryA("quiet.test")); err != nil {
		t.Error(err)
	}
	stop()
	asking.Wait()
	if _, cached := r.cache.usage(); memory.Held() != budget.Bytes(cached) {
		t.Errorf("%v are held for a cache of %d bytes", memory.Held(), cached)
	}
}

func TestAJoinedQueryDoesNotFailOnAnotherSubjectsQuota(t *testing.T) {
	joined, large := make(chan struct{}), repeats(100, address)
	upstream := resolvertest.Start(t, func(q resolvertest.Query) *dns.Msg {
		select {
		case <-joined:
		case <-t.Context().Done():
		}
		return large(q)
	})
	r := newRig(t, Config{}, upstream)
	r.tcpQuota.Force("noisy", 1000)
	var asking sync.WaitGroup
	for i, uid := range []string{"noisy", "quiet"} {
		asking.Go(func() {
			if _, err := r.Resolve(WithSubject(t.Context(), uid), queryA("a.test")); (err == nil) != (uid == "quiet") {
				t.Errorf("%s got %v", uid, err)
			}
		})
		resolvertest.Eventually(t, uid+" waits", func() bool { return int(r.metric("egress_dns_cache_misses_total", "")) > i })
	}
	close(joined)
	asking.Wait()
}

func TestTheCacheGivesWayWhenMemoryRunsOut(t *testing.T) {
	pod := budget.New(256*budget.MiB, nil)
	memory := pod.Account(budget.Lookups)
	r := newRig(t, Config{Memory: memory}, resolvertest.Start(t, repeats(4000, address)))
	for i := range 25 {
		r.must(queryA(policy.Name(fmt.Sprintf("n%d.test", i))))
	}
	if memory.Held() < 5*budget.MiB || freeFactor*memory.Held() > memory.Left() {
		t.Fatalf("the cache holds %v and leaves %v", memory.Held(), memory.Left())
	}
	pod.Account(budget.Rules).Force(budget.Cost{Heap: 200 * budget.MiB})
	defer r.runProbes()()
	resolvertest.Eventually(t, "the cache has shrunk", func() bool { return memory.Left() > 3*budget.MiB })
}
