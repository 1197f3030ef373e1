package dns

import (
	"context"
	"net/netip"
	"sync/atomic"
	"testing"
	"time"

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
