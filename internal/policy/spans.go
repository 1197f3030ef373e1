package policy

import (
	"iter"
	"sort"

	"go4.org/netipx"
)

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
