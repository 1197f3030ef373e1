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
// an address can connect to it again, and forgets what has ended. The uses were
// seen no earlier than seen.
func (b *Book) Renew(rules policy.Evaluator, uses map[netip.Addr]Use, seen, now time.Time) Edit {
	period := RenewalPeriod(b.grace)
	renewed := now.Add(3 * period)
	// A flow may have begun just before its lease ended, after the last look.
	due := func(addr netip.Addr, until time.Time) bool {
		return uses[addr] == LiveTCP && !rules.Policy.ExactLeases() && until.Sub(now).Abs() <= 2*period+period/2
	}

	renews := func(addr netip.Addr, c claim) bool { return !c.retired && !c.blocks && due(addr, b.until(rules, c)) }

	// The kernel must hold all that a renewed claim earns, or Covers would vouch for a lease that is not there.
	wanted := map[policy.LeaseKey]time.Time{}
	for addr, e := range b.entries {
		for _, c := range e.claims {
			if renews(addr, c) {
				c.expires = renewed.Add(-b.grace)
				b.want(wanted, rules, c, addr)
			}
		}
		for _, h := range e.held {
			if h.kind != policy.DenyAddress && h.kind != policy.GraceForOpenFlows && due(addr, h.until) {
				wanted[h.timed(addr).LeaseKey] = renewed
			}
		}
	}
	edit := Edit{Grant: b.lacking(wanted)}
	edit.apply = func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		for _, t := range edit.Grant {
			b.change(t.Addr, func(e *entry) { e.hold(t) })
		}
		for addr := range b.entries {
			b.change(addr, func(e *entry) {
				for i, c := range e.claims {
					if renews(addr, c) {
						e.claims[i].expires = renewed.Add(-b.grace)
						b.version++
					}
				}
				// A claim that was live during the look may have a flow that the look missed.
				e.busy = uses[addr] != Unused
				e.claims = slices.DeleteFunc(e.claims, func(c claim) bool { return !e.busy && !b.live(rules, c, seen) })
				e.held = slices.DeleteFunc(e.held, func(h holding) bool { return now.Sub(h.until) > kernelLag })
			})
		}
		for target := range b.aliases {
			b.changeAliases(target, func(aliases []claim) []claim {
				return slices.DeleteFunc(aliases, func(alias claim) bool { return !b.live(rules, alias, now) })
			})
		}
	}
	return edit
}
