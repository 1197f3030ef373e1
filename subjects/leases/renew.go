package leases

import (
	"net/netip"
	"slices"
	"time"

	"fastlet-egress/internal/policy"
)

// kernelLag is how much later than the book says an element may end: its
// timeout starts when the transaction commits, not when it was planned.
const kernelLag = 10 * time.Second

// Use is how an address is being used.
type Use uint8

// The uses, weakest first.
const (
	Unused    Use = iota
	Open          // some flow to it is in conntrack
	ClosedTCP     // a TCP flow to it was answered, and is closing or closed
	LiveTCP       // a TCP flow to it can carry data
)

// RenewalPeriod is how often Renew has to be called for leases with this grace.
func RenewalPeriod(grace time.Duration) time.Duration {
	return min(max(grace/2, 500*time.Millisecond), 30*time.Second)
}

// due reports whether a lease that ends at until has to be extended in this period. A lease
// that has just ended is due too: its flow may have begun after conntrack was last read.
func (t terms) due(until time.Time) bool {
	period := RenewalPeriod(t.grace)
	return until.Sub(t.now).Abs() <= 2*period+period/2
}

// renewedUntil is when a lease that is extended now ends.
func (t terms) renewedUntil() time.Time { return t.now.Add(3 * RenewalPeriod(t.grace)) }

// Renew extends the leases under live TCP flows, so that a client which keeps
// an address can connect to it again, and forgets what has ended. The uses come
// from a reading of conntrack that began at seen.
func (b *Book) Renew(rules policy.Evaluator, uses map[netip.Addr]Use, seen, now time.Time) Edit {
	t, d := b.termsForMany(rules, now), b.draft()
	// A mapping that was live while conntrack was being read may have a flow that the reading missed.
	whenSeen := b.terms(rules, seen)
	for addr, old := range b.addresses.all {
		e := old.clone()
		e.noteUse(uses[addr], now)
		if uses[addr] == LiveTCP {
			t.renew(e, addr)
		}
		e.mappings = slices.DeleteFunc(e.mappings, func(m mapping) bool {
			return !e.busy && !whenSeen.live(m) && !t.missed(e, m) && !t.awaitsRefresh(e, m)
		})
		e.elements = slices.DeleteFunc(e.elements, func(held Element) bool { return now.Sub(held.Until) > kernelLag })
		e = e.orSame(old)
		if e != old {
			d.addresses.put(addr, e)
			d.keepIfFits()
		}
	}
	for target, old := range b.aliases.all {
		e := old.clone()
		e.mappings = slices.DeleteFunc(e.mappings, func(alias mapping) bool { return !t.aliasLive(alias) })
		e = e.orSame(old)
		if e != old {
			d.aliases.put(target, e)
		}
	}
	return d.edit(now)
}

func (t terms) renew(e *entry, addr netip.Addr) {
	w := wanted{}
	for i, m := range e.mappings {
		// The kernel must hold all that a renewed mapping earns, or Covers would vouch for a lease that is not there.
		if !m.retired && !m.blocks && t.due(t.until(m)) {
			e.mappings[i].renewed = t.renewedUntil()
			t.want(w, e.mappings[i], addr)
		}
	}
	// An element that was adopted may have no mapping.
	for _, held := range e.elements {
		if !t.endsWithTTL(held.Kind) && !held.Kind.IsGrace() && t.due(held.Until) {
			w.add(held.LeaseKey, t.renewedUntil())
		}
	}
	e.extend(w)
}
