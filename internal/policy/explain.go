package policy

import (
	"cmp"
	"iter"
	"slices"
	"sort"

	"go4.org/netipx"
)

// Written is one rule of a policy, whatever its dialect, for people to read.
type Written struct {
	Place  Place
	Allow  bool
	Target Target // zero for every address
	Ports  Ports
}

func (w Written) String() string {
	text := string(Deny)
	if w.Allow {
		text = string(Allow)
	}
	if w.Target != (Target{}) {
		text += " " + w.Target.String()
	}
	if len(w.Ports) > 0 {
		text += " ports " + w.Ports.String()
	}
	return text
}

// Written lists the policy's rules by place.
func (p *Policy) Written() []Written {
	var rules []Written
	for _, r := range p.nameRules {
		rules = append(rules, Written{r.place, r.allow, Target{Pattern: r.pattern}, r.ports})
	}
	for i, r := range p.addrRules {
		if i > 0 && p.addrRules[i-1].place == r.place { // the IPv6 twin of a rule without a target
			rules[len(rules)-1].Target = Target{}
			continue
		}
		rules = append(rules, Written{r.place, r.allow, Target{Addrs: netipx.RangeOfPrefix(r.prefix)}, r.ports})
	}
	slices.SortFunc(rules, func(a, b Written) int { return a.Place.Compare(b.Place) })
	return rules
}

// Compare orders places by file, then by number.
func (p Place) Compare(other Place) int {
	return cmp.Or(cmp.Compare(p.File, other.File), cmp.Compare(p.Number, other.Number))
}

// Spans yields the list's addresses in order, each range with the place that
// MatchAddr gives for it. Where targets overlap, a range is only part of one.
func (l *List) Spans() iter.Seq2[netipx.IPRange, Place] { return l.spans(l.pieces) }

// Overlapping yields those of Spans that share an address with addrs.
func (l *List) Overlapping(addrs netipx.IPRange) iter.Seq2[netipx.IPRange, Place] {
	first := sort.Search(len(l.pieces), func(i int) bool { return !l.pieces[i].addrs.To().Less(addrs.From()) })
	end := sort.Search(len(l.pieces), func(i int) bool { return addrs.To().Less(l.pieces[i].addrs.From()) })
	return l.spans(l.pieces[first:end])
}

func (l *List) spans(pieces []piece) iter.Seq2[netipx.IPRange, Place] {
	return func(yield func(netipx.IPRange, Place) bool) {
		for _, p := range pieces {
			if !yield(p.addrs, l.place(p.rank)) {
				return
			}
		}
	}
}

// InternalRanges lists the addresses that a name alone never opens, in any pod.
func InternalRanges() []netipx.IPRange {
	ranges := make([]netipx.IPRange, len(internalNets))
	for i, net := range internalNets {
		ranges[i] = netipx.RangeOfPrefix(net)
	}
	return ranges
}
