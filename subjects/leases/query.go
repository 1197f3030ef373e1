package leases

import (
	"net/netip"
	"slices"
	"time"

	"fastlet-egress/internal/policy"
)

// Lease returns what the kernel holds for TCP to addr.
func (b *Book) Lease(addr netip.Addr, now time.Time) policy.Lease {
	return b.addresses.get(addr).heldLease(true, now)
}

// LeaseFor is Lease for a flow of any protocol. Under allow_out, only TCP outlasts the TTL.
func (b *Book) LeaseFor(flow policy.Flow, now time.Time) policy.Lease {
	return b.addresses.get(flow.Addr).heldLease(flow.TCP, now)
}

// Remembered is Lease for a flow that is already open. It also counts names
// whose lease has run out or was dropped, as long as the rules still allow them.
func (b *Book) Remembered(rules policy.Evaluator, addr netip.Addr, now time.Time) policy.Lease {
	e := b.addresses.get(addr)
	return e.heldLease(true, now).Join(b.terms(rules, now).remembered(e, addr))
}

// Name returns the name that most lately led to addr.
func (b *Book) Name(addr netip.Addr) (policy.Name, bool) {
	if e := b.addresses.get(addr); len(e.mappings) > 0 {
		return slices.MaxFunc(e.mappings, byExpiry).name, true
	}
	return "", false
}

// LeasedNames returns the asked names that have a live lease for addr, in alphabetical order.
func (b *Book) LeasedNames(rules policy.Evaluator, addr netip.Addr, now time.Time) (names []policy.Name) {
	t := b.terms(rules, now)
	for _, m := range b.addresses.get(addr).mappings {
		if t.live(m) && t.leadsTo(m, addr) {
			names = append(names, m.name)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// leadsTo reports whether the subject may reach addr by the mapping's name. A name with HTTP rules
// counts although it opens nothing in the kernel, because the proxy completes short names from it.
func (t terms) leadsTo(m mapping, addr netip.Addr) bool {
	verdict := t.verdict(m.chain)
	verdict.HTTPOnly = false
	lease := t.rules.LeaseFor(verdict, addr)
	return !m.blocks && (lease.Always || lease.Open || len(lease.Ports) > 0)
}

// DroppedByReload returns a name whose lease would admit a flow that is now denied, if a reload had not dropped it.
func (b *Book) DroppedByReload(rules policy.Evaluator, flow policy.Flow, now time.Time) (policy.Name, bool) {
	t, e := b.terms(rules, now), b.addresses.get(flow.Addr)
	held := e.heldLease(flow.TCP, now)
	if rules.Flow(flow, held).Allowed {
		return "", false
	}
	for _, m := range e.mappings {
		if t.missed(e, m) && rules.Flow(flow, held.Join(t.earns(m, flow.Addr))).Allowed {
			return m.name, true
		}
	}
	return "", false
}

// missed reports whether a mapping would probably still be live without the reload that dropped it.
func (t terms) missed(e *entry, m mapping) bool {
	return m.droppedByReload && (t.until(m).After(t.now) || e.carriedTCP(t.now))
}

// Summary is one leased address, for people.
type Summary struct {
	Addr  netip.Addr
	Names []policy.Name // none for a lease that was adopted without them
	Lease policy.Lease
	Until time.Time
}

// List returns the leases in force, by address.
func (b *Book) List(rules policy.Evaluator, now time.Time) (list []Summary) {
	t := b.termsForMany(rules, now)
	for addr, e := range b.addresses.all {
		s := Summary{Addr: addr, Lease: e.heldLease(true, now)}
		for _, held := range e.elements {
			if !held.Kind.IsGrace() {
				s.Until = later(s.Until, held.Until)
			}
		}
		for _, m := range e.mappings {
			if t.live(m) {
				s.Names, s.Lease = append(s.Names, m.name), s.Lease.Join(t.earns(m, addr))
				s.Until = later(s.Until, t.until(m))
			}
		}
		if s.Until.After(now) {
			slices.Sort(s.Names)
			s.Names = slices.Compact(s.Names)
			list = append(list, s)
		}
	}
	slices.SortFunc(list, func(a, b Summary) int { return a.Addr.Compare(b.Addr) })
	return list
}
