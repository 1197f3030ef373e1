package dns

import (
	"context"
	"net/netip"
	"sync/atomic"
	"testing"
	"time"

	"fastlet-egress/internal/resolver/resolvertest"

	"github.com/miekg/dns"
)

// fakePacer makes picky wait for a fixed time after each charge.
type fakePacer struct {
	wait    time.Duration
	charges atomic.Int32 // of picky
}

func (p *fakePacer) Charge(uid string, cost time.Duration) time.Duration {
	if uid != "uid-"+picky.String() || cost == 0 {
		return 0
	}
	p.charges.Add(1)
	return p.wait
}

func (p *fakePacer) Wait(ctx context.Context, uid string, cost time.Duration) error {
	select {
	case <-time.After(p.Charge(uid, cost)):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func TestOnlyTheNoisySubjectWaitsForTheCPU(t *testing.T) {
	overBothTransports(t, func(t *testing.T, network string) {
		r := start(t, setup{Config: Config{Addrs: []netip.AddrPort{wildcard}, Pacer: &fakePacer{wait: time.Hour}}})
		noisy, quiet := r.dial(network, picky), r.dial(network, open)
		noisy.expect("bad.test", dns.TypeA, denied)
		noisy.post("bad.test")
		for range 10 {
			quiet.expect("a.test", dns.TypeA, addrOfA)
		}
		if got := r.metric("egress_dns_queries_total", "denied"); got != 1 {
			t.Errorf("%d queries of the noisy subject were read, want 1", got)
		}
	})
}

// heldPacer holds back the work of a large answer until release is closed.
type heldPacer struct{ held, release chan struct{} }

func (heldPacer) Charge(string, time.Duration) time.Duration { return 0 }

func (p heldPacer) Wait(ctx context.Context, _ string, _ time.Duration) error {
	select {
	case p.held <- struct{}{}:
		<-p.release
	case <-p.release:
	}
	return ctx.Err()
}

func TestACachedAnswerWithManyAddressesWaitsApartFromOtherLookups(t *testing.T) {
	pacer := heldPacer{make(chan struct{}), make(chan struct{})}
	r := start(t, setup{Config: Config{Pacer: pacer}})
	defer close(pacer.release)
	noisy, quiet := r.dial("udp", picky), r.dial("udp", open)
	for range 2 { // the second answer is cached and leased
		noisy.post("many500.test")
		select {
		case <-pacer.held:
		case <-time.After(resolvertest.Patience):
			t.Fatal("the answer did not wait for the CPU")
		}
		quiet.expect("a.test", dns.TypeA, addrOfA)
		pacer.release <- struct{}{}
		if reply := unpack(t, noisy.receive()); len(reply.Answer) == 0 {
			t.Errorf("the reply is %v", reply)
		}
	}
	if got := r.fake.admits.Load(); got != 2 {
		t.Errorf("%d answers went to the writer, want one of each subject", got)
	}
}

func TestANoisySubjectIsServedAfterItsWait(t *testing.T) {
	overBothTransports(t, func(t *testing.T, network string) {
		const queries = 4
		pacer := &fakePacer{wait: 5 * time.Millisecond}
		noisy := start(t, setup{Config: Config{Addrs: []netip.AddrPort{wildcard}, Pacer: pacer}}).dial(network, picky)
		for range queries {
			noisy.expect("bad.test", dns.TypeA, denied)
		}
		if got := pacer.charges.Load(); got < queries-1 { // the last reply leaves before its charge
			t.Errorf("%d charges for %d queries", got, queries)
		}
	})
}
