// Package resolver asks upstream DNS servers and keeps their answers in one
// cache, which the DNS server and the TCP proxy share. It judges nothing: an
// Answer tells the evaluator of every address and CNAME that a client will see in it.
package resolver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/miekg/dns"
	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/policy"
)

// Query is one question. Its class is always IN.
type Query struct {
	Name             policy.Name
	Type             uint16
	DNSSECOK         bool
	CheckingDisabled bool

	// Servers, if not empty, are asked on port 53 in place of the configured ones.
	Servers []netip.Addr
}

// key is equal for exactly those queries that may share an answer.
type key struct {
	servers string
	name    policy.Name
	qtype   uint16
	do, cd  bool
}

func (q Query) key() key {
	var servers []byte
	for _, server := range q.Servers {
		servers = append(server.AppendTo(servers), ',')
	}
	return key{string(servers), q.Name, q.Type, q.DNSSECOK, q.CheckingDisabled}
}

// Resolver is safe for concurrent use, and answers whether or not Run runs.
// The goroutine of an upstream query ends before its last caller returns.
type Resolver struct {
	cfg     Config
	log     *zap.Logger
	metrics *metrics
	cache   *cache
	parser  *parser
	sockets idleSockets

	flightQuota, tcpQuota *budget.Quota

	configured upstreams
	custom     *lru.Cache[string, upstreams] // the lists of Query.Servers, by key.servers
	customPort uint16

	mu      sync.Mutex // guards flights, and is taken before cache.mu
	flights map[key]*flight
}

// flight is an upstream query that one or more callers wait for.
type flight struct {
	subject string // whose quotas it counts against
	waiters int    // guarded by Resolver.mu
	cancel  context.CancelFunc

	done   chan struct{} // closed once answer or err is set
	answer *Answer
	err    error
}

// New returns a Resolver. It sends nothing yet.
func New(cfg Config, reg prometheus.Registerer, log *zap.Logger) (*Resolver, error) {
	cfg, err := cfg.withDefaults()
	if err != nil {
		return nil, err
	}
	r := &Resolver{cfg: cfg, log: log, configured: newUpstreams(cfg.Servers), customPort: policy.PortDNS, flights: map[key]*flight{}}
	r.parser = newParser(cfg)
	r.flightQuota, r.tcpQuota = newFlightQuota(cfg.Memory), newTCPQuota(cfg.Memory)
	if r.cache, err = newCache(cfg.CacheEntries, cfg.CacheBytes, cfg.Memory); err != nil {
		return nil, err
	}
	if r.custom, err = lru.New[string, upstreams](maxCustomLists); err != nil {
		return nil, err
	}
	r.metrics = newMetrics(reg, r.cache, r.configured)
	return r, nil
}

// Cached returns the answer to q if the cache holds it, or else nil. It never
// waits for an upstream.
func (r *Resolver) Cached(q Query) *Answer {
	return r.cached(q.key())
}

func (r *Resolver) cached(k key) *Answer {
	answer := r.cache.get(k, r.cfg.Now())
	if answer != nil {
		r.metrics.hits.Inc()
	}
	return answer
}

// Resolve answers q from the cache, by joining an identical query in flight, or
// by asking. Any outcome but NOERROR and NXDOMAIN is an error. See WithSubject for the quotas.
func (r *Resolver) Resolve(ctx context.Context, q Query) (*Answer, error) {
	return r.resolve(ctx, q, true)
}

func (r *Resolver) resolve(ctx context.Context, q Query, mayJoin bool) (*Answer, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	k := q.key()

	r.mu.Lock()
	f := r.flights[k]
	if f == nil || !mayJoin {
		// A flight fills the cache before it leaves the map, so none is missed.
		if answer := r.cached(k); answer != nil {
			r.mu.Unlock()
			return answer, nil
		}
		subject := subjectOf(ctx)
		if err := r.flightQuota.Take(subject, 1); err != nil {
			r.mu.Unlock()
			return nil, busy(err)
		}
		f = r.startFlight(subject, k, q)
		r.flights[k] = f
	}
	f.waiters++
	r.mu.Unlock()
	r.metrics.misses.Inc()

	select {
	case <-f.done:
		if errors.Is(f.err, ErrBusy) && f.subject != subjectOf(ctx) {
			return r.resolve(ctx, q, false) // the quota that ran out was another subject's
		}
		return f.answer, f.err
	case <-ctx.Done():
		r.abandon(k, f)
		return nil, ctx.Err()
	}
}

