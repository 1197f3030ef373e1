package policy

import (
	"cmp"
	"fmt"
	"iter"
	"math"
	"net/netip"
	"slices"

	"go4.org/netipx"
)

// An allow rule with ports reopens them inside later denies. Nested rules cut
// one another into pieces, so these limits keep the product of their numbers small.
const (
	maxHoles    = 16384   // pairs of an address range and a port range, each of which becomes kernel state
	maxHoleWork = 1 << 18 // port ranges that are looked at on the way there
)

type addrRule struct {
	prefix netip.Prefix
	allow  bool
	ports  Ports // TCP; empty means all traffic
	place  Place
}

func (r addrRule) matches(f Flow) bool {
	return r.prefix.Contains(f.Addr) && (len(r.ports) == 0 || f.TCP && r.ports.Contains(f.Port))
}

// decideAddress applies a subject's address and port rules. A deny with ports
// always wins. Any other deny wins unless an allow ahead of it, and no wider
// than it, matches too: an allow carves a hole in a later, broader deny, while
// a deny appended after "allow 0.0.0.0/0" still bites.
func decideAddress(rules []addrRule, f Flow) (decider addrRule, found bool) {
	narrowestAllow := -1
	for _, r := range rules {
		switch {
		case !r.matches(f):
		case r.allow:
			if r.prefix.Bits() > narrowestAllow {
				narrowestAllow, decider, found = r.prefix.Bits(), r, true
			}
		case len(r.ports) > 0 || r.prefix.Bits() > narrowestAllow:
			return r, true
		}
	}
	return decider, found
}

// AddressPlan is a subject's address and port rules with their order worked
// out. The first field that matches a flow decides it.
type AddressPlan struct {
	PortDenies []PortRule
	Holes      []PortRule // ports that stay open inside Deny
	Deny       []netipx.IPRange
	Allow      []netipx.IPRange
	PortAllows []PortRule
}

// PortRule matches TCP to some ports of a range of addresses.
type PortRule struct {
	Addrs netipx.IPRange
	Ports Ports
}

func planAddresses(rules []addrRule) (AddressPlan, error) {
	var plan AddressPlan
	for _, r := range rules {
		portRule := PortRule{netipx.RangeOfPrefix(r.prefix), r.ports}
		switch {
		case len(r.ports) == 0:
		case r.allow:
			plan.PortAllows = append(plan.PortAllows, portRule)
		default:
			plan.PortDenies = append(plan.PortDenies, portRule)
		}
	}

	holes := holeFinder{rules: rules}
	for segment, nested := range nestedPrefixes(rules) {
		switch allowed, denies := decideSegment(nested); {
		case len(denies) > 0:
			plan.Deny = appendRange(plan.Deny, segment)
			if err := holes.add(segment, nested, denies); err != nil {
				return plan, fmt.Errorf("%s: %w", rules[nested[denies[0]].firstDeny].place, err)
			}
		case allowed:
			plan.Allow = appendRange(plan.Allow, segment)
		}
	}
	plan.Holes = holes.portRules()
	return plan, nil
}

// prefixRules sums up the rules for one prefix, by their indexes. Of the rules
// without ports, only the first allow and the first deny can decide anything.
type prefixRules struct {
	prefix                netip.Prefix
	firstAllow, firstDeny int // noRule if there is none
	portAllows            []int
}

const noRule = math.MaxInt

// decideSegment is decideAddress for traffic that no rule with ports matches.
// It returns the indexes in nested of the denies that no allow lifts.
func decideSegment(nested []*prefixRules) (allowed bool, denies []int) {
	firstAllow := noRule // among the prefixes that are no wider than the current one
	for i, p := range slices.Backward(nested) {
		firstAllow = min(firstAllow, p.firstAllow)
		if p.firstDeny < firstAllow {
			denies = append(denies, i)
		}
	}
	return firstAllow != noRule, denies
}

// nestedPrefixes yields each segment with the prefixes that cover it, widest first.
// There are at most as many as an address has bits, however many rules there are.
func nestedPrefixes(rules []addrRule) iter.Seq2[netipx.IPRange, []*prefixRules] {
	prefixes := groupByPrefix(rules)
	return func(yield func(netipx.IPRange, []*prefixRules) bool) {
		var nested []*prefixRules
		for _, segment := range segments(rules) {
			nested = slices.DeleteFunc(nested, func(p *prefixRules) bool { return !p.prefix.Contains(segment.From()) })
			for len(prefixes) > 0 && prefixes[0].prefix.Addr() == segment.From() {
				nested, prefixes = append(nested, prefixes[0]), prefixes[1:]
			}
			if !yield(segment, nested) {
				return
			}
		}
	}
}

// groupByPrefix sorts by address, and puts a wider prefix before a narrower one.
func groupByPrefix(rules []addrRule) (prefixes []*prefixRules) {
	byPrefix := map[netip.Prefix]*prefixRules{}
	for i, r := range rules {
		p := byPrefix[r.prefix]
		if p == nil {
			p = &prefixRules{prefix: r.prefix, firstAllow: noRule, firstDeny: noRule}
			byPrefix[r.prefix], prefixes = p, append(prefixes, p)
		}
		switch {
		case r.allow && len(r.ports) > 0:
			p.portAllows = append(p.portAllows, i)
		case r.allow:
			p.firstAllow = min(p.firstAllow, i)
		case len(r.ports) == 0:
			p.firstDeny = min(p.firstDeny, i)
		}
	}
	slices.SortFunc(prefixes, func(a, b *prefixRules) int {
		return cmp.Or(a.prefix.Addr().Compare(b.prefix.Addr()), cmp.Compare(a.prefix.Bits(), b.prefix.Bits()))
	})
	return prefixes
}

// segments cuts the address space at the edge of every rule, so that within one
// segment the same rules apply throughout.
func segments(rules []addrRule) []netipx.IPRange {
	var starts []netip.Addr
	for _, r := range rules {
		starts = append(starts, r.prefix.Addr())
		if after := netipx.PrefixLastIP(r.prefix).Next(); after.IsValid() {
			starts = append(starts, after)
		}
	}
	slices.SortFunc(starts, netip.Addr.Compare)
	starts = slices.Compact(starts)

	cuts := make([]netipx.IPRange, len(starts))
	for i, from := range starts {
		to := netipx.PrefixLastIP(netip.PrefixFrom(from, 0))
		if i+1 < len(starts) && starts[i+1].BitLen() == from.BitLen() {
			to = starts[i+1].Prev()
		}
		cuts[i] = netipx.IPRangeFrom(from, to)
	}
	return cuts
}

func appendRange(ranges []netipx.IPRange, next netipx.IPRange) []netipx.IPRange {
	if last := len(ranges) - 1; last >= 0 && ranges[last].To().Next() == next.From() {
		ranges[last] = netipx.IPRangeFrom(ranges[last].From(), next.To())
		return ranges
	}
	return append(ranges, next)
}
