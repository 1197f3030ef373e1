package policy

import (
	"fmt"
	"math"

	"go4.org/netipx"
)

// holeFinder works out which ports stay open in each denied segment. It takes the segments
// in order, and stretches a port range over all the adjacent segments in which it is open.
// So the ports of a wide rule are stored once, not once beside each narrow rule within it.
type holeFinder struct {
	rules []addrRule
	holes []hole
	last  map[PortRange]int // the index of each range's latest hole
	work  int               // towards maxHoleWork
}

type hole struct {
	addrs netipx.IPRange
	ports PortRange
}

var errTooManyHoles = fmt.Errorf("allow rules with ports reopen more than %d port ranges inside denied ranges", maxHoles)

// add takes a segment, the prefixes that cover it, and the indexes of those whose deny holds there.
func (f *holeFinder) add(segment netipx.IPRange, nested []*prefixRules, denies []int) error {
	// A port is open only if every one of the denies is lifted for it.
	open := Ports{{1, math.MaxUint16}}
	for _, i := range denies {
		open = open.Intersect(f.portsAhead(nested[i:], nested[i].firstDeny))
		if f.work > maxHoleWork {
			return errTooManyHoles
		}
		if len(open) == 0 {
			return nil
		}
	}
	if f.last == nil {
		f.last = map[PortRange]int{}
	}
	for _, ports := range open {
		if at, found := f.last[ports]; found && f.holes[at].addrs.To().Next() == segment.From() {
			f.holes[at].addrs = netipx.IPRangeFrom(f.holes[at].addrs.From(), segment.To())
			continue
		}
		f.last[ports] = len(f.holes)
		f.holes = append(f.holes, hole{segment, ports})
	}
	if len(f.holes) > maxHoles {
		return errTooManyHoles
	}
	return nil
}

// portsAhead returns the ports that the prefixes' rules allow ahead of the rule with the index deny.
func (f *holeFinder) portsAhead(prefixes []*prefixRules, deny int) Ports {
	var ranges []PortRange
	for _, p := range prefixes {
		for _, allow := range p.portAllows {
			if allow > deny {
				break
			}
			ranges = append(ranges, f.rules[allow].ports...)
		}
	}
	f.work += len(ranges)
	return MergePorts(ranges...)
}

// portRules joins the holes that have the same addresses.
func (f *holeFinder) portRules() (rules []PortRule) {
	index := map[netipx.IPRange]int{}
	for _, h := range f.holes {
		at, found := index[h.addrs]
		if !found {
			at, rules = len(rules), append(rules, PortRule{Addrs: h.addrs})
			index[h.addrs] = at
		}
		// Holes with the same addresses began in the same segment, so their ports are in order.
		rules[at].Ports = append(rules[at].Ports, h.ports)
	}
	return rules
}
