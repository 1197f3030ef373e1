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
// memory is full the kernel drops everybody's fragments. A rule cannot tell which datagrams
// will be completed, so the quotas below assume that none is. A fragment takes up to 2.3 KB.
var (
	// ownFragments is guaranteed to each active subject, and holds at most 360 KB.
	ownFragments = bucket{Rate{2, time.Second}, 96}

	// sharedFragments is what all subjects together may borrow, and holds less than half of the memory.
	sharedFragments = bucket{Rate{14, time.Second}, 440}

	// Fragments of jumbo frames would take several times as much, so they have a limit in bytes too.
	jumboBytesExceeded = &expr.Limit{Type: expr.LimitTypePktBytes, Over: true, Rate: 16 << 10, Unit: expr.LimitTimeSecond, Burst: 256 << 10}
)

const largestUsualPacket = 1500

var (
	// The "more fragments" flag and the offset.
	ipv4Fragmentation = headerField(expr.PayloadBaseNetworkHeader, 6, nftables.TypeInetService).masked(be16(0x3fff))
	ipv4Length        = headerField(expr.PayloadBaseNetworkHeader, 2, nftables.TypeInetService)

	isIPv4Fragment = slices.Concat(isIPv4, ipv4Fragmentation.isNot(0, 0))
	isIPv6Fragment = slices.Concat(isIPv6, clause{
		&expr.Exthdr{DestRegister: scratch, Op: expr.ExthdrOpIpv6, Type: unix.IPPROTO_FRAGMENT, Len: 1, Flags: unix.NFT_EXTHDR_F_PRESENT},
		&expr.Cmp{Op: expr.CmpOpEq, Register: scratch, Data: []byte{1}},
	})
)

// fillBoundFragments sees the IPv4 packets whose source address has been checked.
func (l *slots) fillBoundFragments(w chainWriter) {
	w.add("not a fragment", isIPv4, ipv4Fragmentation.is(0, 0), accept)
	w.add("", isIPv4, l.active.by(packetSource).lacks(), dropFor(DropFragmentLimit))
	if !l.Has(FeatureLimit) {
		w.add("", accept)
		return
	}
	w.add("", isIPv4, ipv4Length.compare(expr.CmpOpGt, be16(largestUsualPacket)), clause{jumboBytesExceeded}, dropFor(DropFragmentLimit))
	w.add("the subject's own quota", isIPv4, l.fragmentRates.meter(ownFragments.within()), accept)
	w.add("what all subjects may borrow", clause{sharedFragments.within()}, accept)
	w.add("", dropFor(DropFragmentLimit))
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
