package nft

import (
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"iter"
	"maps"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"fastlet-egress/internal/policy"
)

const (
	// These keep one step of filling to a few milliseconds, which is how long a lease may have to wait behind it.
	rangesPerFill = 768
	hostsPerFill  = 2048

	// The kernel walks a whole interval set at each commit, so a feed's ranges are divided between sets of this size.
	rangesPerFeedSet = 8192

	// Other interval sets cannot be divided. To keep filling a large one from taking quadratic
	// time, each step adds at least this fraction of what the set already holds.
	// The last steps are then longer, and so is a lease's wait.
	fillDivisor = 8

	// maxRangesPerFill bounds the memory of one step.
	maxRangesPerFill = 32768

	bytesPerRange = 80 // on the wire, for IPv6

	// maxOutline is the most ranges in an outline, which has to fit an anonymous set.
	maxOutline = 128
)

// shape says which of a list's ranges a set holds.
type shape string

const (
	anyShape    shape = ""
	hostsShape  shape = "_hosts" // single addresses, which take half the memory in a hash set
	rangesShape shape = "_ranges"
)

// overlaySet is a kernel set with a part of the operator's addresses, and how far it has been filled.
// Two overlays share it while that part stays the same.
type overlaySet struct {
	*set
	stem   string // of the name; the bank follows it, unless the set is a feed's
	denies bool
	source policy.List
	family *family
	shape  shape

	count int
	first netip.Addr // where the set's part of the source begins
	last  netip.Addr // the start of the last range
	rest  netip.Addr // where the next set's part begins; invalid if there is none

	// outline is a few ranges that cover all of the set's. Dispatch drops them while the set is incomplete.
	outline []netipx.IPRange

	complete bool       // the kernel is believed to hold every range
	unsent   netip.Addr // where filling goes on; invalid once every range has been sent
	sent     int
}

// newOverlaySet goes through the source's ranges from first on. It calls pause now and then.
func (l *layout) newOverlaySet(stem string, source policy.List, shape shape, first netip.Addr, pause func()) *overlaySet {
	f := familyOf(first)
	s := &overlaySet{
		set: newRangeSet(l.inet, stem+f.suffix, f.destination), stem: stem + f.suffix, denies: stem != allowStem,
		source: source, family: f, shape: shape, first: first,
	}
	var outline outliner
	hash := sha256.New()
	var encoded []byte
	for addrs := range s.rangesFrom(first) {
		if shape == rangesShape && s.count == rangesPerFeedSet {
			s.rest = addrs.From()
			break
		}
		if s.count%hostsPerFill == 0 {
			pause()
		}
		s.count, s.last = s.count+1, addrs.From()
		outline.add(addrs)
		encoded, _ = addrs.From().AppendBinary(encoded[:0])
		encoded, _ = addrs.To().AppendBinary(encoded)
		hash.Write(encoded)
	}
	s.outline = outline.ranges
	if s.isFeed() {
		// With its content in its name, the next process can find the set again.
		s.Name = fmt.Sprintf("%s_%x%s", s.stem, hash.Sum(nil)[:8], shape)
	}
	if shape == hostsShape {
		// A declared size makes loading three times as fast. The one to spare lets an element be added again.
		s.Interval, s.Size = false, uint32(s.count+1)
	}
	s.markEmpty()
	return s
}

func (s *overlaySet) isFeed() bool { return s.shape != anyShape }

// isLarge reports whether the set is worth keeping in the kernel. Other sets are simply written again.
func (s *overlaySet) isLarge() bool { return policy.ListSize{Ranges: s.count}.Large() }

// matches matches the flows to the set's addresses. A feed may have dozens of sets of ranges, and
// a comparison with a set's bounds is far quicker than a lookup.
func (s *overlaySet) matches() clause {
	if s.shape != rangesShape {
		return s.has()
	}
	bounds := netipx.IPRangeFrom(s.outline[0].From(), s.outline[len(s.outline)-1].To())
	return slices.Concat(s.family.goesTo(bounds), s.has())
}

func (s *overlaySet) needsOutline() bool { return s.denies && !s.complete }

func (s *overlaySet) rangesFrom(start netip.Addr) iter.Seq[netipx.IPRange] {
	return func(yield func(netipx.IPRange) bool) {
		for addrs := range s.source.RangesFrom(start) {
			if addrs.From().Is4() != start.Is4() || s.rest.IsValid() && !addrs.From().Less(s.rest) {
				return
			}
			isHost := addrs.From() == addrs.To()
			if (s.shape == anyShape || isHost == (s.shape == hostsShape)) && !yield(addrs) {
				return
			}
		}
	}
}

func (s *overlaySet) markEmpty() {
	s.sendAgain()
	s.complete = s.count == 0
}

