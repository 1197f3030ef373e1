package nft

import (
	"net/netip"
	"slices"

	"go4.org/netipx"

	"fastlet-egress/internal/policy"
)

// A packet that is being processed during a commit finishes under the old rules, but
// already sees the new elements in the shared sets. So some edits of those sets wait
// for a second transaction.

// holdBack moves two kinds of lease edit from c to later.
//
// If only the new rules deny a newly leased address, a packet under the old rules
// would use the lease and open a flow that both policies forbid. Likewise, if only
// the old rules need a lease, revoking it would drop a packet that both policies allow.
func (t *Table) holdBack(c Change, later *Change) Change {
	if len(c.Put)+len(c.Remove) == 0 {
		return c
	}
	policies := map[netip.Addr]*policy.Policy{}
	for _, s := range c.Put {
		policies[s.Addr] = s.Policy
	}
	newCap := c.Overlay != nil && t.overlay != nil && !slices.Equal(c.Overlay.rules.PortCap, t.overlay.rules.PortCap)
	c.Grant = moveTo(&later.Grant, c.Grant, func(lease LeaseElement) bool {
		if lease.Kind == policy.DenyAddress || lease.Kind.IsGrace() {
			return false
		}
		if c.Overlay != nil {
			if _, denied := c.Overlay.rules.Deny.MatchAddr(lease.Addr); denied || newCap {
				return true
			}
		}
		return policies[lease.Source] != nil && deniesSomeOf(policies[lease.Source].Addresses(), lease.Addr)
	})
	c.Revoke = moveTo(&later.Revoke, c.Revoke, func(lease LeaseElement) bool {
		return lease.Kind == policy.DenyAddress || isShadowedByPolicy(lease, policies[lease.Source])
	})
	return c
}

// isShadowedByPolicy reports whether a policy's chain decides before it comes to the lease.
func isShadowedByPolicy(lease LeaseElement, p *policy.Policy) bool {
	comesLast := lease.Kind == policy.OpenAll || lease.Kind == policy.OpenTCP || lease.Kind == policy.OpenPort
	return comesLast && p != nil && (p.DefaultAllow() || inRanges(p.Addresses().Allow, lease.Addr))
}

func deniesSomeOf(plan policy.AddressPlan, addr netip.Addr) bool {
	return inRanges(plan.Deny, addr) || slices.ContainsFunc(plan.PortDenies, func(rule policy.PortRule) bool { return rule.Addrs.Contains(addr) })
}

func inRanges(sorted []netipx.IPRange, addr netip.Addr) bool {
	_, found := slices.BinarySearchFunc(sorted, addr, func(addrs netipx.IPRange, addr netip.Addr) int {
		if addrs.Contains(addr) {
			return 0
		}
		return addrs.From().Compare(addr)
	})
	return found
}

// moveTo appends the matching elements to others, and returns the rest.
func moveTo(others *[]LeaseElement, leases []LeaseElement, matches func(LeaseElement) bool) (rest []LeaseElement) {
	for _, lease := range leases {
		if matches(lease) {
			*others = append(*others, lease)
		} else {
			rest = append(rest, lease)
		}
	}
	return rest
}
