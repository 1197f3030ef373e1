package nft

import (
	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// The kernel counts flows in a list, which it walks at every clock tick that
// sees a new one. With a whole share in one list, that takes longer than the
// tick. So new flows are dealt out over several, each with its part of the share.
const (
	flowsPerList = 256
	maxLists     = 128

	// flowsPerTurn go to a list in a row, and share a walk. It is as many closed
	// ones as older kernels remove in a walk, so they keep up too.
	flowsPerTurn = 8

	// maxShareKeys is maxLists for each address of a /20.
	maxShareKeys = maxLists << 12
)

// flowShare limits the conntrack entries of each source.
type flowShare struct {
	counts  *set
	perList uint32
}

func (l *layout) declareShare(name string, flows uint32) flowShare {
	key, lists := []field{flowSource}, min(max(flows/flowsPerList, 1), maxLists)
	if lists > 1 {
		turn := field{nftables.TypeMark, func(register uint32) clause {
			return clause{&expr.Numgen{Register: register, Type: unix.NFT_NG_INCREMENTAL, Modulus: lists * flowsPerTurn}}
		}}
		key = append(key, turn.masked(native32(^uint32(flowsPerTurn-1))))
	}
	counts := l.declare(newSet(l.inet, name, key...), "each source's conntrack entries, dealt out over short lists")
	counts.Dynamic, counts.Size = true, maxShareKeys
	return flowShare{counts, (flows + lists - 1) / lists}
}

// fill accepts, unless the packet would start a flow beyond its source's share.
func (s flowShare) fill(w chainWriter) {
	over := s.counts.meter(&expr.Connlimit{Count: s.perList, Flags: expr.NFT_CONNLIMIT_F_INV})
	w.add("", flowStatus.hasNone(statusConfirmed), over, dropFor(DropFlowLimit))
	w.add("", accept)
}