// sendAgain restores any element that has been deleted. Adding one that is there changes nothing.
func (s *overlaySet) sendAgain() {
	s.unsent, s.sent = netip.Addr{}, 0
	if s.count > 0 {
		s.unsent = s.first
	}
}

// writeNext adds at most limit further ranges to the batch, and counts them as sent.
func (s *overlaySet) writeNext(b *batch, limit int) {
	if !s.unsent.IsValid() {
		return
	}
	elements := b.keysOf(s.Set)
	defer elements.close()
	for addrs := range s.rangesFrom(s.unsent) {
		if limit == 0 {
			s.unsent = addrs.From()
			return
		}
		limit--
		s.sent++
		elements.add(addrs.From().AsSlice(), 0, 0)
		if after := addrs.To().Next(); s.Interval && after.IsValid() {
			elements.add(after.AsSlice(), unix.NFT_SET_ELEM_INTERVAL_END, 0)
		}
	}
	s.unsent, s.complete = netip.Addr{}, true
}

// fillStep sends the next part of a set.
func (t *Table) fillStep(s *overlaySet) error {
	b, before := newBatch(), *s
	step := hostsPerFill
	if s.Interval {
		step = max(rangesPerFill, s.sent/fillDivisor)
	}
	s.writeNext(b, min(step, maxRangesPerFill, t.socket.sendBuffer/2/bytesPerRange))
	if err := t.send(b); err != nil {
		*s = before
		return fmt.Errorf("filling the operator's sets: %w", err)
	}
	return nil
}

// holdsSamples asks the kernel for a few of a set's ranges, the last one among them. That tells a
// filled set from a flushed or half-filled one. Listing a large set would take longer than filling it.
func (t *Table) holdsSamples(s *overlaySet) bool {
	const samples = 8
	starts := []netip.Addr{s.last}
	for chunk := range slices.Chunk(s.outline, maxOutline/samples) {
		starts = append(starts, chunk[0].From())
	}
	return !slices.ContainsFunc(starts, func(start netip.Addr) bool {
		list := attribute(unix.NLA_F_NESTED|unix.NFTA_SET_ELEM_LIST_ELEMENTS, appendElement(nil, start.AsSlice(), 0, 0))
		return t.socket.ask(listRequest(unix.NFT_MSG_GETSETELEM, s.Table, textAttribute(unix.NFTA_SET_ELEM_LIST_SET, s.Name), list), nil) != nil
	})
}

func (s *overlaySet) whole() filledSet {
	return filledSet{s.set, s.family.rangeElements(s.rangesFrom(s.first))}
}

// holdsExactly lists a small interval set, and reports whether it has our elements and no others.
func (t *Table) holdsExactly(s filledSet) bool {
	type boundary struct {
		key   string
		isEnd bool
	}
	want, found := map[boundary]bool{}, map[boundary]bool{}
	for _, e := range s.elements {
		want[boundary{string(e.Key), e.IntervalEnd}] = true
	}
	err := t.eachElement(s.set, func(key []byte, element attributes) {
		isEnd := element.get(unix.NFTA_SET_ELEM_FLAGS).number()&unix.NFT_SET_ELEM_INTERVAL_END != 0
		found[boundary{string(key), isEnd}] = true
	})
	return err == nil && maps.Equal(want, found)
}

// inOutline matches the flows to a set's outline.
func (s *overlaySet) inOutline(b *batch) clause {
	outline := newRangeSet(s.Table, "__set%d", s.family.destination)
	outline.Anonymous, outline.Constant = true, true
	var elements []nftables.SetElement
	for _, addrs := range s.outline {
		elements = appendRange(elements, addrs)
	}
	b.addSet(outline.Set, elements)
	return outline.has()
}

// outliner covers ascending ranges with at most maxOutline. It bridges the narrowest gaps
// first, so that the wide stretches of which a feed has nothing stay open.
type outliner struct {
	ranges  []netipx.IPRange
	bridged uint64 // the widest gap that is bridged
}

func (o *outliner) add(addrs netipx.IPRange) {
	if last := len(o.ranges) - 1; last >= 0 && topBits(addrs.From())-topBits(o.ranges[last].To()) <= o.bridged {
		o.ranges[last] = netipx.IPRangeFrom(o.ranges[last].From(), addrs.To())
		return
	}
	o.ranges = append(o.ranges, addrs)
	if len(o.ranges) > maxOutline {
		tooMany := o.ranges
		o.ranges, o.bridged = nil, 2*o.bridged+1
		for _, addrs := range tooMany {
			o.add(addrs)
		}
	}
}

func topBits(addr netip.Addr) uint64 {
	var bits [8]byte
	copy(bits[:], addr.AsSlice())
	return binary.BigEndian.Uint64(bits[:])
}
