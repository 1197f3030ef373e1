package nft

import (
	"net/netip"
	"slices"

	"go4.org/netipx"

	"fastlet-egress/internal/policy"
)

// holdBack moves to later the lease edits that must not share a transaction with
// the change's rules.
//
// A packet that is on its way during a commit goes on under the old rules, but
// finds the new elements in the shared sets. With a lease that only a new rule
// keeps it from using, it would pass where both policies drop it, and open a flow.
func (t *Table) holdBack(c Change, later *Change) Change {
	if len(c.Put)+len(c.Remove) == 0 {
		return c
	}
	policies := map[netip.Addr]*policy.Policy{}
	for _, s := range c.Put {
		policies[s.Addr] = s.Policy
	}
	newCap := c.Overlay != nil && t.overlay != nil && !slices.Equal(c.Overlay.rules.PortCap, t.overlay.rules.PortCap)
	c.Grant = moveTo(&later.Grant, c.Grant, func(lease Lease) bool {
		if lease.Kind == policy.Block || lease.Kind == policy.Reprieve {
			return false
		}
		if c.Overlay != nil {
			if _, denied := c.Overlay.rules.Deny.MatchAddr(lease.Addr); denied || newCap {
				return true
			}
		}
		return policies[lease.Source] != nil && deniesSomeOf(policies[lease.Source].Addresses(), lease.Addr)
	})
	c.Revoke = moveTo(&later.Revoke, c.Revoke, func(lease Lease) bool { return lease.Kind == policy.Block })
	return c
}

func deniesSomeOf(plan policy.AddressPlan, addr netip.Addr) bool {
	_, denied := slices.BinarySearchFunc(plan.Deny, addr, func(addrs netipx.IPRange, addr netip.Addr) int {
		if addrs.Contains(addr) {
			return 0
		}
		return addrs.From().Compare(addr)
	})
	return denied || slices.ContainsFunc(plan.PortDenies, func(rule policy.PortRule) bool { return rule.Addrs.Contains(addr) })
}

// moveTo appends the leases that match to others, and returns the rest.
func moveTo(others *[]Lease, leases []Lease, matches func(Lease) bool) (rest []Lease) {
	for _, lease := range leases {
		if matches(lease) {
			*others = append(*others, lease)
		} else {
			rest = append(rest, lease)
		}
	}
	return rest
}
