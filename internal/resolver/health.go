package resolver

import (
	"context"
	"errors"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/miekg/dns"
	"go.uber.org/zap"

	"fastlet-egress/internal/background"
)

const (
	// demotion is how long a server that timed out is tried last, unless it
	// replies to something sooner.
	demotion = 30 * time.Second

	// probeAttempts is above one so that a brief outage does not put a server out of use.
	probeAttempts = 2

	// maxCustomLists bounds the lists of Query.Servers whose timeouts are remembered.
	maxCustomLists = 1024
)

// upstream is a server and what is known of its health.
type upstream struct {
	addr     netip.AddrPort
	silent   atomic.Bool               // it did not reply to the last probe
	timedOut atomic.Pointer[time.Time] // when it last timed out; nil if it has replied since
}

// record notes how an exchange ended. A reply with any rcode is a sign of life.
func (u *upstream) record(err error, now time.Time) {
	switch {
	case err == nil:
		u.timedOut.Store(nil)
	case errors.Is(err, errTimeout):
		u.timedOut.Store(&now)
	}
}

func (u *upstream) demoted(now time.Time) bool {
	at := u.timedOut.Load()
	return at != nil && now.Sub(*at) < demotion
}

// upstreams is a list in order of preference. It is never empty.
type upstreams []*upstream

func newUpstreams(addrs []netip.AddrPort) upstreams {
	list := make(upstreams, len(addrs))
	for i, addr := range addrs {
		list[i] = &upstream{addr: addr}
	}
	return list
}

// inOrder returns the servers to try now, at least one.
func (list upstreams) inOrder(now time.Time) upstreams {
	if len(list) == 1 {
		return list
	}
	if order := list.ranked(now, false); len(order) > 0 {
		return order
	}
	return list.ranked(now, true)
}

func (list upstreams) ranked(now time.Time, withSilent bool) upstreams {
	var first, last upstreams
	for _, u := range list {
		switch {
		case u.silent.Load() && !withSilent:
		case u.demoted(now):
			last = append(last, u)
		default:
			first = append(first, u)
		}
	}
	return append(first, last...)
}

func (r *Resolver) upstreamsFor(k key, q Query) upstreams {
	if len(q.Servers) == 0 {
		return r.configured
	}
	if list, ok := r.custom.Get(k.servers); ok {
		return list
	}
	addrs := make([]netip.AddrPort, len(q.Servers))
	for i, addr := range q.Servers {
		addrs[i] = netip.AddrPortFrom(addr, r.customPort)
	}
	list := newUpstreams(addrs)
	r.custom.Add(k.servers, list)
	return list
}

// Run probes the configured servers, trims the cache and closes idle sockets. It returns nil when
// ctx has ended and its goroutines are gone.
func (r *Resolver) Run(ctx context.Context) error {
	var probers sync.WaitGroup
	for _, server := range r.configured {
		probers.Go(func() {
			r.probe(ctx, server)
			background.Every(ctx, r.cfg.ProbeInterval, func() { r.probe(ctx, server) })
		})
	}
	background.Every(ctx, trimInterval, func() {
		r.cache.trim(r.cfg.Now())
		r.sockets.closeAll()
	})
	probers.Wait()
	r.sockets.closeAll()
	return nil
}

func (r *Resolver) probe(ctx context.Context, server *upstream) {
	q := Query{Name: r.cfg.ProbeName, Type: dns.TypeA}
	if q.Name == "" {
		q.Type = dns.TypeNS
	}
	var err error
	for range probeAttempts {
		if _, err = r.exchange(ctx, server.addr, q); err == nil {
			break
		}
	}
	if ctx.Err() != nil || errors.Is(err, ErrBusy) {
		return
	}
	server.record(err, r.cfg.Now())
	switch wasSilent := server.silent.Swap(err != nil); {
	case err != nil && !wasSilent:
		r.log.Warn("upstream resolver does not answer", zap.Stringer("resolver", server.addr), zap.Error(err))
	case err == nil && wasSilent:
		r.log.Info("upstream resolver answers again", zap.Stringer("resolver", server.addr))
	}
}

// Silent lists the configured servers that did not reply to their last probe, and reports whether that is all of them.
func (r *Resolver) Silent() (servers []netip.AddrPort, all bool) {
	for _, server := range r.configured {
		if server.silent.Load() {
			servers = append(servers, server.addr)
		}
	}
	return servers, len(servers) == len(r.configured)
}
