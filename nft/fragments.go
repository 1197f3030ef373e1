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
//
// So each subject has two places for a datagram under reassembly. A datagram takes a place
// with its first fragment and frees it when it is complete, so a sender that completes its
// datagrams can send hundreds a second, and one that does not holds at most 155 KB a place.
// All other fragments, such as those out of order, are limited by rate as if none were completed.
const (
	priorityReassembled = -390 // just after reassembly

	// placeTimeout frees the place of a datagram that the kernel has given up.
	placeTimeout = 35 * time.Second

	// smallestPlacedFragment bounds the number of fragments in a place. The last one may be smaller.
	smallestPlacedFragment = 1000

	largestUsualPacket = 1500

	dynsetDelete = 2 // NFT_DYNSET_OP_DELETE
)

var (
	// The kernel collects a set's deleted elements only once a second, and those of one place
	// pile up in one hash chain meanwhile. At thousands a second, taking a place would begin to fail.
	placedDatagrams = bucket{Rate{500, time.Second}, 500}

	ownFragments    = bucket{Rate{1, time.Second}, 48}  // for each subject: at most 180 KB
	sharedFragments = bucket{Rate{5, time.Second}, 200} // for all subjects together: at most 800 KB

	// Fragments of jumbo frames would take several times as much, so they have a limit in bytes too.
	jumboBytesExceeded = &expr.Limit{Type: expr.LimitTypePktBytes, Over: true, Rate: 8 << 10, Unit: expr.LimitTimeSecond, Burst: 128 << 10}
)

var (
	ipv4Length        = headerField(expr.PayloadBaseNetworkHeader, 2, nftables.TypeInetService)
	ipv4ID            = headerField(expr.PayloadBaseNetworkHeader, 4, nftables.TypeInetService)
	ipv4Fragmentation = headerField(expr.PayloadBaseNetworkHeader, 6, nftables.TypeInetService)

	// nft cannot read back a rule that sets the mark from a field of two bytes.
	ipv4IDAsMark = headerField(expr.PayloadBaseNetworkHeader, 4, nftables.TypeMark).masked([]byte{0xff, 0xff, 0, 0})

	ipv4FlagAndOffset = ipv4Fragmentation.masked(be16(0x3fff))
	isFirstFragment   = ipv4Fragmentation.masked(be16(0x1fff)).is(0, 0)
	isLastFragment    = ipv4Fragmentation.masked(be16(0x2000)).is(0, 0)

	isIPv4Fragment = slices.Concat(isIPv4, ipv4FlagAndOffset.isNot(0, 0))
	isIPv6Fragment = slices.Concat(isIPv6, clause{
		&expr.Exthdr{DestRegister: scratch, Op: expr.ExthdrOpIpv6, Type: unix.IPPROTO_FRAGMENT, Len: 1, Flags: unix.NFT_EXTHDR_F_PRESENT},
		&expr.Cmp{Op: expr.CmpOpEq, Register: scratch, Data: []byte{1}},
	})

	// A placed fragment carries its IP ID in the first two bytes of its packet mark. The reassembled
	// packet inherits the mark, which tells it from a packet that merely has the same ID.
	setMark    = clause{&expr.Meta{Key: expr.MetaKeyMARK, Register: scratch, SourceRegister: true}}
	markWithID = slices.Concat(ipv4IDAsMark.load(scratch), setMark)
	clearMark  = slices.Concat(clause{&expr.Immediate{Register: scratch, Data: native32(0)}}, setMark)
	isUnmarked = packetMark.is(0, 0, 0, 0)
	hasIDMark  = slices.Concat(packetMark.isNot(0, 0, 0, 0), packetMark.masked([]byte{0, 0, 0xff, 0xff}).is(0, 0, 0, 0))
)

// fragmentSets exist only on a kernel that can limit rates.
type fragmentSets struct {
	places, datagrams            *set
	datagramRates, fragmentRates *set
}

func (l *slots) declareFragmentSets() {
	if !l.Has(FeatureLimit) {
		return
	}
	lowestBitOfID := packetMark.masked([]byte{0, 1, 0, 0})
	l.fragments = fragmentSets{
		places:        l.declareDynamicSet(l.inet, "reassembly_places", "those that are taken", placeTimeout, packetSource, lowestBitOfID),
		datagrams:     l.declareDynamicSet(l.inet, "reassembling", "the datagrams that have a place", placeTimeout, packetSource, packetDestination, protocol, packetMark),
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
		regularChain(l.inet, "place_fragment", l.fillPlaceFragment),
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
		w.add("", isIPv4, fitsAPlace, isUnmarked, ipv4ID.isNot(0, 0), jumpTo("place_fragment"))
	}
	w.add("", isIPv4, ipv4Length.compare(expr.CmpOpGt, be16(largestUsualPacket)), clause{jumboBytesExceeded}, dropFor(DropFragmentLimit))
	w.add("the subject's own quota", isIPv4, l.fragments.fragmentRates.meter(ownFragments.within()), accept)
	w.add("what all subjects may borrow", clause{sharedFragments.within()}, accept)
	w.add("", dropFor(DropFragmentLimit))
}

// fillPlaceFragment accepts a fragment whose datagram has a place or can take one, and otherwise returns.
func (l *slots) fillPlaceFragment(w chainWriter) {
	f := l.fragments
	hold := slices.Concat(f.places.write(unix.NFT_DYNSET_OP_UPDATE), f.datagrams.write(unix.NFT_DYNSET_OP_UPDATE))
	w.add("", isIPv4, markWithID)
	w.add("", isIPv4, f.datagrams.has(), hold, accept)
	w.add("", isIPv4, isFirstFragment, f.places.lacks(), f.datagramRates.meter(placedDatagrams.within()), hold, accept)
	w.add("", clearMark)
}

func (l *slots) fillReassembled(w chainWriter) {
	f := l.fragments
	w.add("", isUnmarked, accept)
	w.add("frees its place", isIPv4, f.datagrams.has(), f.datagrams.write(dynsetDelete), f.places.write(dynsetDelete))
	w.add("", isIPv4, hasIDMark, l.routed.addresses.has(), clearMark)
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
