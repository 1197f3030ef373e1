package policy

import (
	"container/heap"
	"iter"
	"net/netip"

	"go4.org/netipx"
)

// MatchAddr returns the place of a target that covers addr. Of several targets it takes
// the one that starts lowest, and then the one that was written first.
func (l *List) MatchAddr(addr netip.Addr) (place Place, found bool) {
	var lowest netip.Addr
	for _, f := range l.files {
		at := f.searchSpans(addr)
		if at == f.spanCount() {
			continue
		}
		if addrs, line := f.spanAt(at); addrs.Contains(addr) && (!found || addrs.From().Less(lowest)) {
			place, found, lowest = f.place(line), true, addrs.From()
		}
	}
	return place, found
}

// Ranges yields the list's addresses as the fewest ranges, in order, IPv4 first.
func (l *List) Ranges() iter.Seq[netipx.IPRange] { return l.RangesFrom(netip.IPv4Unspecified()) }

// RangesFrom is Ranges from an address on, which must be the start of a range or lie between two.
func (l *List) RangesFrom(start netip.Addr) iter.Seq[netipx.IPRange] {
	return func(yield func(netipx.IPRange) bool) {
		var run netipx.IPRange
		for addrs := range l.spansFrom(start) {
			switch {
			case run.To().Next() == addrs.From():
				addrs = netipx.IPRangeFrom(run.From(), addrs.To())
			case run.IsValid() && !yield(run):
				return
			}
			run = addrs
		}
		if run.IsValid() {
			yield(run)
		}
	}
}

// Spans yields the list's addresses in order, each range with the place that
// MatchAddr gives for it. Where targets overlap, a range is only part of one.
func (l *List) Spans() iter.Seq2[netipx.IPRange, Place] { return l.spansFrom(netip.IPv4Unspecified()) }

// Overlapping is like Spans, but yields only the ranges that share an address with addrs.
func (l *List) Overlapping(addrs netipx.IPRange) iter.Seq2[netipx.IPRange, Place] {
	return func(yield func(netipx.IPRange, Place) bool) {
		for found, place := range l.spansFrom(addrs.From()) {
			if addrs.To().Less(found.From()) || !yield(found, place) {
				return
			}
		}
	}
}

// spansFrom merges the files' spans that do not end before start, and cuts from each span
// what an earlier one has covered.
func (l *List) spansFrom(start netip.Addr) iter.Seq2[netipx.IPRange, Place] {
	return func(yield func(netipx.IPRange, Place) bool) {
		var cursors spanCursors
		for order, f := range l.files {
			if cursor := (&spanCursor{file: f, order: order, next: f.searchSpans(start)}); cursor.advance() {
				cursors = append(cursors, cursor)
			}
		}
		heap.Init(&cursors)
		var covered netip.Addr // the zero value is less than every address
		for len(cursors) > 0 {
			first := cursors[0]
			if addrs := first.addrs; covered.Less(addrs.To()) {
				if !covered.Less(addrs.From()) {
					addrs = netipx.IPRangeFrom(covered.Next(), addrs.To())
				}
				if !yield(addrs, first.file.place(first.line)) {
					return
				}
				covered = addrs.To()
			}
			if first.advance() {
				heap.Fix(&cursors, 0)
			} else {
				heap.Pop(&cursors)
			}
		}
	}
}

// spanCursor walks the spans of one file.
type spanCursor struct {
	file        *listFile
	order, next int // the file's index in the list, and the next span's in the file
	addrs       netipx.IPRange
	line        uint32
}

func (c *spanCursor) advance() bool {
	if c.next == c.file.spanCount() {
		return false
	}
	c.addrs, c.line = c.file.spanAt(c.next)
	c.next++
	return true
}

// spanCursors is a heap.Interface with the lowest span on top.
type spanCursors []*spanCursor

func (h spanCursors) Len() int      { return len(h) }
func (h spanCursors) Swap(i, j int) { h[i], h[j] = h[j], h[i] }
func (h *spanCursors) Push(c any)   { *h = append(*h, c.(*spanCursor)) }

func (h spanCursors) Less(i, j int) bool {
	order := h[i].addrs.From().Compare(h[j].addrs.From())
	return order < 0 || order == 0 && h[i].order < h[j].order
}

func (h *spanCursors) Pop() any {
	last := (*h)[len(*h)-1]
	*h = (*h)[:len(*h)-1]
	return last
}
