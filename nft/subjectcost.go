package nft

import (
	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/policy"
)

// What the parts of a subject cost. The kernel's figures are rounded up from memory.kmem.usage_in_bytes on Linux 7.3.
var (
	// The subject's chain, its two sets while they are empty, its elements in the shared sets, and its record.
	subjectBaseCost = budget.Cost{Heap: 4 * budget.KiB, Kernel: 3 * budget.KiB}

	// A rule takes 0.9 KiB. A reload writes the rules of all subjects anew in one
	// transaction, so each is in the kernel twice, and on the heap until it is sent.
	subjectRuleCost = budget.Cost{Heap: 1536, Kernel: 1800}

	subjectRangeSetCost = budget.Cost{Heap: 512, Kernel: 17 * budget.KiB} // once it has an element
	subjectHashSetCost  = budget.Cost{Heap: 512, Kernel: 1200}

	// The table keeps each element on the heap, to tell whether the next policy changes its set.
	subjectElementCost = budget.Cost{Heap: 256, Kernel: 96}
)

// SubjectCost is the memory that one subject needs under a policy, the compiled policy included,
// but not its leases. The policy is nil for a subject that has none.
func SubjectCost(p *policy.Policy) budget.Cost {
	if p == nil {
		return subjectBaseCost.Plus(subjectRuleCost)
	}
	// Only the address rules make one policy's rendering much larger than another's.
	l, r, plan := &layout{families: []*family{ipv4, ipv6}}, &rendering{}, p.Addresses()
	for _, rules := range [][]policy.PortRule{plan.PortDenies, plan.Holes, plan.PortAllows} {
		l.renderPorts(r, rules, nil)
	}
	for _, f := range l.families {
		l.matchRanges(r, "deny", f, plan.Deny)
		l.matchRanges(r, "allow", f, plan.Allow)
	}
	rules := len(r.rules) + 2*int(p.LeasePortBlocks()) + otherRules(p)
	cost := subjectBaseCost.Plus(subjectRuleCost.Times(rules)).Plus(budget.Cost{Heap: budget.Bytes(p.HeapBytes())})

	// The deny set also repeats a short deny.always, which any reload may bring.
	if len(plan.Deny) == 0 {
		cost = cost.Plus(subjectRangeSetCost)
	}
	for _, s := range r.sets {
		switch {
		case len(s.elements) == 0:
		case s.Interval:
			cost = cost.Plus(subjectRangeSetCost)
		default:
			cost = cost.Plus(subjectHashSetCost)
		}
		cost = cost.Plus(subjectElementCost.Times(len(s.elements)))
	}
	return cost
}

// otherRules is about how many rules without ports renderPolicy writes.
func otherRules(p *policy.Policy) int {
	if p.ExactLeases() {
		return 10
	}
	return 6
}
