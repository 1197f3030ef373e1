package policy

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"net/netip"
	"slices"
	"sort"
	"unsafe"

	"go4.org/netipx"
)

// addr4 and addr6 are addresses without the 24 bytes, and the pointer, of a netip.Addr.
type (
	addr4 uint32
	addr6 [16]byte
)

type packedAddr[A any] interface {
	compare(A) int
	unpack() netip.Addr
}

func pack4(addr netip.Addr) addr4 { return addr4(binary.BigEndian.Uint32(addr.AsSlice())) }

func (a addr4) compare(b addr4) int { return cmp.Compare(a, b) }
func (a addr6) compare(b addr6) int { return bytes.Compare(a[:], b[:]) }

func (a addr4) unpack() netip.Addr {
	return netip.AddrFrom4([4]byte{byte(a >> 24), byte(a >> 16), byte(a >> 8), byte(a)})
}

func (a addr6) unpack() netip.Addr { return netip.AddrFrom16(a) }

// span is a range of addresses, and the line on which it was written.
type span[A packedAddr[A]] struct {
	from, to A
	line     uint32
}

// spanTable holds one file's spans of one address family. After finish, no span lies
// within another, so they are in order both by their first and by their last address.
type spanTable[A packedAddr[A]] []span[A]

// add returns the bytes that the span takes.
func (t *spanTable[A]) add(s span[A], countOnly bool) int {
	if !countOnly {
		*t = append(*t, s)
	}
	return int(unsafe.Sizeof(s))
}

// finish returns the bytes that the table keeps.
func (t *spanTable[A]) finish(step func()) int {
	slices.SortFunc(*t, func(a, b span[A]) int {
		step()
		return cmp.Or(a.from.compare(b.from), cmp.Compare(a.line, b.line))
	})
	kept := (*t)[:0]
	for _, s := range *t {
		if len(kept) == 0 || kept[len(kept)-1].to.compare(s.to) < 0 {
			kept = append(kept, s)
		}
	}
	*t = slices.Clone(kept)
	return len(kept) * int(unsafe.Sizeof(span[A]{}))
}

// search returns the index of the first span that does not end before addr.
func (t spanTable[A]) search(addr A) int {
	return sort.Search(len(t), func(i int) bool { return t[i].to.compare(addr) >= 0 })
}

func (t spanTable[A]) at(i int) (netipx.IPRange, uint32) {
	return netipx.IPRangeFrom(t[i].from.unpack(), t[i].to.unpack()), t[i].line
}

// A file's spans are numbered through both tables, IPv4 first.

func (f *listFile) spanCount() int { return len(f.v4) + len(f.v6) }

func (f *listFile) spanAt(i int) (addrs netipx.IPRange, line uint32) {
	if i < len(f.v4) {
		return f.v4.at(i)
	}
	return f.v6.at(i - len(f.v4))
}

func (f *listFile) searchSpans(addr netip.Addr) int {
	if addr.Is4() {
		return f.v4.search(pack4(addr))
	}
	return len(f.v4) + f.v6.search(addr.As16())
}
