package proxy

import (
	"maps"
	"net/netip"
	"slices"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
)

// registry knows every open connection.
type registry struct {
	gauge prometheus.Gauge

	mu        sync.Mutex // guards bySubject
	bySubject map[netip.Addr]map[*conn]struct{}
}

func newRegistry(gauge prometheus.Gauge) registry {
	return registry{gauge: gauge, bySubject: map[netip.Addr]map[*conn]struct{}{}}
}

func (r *registry) add(c *conn) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.bySubject[c.subjectAddr] == nil {
		r.bySubject[c.subjectAddr] = map[*conn]struct{}{}
	}
	r.bySubject[c.subjectAddr][c] = struct{}{}
	r.gauge.Inc()
}

func (r *registry) remove(c *conn) {
	r.mu.Lock()
	defer r.mu.Unlock()
	conns := r.bySubject[c.subjectAddr]
	delete(conns, c)
	if len(conns) == 0 {
		delete(r.bySubject, c.subjectAddr)
	}
	r.gauge.Dec()
}

func (r *registry) of(subject netip.Addr) []*conn {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Collect(maps.Keys(r.bySubject[subject]))
}

func (r *registry) all() (conns []*conn) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, set := range r.bySubject {
		conns = slices.AppendSeq(conns, maps.Keys(set))
	}
	return conns
}
