package nft

import (
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// Conntrack reassembles IP fragments before any rule can judge their flow. A namespace has
// 4 MiB for that, a datagram that is never completed holds its part for 30 s, and once the
// memory is full the kernel drops everybody's fragments. A fragment takes up to 2.3 KB.
// So the rules divide that memory as if no datagram were ever completed:
//
//	each subject's own place, for a small datagram        9.4 KB, or 2.4 MB for 250 subjects
//	the shared places, for a datagram of any size         155 KB each, 1.2 MB in all
//	fragments with no place, such as those out of order   0.6 MB in all
//
// A datagram takes a place with its first fragment and frees it when it is complete, so a
// sender that completes its datagrams can send hundreds a second. A subject borrows a shared
// place if one is free, but only one at a time. Otherwise it falls back on its own place.
const (
	priorityReassembled = -390 // just after reassembly

	// A place admits its datagram's fragments for arrivalTime. If the datagram is
	// not completed, the place stays taken until the kernel has given up the last of them.
	arrivalTime  = 4 * time.Second
	placeTimeout = arrivalTime + 31*time.Second

	// smallestPlacedFragment bounds the number of fragments in a place. The last one may be smaller.
	smallestPlacedFragment = 1000

	// An own place admits the fragments that start before ownPlaceOffset, and the last one. Those
	// are at most four, and at any MTU from 1,280 they carry a UDP datagram of ownPlaceUDPLength.
	ownPlaceOffset    = 2904
	ownPlaceUDPLength = 8 + 4096

	largestUsualPacket = 1500

	// placeTag tells our packet marks from those of other programs.
	placeTag = 0x4e
)

// The numbers of the places. A subject's own place has several, of which it holds one at most.
//
// The kernel collects a set's deleted elements only once a second. Those of one key pile up in one
// hash chain meanwhile, and a burst of some dozens can make adding that key fail. The next number is tried then.
var (
	sharedPlaceNumbers = []byte{1, 2, 3, 4, 5, 6, 7, 8}
	ownPlaceNumbers    = []byte{11, 12, 13, 14, 15, 16, 17, 18}
)

var (
	placedDatagrams = bucket{Rate{500, time.Second}, 500}

	// A fragment with no place has to fit both of these.
	subjectsLooseFragments = bucket{Rate{1, time.Second}, 48}
	podsLooseFragments     = bucket{Rate{4, time.Second}, 120}

	// Fragments of jumbo frames would take several times as much, so they have a limit in bytes too.
	jumboBytesExceeded = &expr.Limit{Type: expr.LimitTypePktBytes, Over: true, Rate: 8 << 10, Unit: expr.LimitTimeSecond, Burst: 128 << 10}
)

var (
	ipv4Length        = headerField(expr.PayloadBaseNetworkHeader, 2, nftables.TypeInetService)
	ipv4Fragmentation = headerField(expr.PayloadBaseNetworkHeader, 6, nftables.TypeInetService)
	udpLength         = headerField(expr.PayloadBaseTransportHeader, 4, nftables.TypeInetService)

	// nft cannot read back a rule that sets the mark from a field of two bytes, or has one in a set's key.
	ipv4IDAsMark = headerField(expr.PayloadBaseNetworkHeader, 4, nftables.TypeMark).masked(idBytes)

	ipv4FlagAndOffset = ipv4Fragmentation.masked(be16(0x3fff))
	ipv4Offset        = ipv4Fragmentation.masked(be16(0x1fff)) // in units of 8 bytes
	isFirstFragment   = ipv4Offset.is(0, 0)
	isLastFragment    = ipv4Fragmentation.masked(be16(0x2000)).is(0, 0)

	isIPv4Fragment = slices.Concat(isIPv4, ipv4FlagAndOffset.isNot(0, 0))
	isIPv6Fragment = slices.Concat(isIPv6, clause{
		&expr.Exthdr{DestRegister: scratch, Op: expr.ExthdrOpIpv6, Type: unix.IPPROTO_FRAGMENT, Len: 1, Flags: unix.NFT_EXTHDR_F_PRESENT},
		&expr.Cmp{Op: expr.CmpOpEq, Register: scratch, Data: []byte{1}},
	})

	isJumbo    = ipv4Length.compare(expr.CmpOpGt, be16(largestUsualPacket))
	isNotJumbo = ipv4Length.compare(expr.CmpOpLte, be16(largestUsualPacket))

	// A first fragment that has a place carries four bytes in its packet mark: two of its IP ID, placeTag and the
	// place's number. The reassembled packet inherits the mark, which tells it from a packet that merely has the same ID.
	idBytes     = []byte{0xff, 0xff, 0, 0}
	markedID    = packetMark.masked(idBytes)
	markedPlace = packetMark.masked([]byte{0, 0, 0xff, 0xff})
	hasPlaceTag = packetMark.masked([]byte{0, 0, 0xff, 0}).is(0, 0, placeTag, 0)
	isUnmarked  = packetMark.is(0, 0, 0, 0)

	setMark    = clause{&expr.Meta{Key: expr.MetaKeyMARK, Register: scratch, SourceRegister: true}}
	markWithID = slices.Concat(ipv4IDAsMark.load(scratch), setMark)
	clearMark  = slices.Concat(clause{&expr.Immediate{Register: scratch, Data: native32(0)}}, setMark)
)

func markWithPlace(number byte) clause {
	keepID := &expr.Bitwise{SourceRegister: scratch, DestRegister: scratch, Len: 4, Mask: idBytes, Xor: []byte{0, 0, placeTag, number}}
	return slices.Concat(packetMark.load(scratch), clause{keepID}, setMark)
}

// fragmentSets exist only on a kernel that can limit rates.
type fragmentSets struct {
	holders, sharedPlaces        *set
	inOwnPlace, inSharedPlace    *set
	datagramRates, fragmentRates *set
}

func (l *slots) declareFragmentSets() {
	if !l.Has(FeatureLimit) {
		return
	}
	datagram := []field{packetSource, packetDestination, protocol, markedID}
	l.fragments = fragmentSets{
		holders:       l.declareDynamicSet(l.inet, "place_holders", "who holds which place for reassembly", placeTimeout, packetSource, markedPlace),
		sharedPlaces:  l.declareDynamicSet(l.inet, "shared_places", "those that are taken", placeTimeout, markedPlace),
		inOwnPlace:    l.declareDynamicSet(l.inet, "in_own_place", "datagrams under reassembly", arrivalTime, datagram...),
		inSharedPlace: l.declareDynamicSet(l.inet, "in_shared_place", "datagrams under reassembly", arrivalTime, datagram...),
		datagramRates: l.declareDynamicSet(l.inet, "datagram_rates", "", time.Minute, packetSource),
		fragmentRates: l.declareDynamicSet(l.inet, "fragment_rates", "for fragments without a place", time.Minute, packetSource),
	}
}

func (l *slots) fragmentChains() []fixedChain {
	chains := []fixedChain{
		regularChain(l.inet, "bound_fragments", l.fillBoundFragments),
		regularChain(l.inet, "unbound_fragments", l.fillUnboundFragments),
	}
	if !l.Has(FeatureLimit) {
		return chains
	}
	return append(chains,
		regularChain(l.inet, "place_fragment", l.fragments.fillPlaceFragment),
		regularChain(l.inet, "take_place", fillTakePlace),
		regularChain(l.inet, "take_shared_place", l.fragments.fillTakeSharedPlace),
		regularChain(l.inet, "hold_shared_place", l.fragments.fillHoldSharedPlace),
		regularChain(l.inet, "take_own_place", l.fragments.fillTakeOwnPlace),
		baseChain(l.inet, "reassembled", nftables.ChainHookPrerouting, priorityReassembled, l.fillReassembled))
}

// fillBoundFragments sees the IPv4 packets whose source address has been checked.
func (l *slots) fillBoundFragments(w chainWriter) {
	w.add("not a fragment", isIPv4, ipv4FlagAndOffset.is(0, 0), accept)
	w.add("", isIPv4, l.active.by(packetSource).lacks(), dropFor(DropFragmentLimit))
	if !l.Has(FeatureLimit) {
		w.add("", accept)
		return
	}
	for _, fitsAPlace := range []clause{ipv4Length.compare(expr.CmpOpGte, be16(smallestPlacedFragment)), isLastFragment} {
		w.add("", isIPv4, fitsAPlace, isUnmarked, jumpTo("place_fragment"))
	}
	w.add("", isIPv4, isJumbo, clause{jumboBytesExceeded}, dropFor(DropFragmentLimit))
	w.add("with no place", isIPv4, l.fragments.fragmentRates.meter(subjectsLooseFragments.within()), clause{podsLooseFragments.within()}, accept)
	w.add("", dropFor(DropFragmentLimit))
}

// fillPlaceFragment accepts a fragment whose datagram has a place or can take one, and otherwise returns.
func (f fragmentSets) fillPlaceFragment(w chainWriter) {
	w.add("", isIPv4, markWithID)
	w.add("", isIPv4, f.inSharedPlace.has(), clearMark, accept)
	for _, fitsOwnPlace := range []clause{ipv4Offset.compare(expr.CmpOpLt, be16(ownPlaceOffset/8)), isLastFragment} {
		w.add("", isIPv4, fitsOwnPlace, isNotJumbo, f.inOwnPlace.has(), clearMark, accept)
	}
	w.add("", isIPv4, isFirstFragment, f.datagramRates.meter(placedDatagrams.within()), jumpTo("take_place"))
	w.add("", clearMark)
}

func fillTakePlace(w chainWriter) {
	w.add("", jumpTo("take_shared_place"))
	w.add("could not be completed in the subject's own place", isUDP, udpLength.compare(expr.CmpOpGt, be16(ownPlaceUDPLength)), goBack)
	w.add("", isIPv4, isNotJumbo, goTo("take_own_place"))
}

func (f fragmentSets) fillTakeSharedPlace(w chainWriter) {
	f.returnIfHolding(w, sharedPlaceNumbers)
	for _, number := range sharedPlaceNumbers {
		w.add("", markWithPlace(number), f.sharedPlaces.lacks(), f.sharedPlaces.add(), jumpTo("hold_shared_place"))
	}
}

func (f fragmentSets) fillHoldSharedPlace(w chainWriter) {
	w.add("", isIPv4, f.holders.add(), f.inSharedPlace.add(), accept)
	w.add("the kernel could not add an element", isIPv4, f.holders.remove(), f.sharedPlaces.remove())
}

func (f fragmentSets) fillTakeOwnPlace(w chainWriter) {
	f.returnIfHolding(w, ownPlaceNumbers)
	for _, number := range ownPlaceNumbers {
		w.add("", isIPv4, markWithPlace(number), f.holders.add(), f.inOwnPlace.add(), accept)
	}
}

func (f fragmentSets) returnIfHolding(w chainWriter, numbers []byte) {
	for _, number := range numbers {
		w.add("", isIPv4, markWithPlace(number), f.holders.has(), goBack)
	}
}

// fillReassembled frees the place of a datagram that is complete. Removing an absent element does nothing.
func (l *slots) fillReassembled(w chainWriter) {
	f := l.fragments
	w.add("", isUnmarked, accept)
	w.add("frees its place", isIPv4, hasPlaceTag, f.holders.has(), f.inOwnPlace.remove(), f.inSharedPlace.remove(), f.holders.remove(), f.sharedPlaces.remove())
	w.add("", isIPv4, hasPlaceTag, l.routed.addresses.has(), clearMark)
}

// fillUnboundFragments sees all other fragments. Only those from outside the pod may be reassembled.
func (l *slots) fillUnboundFragments(w chainWriter) {
	if l.Scope == ScopePod {
		w.add("", l.fromSlotInterface(), dropFor(DropFragmentLimit))
		w.add("", l.routed.devices.has(), dropFor(DropFragmentLimit))
		for _, fromOutside := range l.fromPodInterface(l.uplinks) {
			w.add("", fromOutside, accept)
		}
	}
	w.add("", dropFor(DropFragmentLimit))
}
