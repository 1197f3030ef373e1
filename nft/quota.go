package nft

import (
	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// The kernel's "ct count" keeps flows in a linked list, and walks the list in every
// clock tick in which a flow is added. With a whole quota in one list, the walk takes
// longer than the tick. So new flows go to several lists in turn, and each list has
// its part of the quota.
const (
	flowsPerList = 256
	maxLists     = 128

	// flowsPerTurn consecutive flows go to the same list, so that one walk serves them
	// all. Older kernels remove at most this many closed flows in a walk.
	flowsPerTurn = 8

	// maxQuotaKeys is maxLists for each address of a /20.
	maxQuotaKeys = maxLists << 12
)

// flowQuota limits the conntrack entries of each source.
type flowQuota struct {
	counts  *set
	perList uint32
}

func (l *layout) declareFlowQuota(name string, flows uint32) flowQuota {
	key, lists := []field{flowSource}, min(max(flows/flowsPerList, 1), maxLists)
	if lists > 1 {
		turn := field{nftables.TypeMark, func(register uint32) clause {
			return clause{&expr.Numgen{Register: register, Type: unix.NFT_NG_INCREMENTAL, Modulus: lists * flowsPerTurn}}
		}}
		key = append(key, turn.masked(native32(^uint32(flowsPerTurn-1))))
	}
	counts := l.declare(newSet(l.inet, name, key...), "each source's conntrack entries, dealt out over short lists")
	counts.Dynamic, counts.Size = true, maxQuotaKeys
	return flowQuota{counts, (flows + lists - 1) / lists}
}

// fill accepts, unless the packet would start a flow beyond its source's quota.
func (q flowQuota) fill(w chainWriter) {
	over := q.counts.meter(&expr.Connlimit{Count: q.perList, Flags: expr.NFT_CONNLIMIT_F_INV})
	w.add("", flowStatus.hasNone(statusConfirmed), over, dropFor(DropFlowLimit))
	w.add("", accept)
}
