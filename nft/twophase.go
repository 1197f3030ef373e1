package nft

import (
	"net/netip"
	"slices"
	"time"

	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"fastlet-egress/internal/policy"
)

// A packet that is being processed during a commit finishes under the old rules, but
// already sees the new elements in the shared sets. So some edits of those sets wait
// for a second transaction.

// awaitPacketsInOldRules waits for an RCU grace period, after which every packet that met the last commit
// has its verdict. Most need microseconds, but a hypervisor can stop a core in the middle of a chain.
func awaitPacketsInOldRules() {
	const membarrierGlobal, usualGracePeriod = 1, 20 * time.Millisecond
	if _, _, errno := unix.Syscall(unix.SYS_MEMBARRIER, membarrierGlobal, 0, 0); errno != 0 {
		time.Sleep(usualGracePeriod) // refused under nohz_full, or by a seccomp profile
	}
}

// holdBack moves two kinds of lease edit from c to later.
//
// If only the new rules deny a newly leased address, a packet under the old rules
// would use the lease and open a flow that both policies forbid. Likewise, if only
// the old rules need a lease, revoking it would drop a packet that both policies allow.
// Where a lease for every port replaces narrower ones, or they replace it, one or the other is always there.
func (t *Table) holdBack(c Change, later *Change) Change {
	if len(c.Put)+len(c.Remove) == 0 {
		return c
	}
	policies := map[netip.Addr]*policy.Policy{}
	for _, s := range c.Put {
		policies[s.Addr] = s.Policy
	}
	newCap := c.Overlay != nil && t.overlay != nil && !slices.Equal(c.Overlay.rules.PortCap, t.overlay.rules.PortCap)
	narrowed := forEveryPort(c.Revoke)
	c.Grant = moveTo(&later.Grant, c.Grant, func(lease LeaseElement) bool {
		if lease.Kind == policy.DenyAddress || lease.Kind.IsGrace() || narrowed.covers(lease) {
			return false
		}
		if c.Overlay != nil {
			if _, denied := c.Overlay.rules.Deny.MatchAddr(lease.Addr); denied || newCap {
				return true
			}
		}
		return policies[lease.Source] != nil && deniesSomeOf(policies[lease.Source].Addresses(), lease.Addr)
	})
	widened := forEveryPort(later.Grant)
	c.Revoke = moveTo(&later.Revoke, c.Revoke, func(lease LeaseElement) bool {
		return lease.Kind == policy.DenyAddress || widened.covers(lease) || isShadowedByPolicy(lease, policies[lease.Source])
	})
	c.Put = keepPortRules(c.Put, widened, later)
	return c
}

// keepPortRules lets a chain go on using port leases until the second transaction has widened them.
// The new policy alone may have no rule for them. That transaction then writes the chain again.
func keepPortRules(subjects []Subject, widened openAddresses, later *Change) []Subject {
	blocks := map[netip.Addr]policy.PortBlock{}
	for _, lease := range later.Revoke {
		if lease.Kind == policy.OpenPort && widened.covers(lease) {
			blocks[lease.Source] = max(blocks[lease.Source], lease.Block+1)
		}
	}
	subjects = slices.Clone(subjects)
	for i, s := range subjects {
		if s.Policy != nil && blocks[s.Addr] > s.Policy.LeasePortBlocks() {
			later.Put = append(later.Put, s)
			subjects[i].oldPortBlocks = blocks[s.Addr]
		}
	}
	return subjects
}

// openAddresses holds pairs of a subject's address and an address that it has leased for every port.
type openAddresses map[[2]netip.Addr]bool

func forEveryPort(leases []LeaseElement) openAddresses {
	open := openAddresses{}
	for _, lease := range leases {
		if lease.Kind == policy.OpenAll {
			open[[2]netip.Addr{lease.Source, lease.Addr}] = true
		}
	}
	return open
}

func (open openAddresses) covers(lease LeaseElement) bool {
	return comesLast(lease.Kind) && open[[2]netip.Addr{lease.Source, lease.Addr}]
}

// comesLast reports whether a subject's chain looks at such leases only after all of its address rules.
func comesLast(kind policy.LeaseKind) bool {
	return kind == policy.OpenAll || kind == policy.OpenTCP || kind == policy.OpenPort
}

// isShadowedByPolicy reports whether a policy's chain decides before it comes to the lease.
func isShadowedByPolicy(lease LeaseElement, p *policy.Policy) bool {
	return comesLast(lease.Kind) && p != nil && (p.DefaultAllow() || inRanges(p.Addresses().Allow, lease.Addr))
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
