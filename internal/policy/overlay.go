package policy

import (
	"iter"
	"net/netip"
	"slices"
	"sort"

	"go4.org/netipx"
)

// Overlay is one revision of the operator's rules. The zero value has none.
type Overlay struct {
	Deny     List  // deny.always and its feeds
	Allow    List  // allow.always
	Leasable List  // internal ranges that an allowed name may open
	PortCap  Ports // the reachable TCP ports; empty means no cap

	// DropEstablished makes every change judge open flows again.
	DropEstablished bool

	// Digest identifies the content: equal rules files give equal digests.
	Digest string

	// LeaseDigest changes with the keys whose edit drops every lease: deny.always,
	// allow.always and reachable.ports.cap. It equals Digest if there are no other keys.
	LeaseDigest string

	// KeepLeases keeps the leases that are still allowed even when LeaseDigest changes.
	KeepLeases bool

	// Reject answers what is denied with a reset, an ICMP error or a 403, in place of silence.
	Reject bool
}

// List is a set of targets that remembers where each was written.
// The zero value is empty.
type List struct {
	names   nameIndex
	pieces  []piece // sorted, disjoint
	lines   []line  // by rank
	files   []string
	entries int
}

type piece struct {
	addrs netipx.IPRange
	rank  uint32
}

type line struct{ file, number uint32 }

// ListBuilder collects the targets of a List. The zero value is ready.
type ListBuilder struct{ list List }

// Add appends a target written at file:number.
func (b *ListBuilder) Add(target Target, file string, number int) {
	l := &b.list
	if len(l.files) == 0 || l.files[len(l.files)-1] != file {
		l.files = append(l.files, file)
	}
	rank := uint32(len(l.lines))
	l.lines = append(l.lines, line{uint32(len(l.files) - 1), uint32(number)})
	l.entries++
	if target.IsName() {
		l.names.add(target.Pattern, rank)
	} else {
		l.pieces = append(l.pieces, piece{target.Addrs, rank})
	}
}

// List finishes the list and empties the builder.
func (b *ListBuilder) List() List {
	l := b.list
	b.list = List{}
	slices.SortFunc(l.pieces, func(a, b piece) int {
		if order := a.addrs.From().Compare(b.addrs.From()); order != 0 {
			return order
		}
		return int(a.rank) - int(b.rank)
	})
	disjoint := l.pieces[:0]
	for _, p := range l.pieces {
		if len(disjoint) > 0 {
			covered := disjoint[len(disjoint)-1].addrs.To()
			if !covered.Less(p.addrs.To()) {
				continue
			}
			if !covered.Less(p.addrs.From()) {
				p.addrs = netipx.IPRangeFrom(covered.Next(), p.addrs.To())
			}
		}
		disjoint = append(disjoint, p)
	}
	l.pieces = slices.Clip(disjoint)
	return l
}

// Len is the number of targets that were added, repeats included.
func (l *List) Len() int { return l.entries }

// HasNames reports whether any target is a name pattern.
func (l *List) HasNames() bool { return l.names.len() > 0 }

// MatchName returns the place of the first pattern that matches name.
func (l *List) MatchName(name Name) (Place, bool) {
	return l.Covers(Pattern{Name: name})
}

// Covers returns the place of the first pattern that matches all that p matches.
func (l *List) Covers(p Pattern) (Place, bool) {
	rank, found := l.names.covering(p)
	if !found {
		return Place{}, false
	}
	return l.place(rank), true
}

// MatchAddr returns the place of a target that covers addr.
func (l *List) MatchAddr(addr netip.Addr) (Place, bool) {
	at := sort.Search(len(l.pieces), func(i int) bool { return !l.pieces[i].addrs.To().Less(addr) })
	if at == len(l.pieces) || !l.pieces[at].addrs.Contains(addr) {
		return Place{}, false
	}
	return l.place(l.pieces[at].rank), true
}

func (l *List) place(rank uint32) Place {
	at := l.lines[rank]
	return Place{File: l.files[at.file], Number: int(at.number)}
}

// Ranges yields the list's addresses as the fewest ranges, in order, IPv4 first.
func (l *List) Ranges() iter.Seq[netipx.IPRange] {
	return func(yield func(netipx.IPRange) bool) {
		for i := 0; i < len(l.pieces); i++ {
			from := l.pieces[i].addrs.From()
			for i+1 < len(l.pieces) && l.pieces[i].addrs.To().Next() == l.pieces[i+1].addrs.From() {
				i++
			}
			if !yield(netipx.IPRangeFrom(from, l.pieces[i].addrs.To())) {
				return
			}
		}
	}
}

// Patterns yields each distinct name pattern with its place, in no order.
func (l *List) Patterns() iter.Seq2[Pattern, Place] {
	return func(yield func(Pattern, Place) bool) {
		for wildcard, table := range map[bool]map[Name]uint32{false: l.names.exact, true: l.names.wildcard} {
			for name, rank := range table {
				if !yield(Pattern{name, wildcard}, l.place(rank)) {
					return
				}
			}
		}
	}
}
