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
	Unused  Use = iota
	Open        // some flow to it is in conntrack
	LiveTCP     // a TCP flow to it can carry data
)

// RenewalPeriod is how often Renew has to be called for leases with this grace.
func RenewalPeriod(grace time.Duration) time.Duration {
	return min(max(grace/2, 500*time.Millisecond), 30*time.Second)
}

// Renew extends the leases under live TCP flows, so that a client which keeps
// an address can connect to it again, and forgets what has ended. The uses come
// from a reading of conntrack that began at seen.
func (b *Book) Renew(rules policy.Evaluator, uses map[netip.Addr]Use, seen, now time.Time) Edit {
	period := RenewalPeriod(b.grace)
	renewed := now.Add(3 * period)
	// A lease that has just ended is due too: its flow may have begun after the last reading.
	due := func(addr netip.Addr, until time.Time) bool {
		return uses[addr] == LiveTCP && !rules.Policy.ExactLeases() && until.Sub(now).Abs() <= 2*period+period/2
	}

	var edit Edit
	var mappingsRenewed uint64
	next := map[netip.Addr]*entry{}
	for addr, old := range b.addresses.all {
		e, wanted := old.clone(), map[policy.LeaseKey]time.Time{}
		for i, m := range e.mappings {
			// The kernel must hold all that a renewed mapping earns, or Covers would vouch for a lease that is not there.
			if !m.retired && !m.blocks && due(addr, b.until(rules, m)) {
				e.mappings[i].expires = renewed.Add(-b.grace)
				b.want(wanted, rules, e.mappings[i], addr)
				mappingsRenewed++
			}
		}
		for _, held := range e.elements {
			if held.Kind != policy.DenyAddress && !held.Kind.IsGrace() && due(addr, held.Until) {
				wanted[held.LeaseKey] = renewed
			}
		}
		for key, until := range wanted {
			edit.Grant = e.extend(key, until, edit.Grant)
		}
		// A mapping that was live while conntrack was being read may have a flow that the reading missed.
		e.busy = uses[addr] != Unused
		e.mappings = slices.DeleteFunc(e.mappings, func(m mapping) bool { return !e.busy && !b.live(rules, m, seen) })
		e.elements = slices.DeleteFunc(e.elements, func(held Element) bool { return now.Sub(held.Until) > kernelLag })
		next[addr] = e
	}
	edit.apply = func() {
		for addr, e := range next {
			b.addresses.put(addr, e)
		}
		for target, old := range b.aliases.all {
			e := old.clone()
			e.mappings = slices.DeleteFunc(e.mappings, func(alias mapping) bool { return !b.live(rules, alias, now) })
			b.aliases.put(target, e)
		}
		b.version.Add(mappingsRenewed)
	}
	return edit
}
