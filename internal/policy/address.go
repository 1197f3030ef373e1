package policy

import (
	"fmt"
	"iter"
	"net/netip"
	"slices"

	"go4.org/netipx"
)

// maxHolePorts bounds the ports, summed over address ranges, that allow rules
// reopen inside denies. Nested rules multiply them, and each becomes kernel state.
const maxHolePorts = 16384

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
	var ordered []addrRule
	for _, r := range rules {
		portRule := PortRule{netipx.RangeOfPrefix(r.prefix), r.ports}
		switch {
		case len(r.ports) == 0:
		case r.allow:
			plan.PortAllows = append(plan.PortAllows, portRule)
		default:
			plan.PortDenies = append(plan.PortDenies, portRule)
			continue
		}
		ordered = append(ordered, r)
	}

	budget := maxHolePorts
	for segment, covering := range coveredSegments(ordered) {
		switch decider, found := decideAddress(covering, Flow{Addr: segment.From()}); {
		case !found:
		case decider.allow:
			plan.Allow = appendRange(plan.Allow, segment)
		default:
			plan.Deny = appendRange(plan.Deny, segment)
			if budget -= plan.addHoles(segment, covering, decider); budget < 0 {
				return plan, fmt.Errorf("%s: allow rules with ports reopen more than %d ports inside denied ranges", decider.place, maxHolePorts)
			}
		}
	}
	return plan, nil
}

// addHoles records the ports that stay open in a segment that deny covers, and
// returns how many it had to try.
func (plan *AddressPlan) addHoles(segment netipx.IPRange, covering []addrRule, deny addrRule) (tried int) {
	var open []uint16
	for _, r := range covering {
		if r.place == deny.place {
			break
		}
		if r.prefix.Bits() < deny.prefix.Bits() {
			continue
		}
		for port := range r.ports.Each {
			if tried++; tried > maxHolePorts {
				return tried
			}
			if decider, _ := decideAddress(covering, Flow{Addr: segment.From(), TCP: true, Port: port}); decider.allow {
				open = append(open, port)
			}
		}
	}
	if len(open) > 0 {
		plan.Holes = append(plan.Holes, PortRule{segment, PortsOf(open...)})
	}
	return tried
}

// coveredSegments yields each segment with the rules that cover it, in their order.
func coveredSegments(rules []addrRule) iter.Seq2[netipx.IPRange, []addrRule] {
	startAt := map[netip.Addr][]int{}
	for i, r := range rules {
		startAt[r.prefix.Addr()] = append(startAt[r.prefix.Addr()], i)
	}
	return func(yield func(netipx.IPRange, []addrRule) bool) {
		var open []int
		var covering []addrRule
		for _, segment := range segments(rules) {
			open = slices.DeleteFunc(open, func(i int) bool { return !rules[i].prefix.Contains(segment.From()) })
			for _, i := range startAt[segment.From()] {
				at, _ := slices.BinarySearch(open, i)
				open = slices.Insert(open, at, i)
			}
			covering = covering[:0]
			for _, i := range open {
				covering = append(covering, rules[i])
			}
			if !yield(segment, covering) {
				return
			}
		}
	}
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
