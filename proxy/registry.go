package proxy

import (
	"errors"
	"maps"
	"net/netip"
	"slices"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
)

var (
	errFull        = errors.New("the proxy is at its limit of relays")
	errSubjectFull = errors.New("a subject is at its limit of relays")
)

// registry knows every open connection and enforces the limits on their number.
type registry struct {
	maxTotal, maxPerSubject int
	gauge                   prometheus.Gauge

	mu         sync.Mutex // guards the fields below
	total      int
	perSubject map[string]int // by UID, which may change address while its old relays end
	bySubject  map[netip.Addr]map[*conn]struct{}
}

func newRegistry(cfg Config, gauge prometheus.Gauge) registry {
	return registry{
		maxTotal: cfg.MaxRelays, maxPerSubject: cfg.MaxRelaysPerSubject, gauge: gauge,
		perSubject: map[string]int{}, bySubject: map[netip.Addr]map[*conn]struct{}{},
	}
}

func (r *registry) add(c *conn) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.perSubject[c.uid] >= r.maxPerSubject:
		return errSubjectFull
	case r.total >= r.maxTotal:
		return errFull
	}
	if r.bySubject[c.subjectAddr] == nil {
		r.bySubject[c.subjectAddr] = map[*conn]struct{}{}
	}
	r.bySubject[c.subjectAddr][c] = struct{}{}
	r.perSubject[c.uid]++
	r.total++
	r.gauge.Inc()
	return nil
}

func (r *registry) remove(c *conn) {
	r.mu.Lock()
	defer r.mu.Unlock()
	conns := r.bySubject[c.subjectAddr]
	if _, known := conns[c]; !known {
		return
	}
	delete(conns, c)
	if len(conns) == 0 {
		delete(r.bySubject, c.subjectAddr)
	}
	r.perSubject[c.uid]--
	if r.perSubject[c.uid] == 0 {
		delete(r.perSubject, c.uid)
	}
	r.total--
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