// startFlight asks the servers in a new goroutine, which releases the subject's flight quota.
func (r *Resolver) startFlight(subject string, k key, q Query) *flight {
	ctx, cancel := context.WithCancel(WithSubject(context.Background(), subject))
	f := &flight{subject: subject, cancel: cancel, done: make(chan struct{})}
	go func() {
		defer close(f.done)
		defer cancel()
		defer r.flightQuota.Release(subject, 1)
		start := time.Now()
		f.answer, f.err = r.failover(ctx, r.upstreamsFor(k, q), q)
		if ctx.Err() == nil && !errors.Is(f.err, ErrBusy) {
			r.metrics.observe(time.Since(start), f.err)
		}
		if f.err == nil {
			r.cache.put(k, f.answer)
		}
		r.mu.Lock()
		defer r.mu.Unlock()
		r.forget(k, f)
	}()
	return f
}

// abandon takes one waiter off a flight. The last waiter ends the flight, so there are
// never more upstream sockets than callers.
func (r *Resolver) abandon(k key, f *flight) {
	r.mu.Lock()
	f.waiters--
	last := f.waiters == 0
	if last {
		r.forget(k, f)
	}
	r.mu.Unlock()
	if last {
		f.cancel()
		<-f.done
	}
}

func (r *Resolver) forget(k key, f *flight) {
	if r.flights[k] == f {
		delete(r.flights, k)
	}
}

// failover asks one server after another until one says NOERROR or NXDOMAIN.
func (r *Resolver) failover(ctx context.Context, servers upstreams, q Query) (*Answer, error) {
	var failures error
	for _, server := range servers.inOrder(r.cfg.Now()) {
		got, err := r.exchange(ctx, server.addr, q)
		if ctx.Err() != nil {
			return nil, ctx.Err()
		}
		if errors.Is(err, ErrBusy) {
			return nil, err
		}
		server.record(err, r.cfg.Now())
		if got.answer != nil {
			return got.answer, nil
		}
		err = cmp.Or(err, got.unusable)
		if failures == nil {
			failures = fmt.Errorf("resolver %s: %w", server.addr, err)
		} else {
			failures = fmt.Errorf("%w; resolver %s: %w", failures, server.addr, err)
		}
	}
	return nil, failures
}

// Addresses looks up a name's IPv4 or IPv6 addresses through the configured
// servers. A name that has none is no error. The result is shared: read-only.
func (r *Resolver) Addresses(ctx context.Context, name policy.Name, ipv6 bool) (policy.Resolution, error) {
	answer, err := r.Resolve(ctx, addressQuery(name, ipv6))
	if err != nil {
		return policy.Resolution{}, err
	}
	return answer.Resolution, nil
}

// CachedAddresses is Addresses from the cache alone.
func (r *Resolver) CachedAddresses(name policy.Name, ipv6 bool) (policy.Resolution, bool) {
	answer := r.Cached(addressQuery(name, ipv6))
	if answer == nil {
		return policy.Resolution{}, false
	}
	return answer.Resolution, true
}

func addressQuery(name policy.Name, ipv6 bool) Query {
	if ipv6 {
		return Query{Name: name, Type: dns.TypeAAAA}
	}
	return Query{Name: name, Type: dns.TypeA}
}

// IsNXDomain reports whether the configured servers say that a name does not exist.
// It is false for a name that merely has no address, and when the lookup fails.
func (r *Resolver) IsNXDomain(ctx context.Context, name policy.Name) bool {
	answer, err := r.Resolve(ctx, addressQuery(name, false))
	return err == nil && answer.NameError()
}
