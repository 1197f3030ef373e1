package leases

import (
	"net/netip"
	"slices"
	"time"

	"fastlet-egress/internal/policy"
)

// reprieveTime is far more than a sweep of conntrack takes.
const reprieveTime = 10 * time.Second

// Mode is what a change of rules does to leases and open flows.
type Mode uint8

// The modes.
const (
	// Keep keeps the leases whose names are still allowed.
	Keep Mode = iota
	// Rejudge also reprieves open flows whose names are allowed but have no lease any more.
	Rejudge
	// DropAll retires every lease and alias. Denied addresses stay denied.
	DropAll
)

// Rework returns the book as it is under new rules, worked out anew from the
// names in it, and what the kernel must do to match. A lease with no name goes.
// The edit needs no Apply, and b is unchanged.
func (b *Book) Rework(rules policy.Evaluator, mode Mode, now time.Time) (*Book, Edit) {
	next := NewBook(b.grace)
	var edit Edit
	order := b.stalestFirst()
	b.mu.Lock()
	defer b.mu.Unlock()
	next.version = b.version + 1

	// New rules can multiply the openings of every address, as by listing ports.
	for _, addr := range slices.Backward(order) {
		old := b.entries[addr]
		var claims []claim
		var wanted map[policy.LeaseKey]time.Time
		if overShare(len(next.entries), next.weight) {
			edit.EvictedLeases++
		} else {
			claims, wanted = b.reworkClaims(rules, mode, addr, old, now)
		}
		next.change(addr, func(e *entry) {
			e.claims, e.used, e.busy = claims, old.used, old.busy
			for opening, until := range wanted {
				at := old.holding(opening)
				if at < 0 || old.held[at].until.Sub(until).Abs() > b.slack(rules) {
					edit.Grant = append(edit.Grant, Element{opening, until, at >= 0})
				} else {
					until = old.held[at].until
				}
				e.hold(Element{LeaseKey: opening, Until: until})
			}
		})
		for _, h := range old.held {
			if _, kept := wanted[h.timed(addr).LeaseKey]; !kept {
				edit.Revoke = append(edit.Revoke, h.timed(addr))
			}
		}
	}
	if mode == DropAll {
		return next, edit
	}
	for _, aliases := range b.aliases {
		for _, alias := range aliases {
			if b.live(rules, alias, now) && mayLead(rules, alias) {
				next.addAlias(alias)
			}
		}
	}
	return next, edit
}

// mayLead reports whether a lookup along this path would be allowed, and be ours to make.
func mayLead(rules policy.Evaluator, c claim) bool {
	lookup := rules.Lookup(c.name)
	return len(lookup.Servers) == 0 && lookup.Fault == nil && rules.Through(lookup.Verdict, c.via).Allowed
}

func (b *Book) reworkClaims(rules policy.Evaluator, mode Mode, addr netip.Addr, old *entry, now time.Time) ([]claim, map[policy.LeaseKey]time.Time) {
	claims := slices.DeleteFunc(slices.Clone(old.claims), func(c claim) bool { return c.blocks && !rules.Blocks(c.name) })
	wanted := map[policy.LeaseKey]time.Time{}
	for i, c := range claims {
		if !c.blocks && (mode == DropAll || !mayLead(rules, c)) {
			claims[i].retired = true
		} else if b.live(rules, c, now) {
			b.want(wanted, rules, c, addr)
		}
	}
	if mode != Rejudge {
		return claims, wanted
	}
	remembered := old.remembered(rules, addr)
	unleased := slices.ContainsFunc(rules.LeaseKeys(addr, remembered), func(o policy.LeaseKey) bool { return wanted[o].IsZero() })
	if unleased && rules.Flow(policy.Flow{Addr: addr}, remembered.Join(policy.Lease{Open: true})).Allowed {
		wanted[policy.LeaseKey{Addr: addr, Kind: policy.GraceForOpenFlows}] = now.Add(reprieveTime)
	}
	return claims, wanted
}
