package nft

import (
	"fmt"
	"math/bits"
	"slices"
	"time"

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

// maxInactiveFlows is the quota of a slot that is not active. Its only flows are
// DNS queries, each of which gets NXDOMAIN.
const maxInactiveFlows = 256

// flowQuota limits the conntrack entries of each owner.
type flowQuota struct {
	// exceeded matches the first packet of a flow that its owner has no room for.
	// It is nil if the kernel can neither count flows nor limit their rate.
	exceeded clause

	counts *set // nil unless the kernel counts flows
	lists  uint32
}

func nextTurn(turns uint32) field {
	return field{nftables.TypeMark, func(register uint32) clause {
		return clause{&expr.Numgen{Register: register, Type: unix.NFT_NG_INCREMENTAL, Modulus: turns}}
	}}
}

func (l *layout) declareFlowQuota(name string, owner field, flows uint32) flowQuota {
	switch {
	case l.Has(FeatureConnlimit):
		return l.declareFlowCount(name, owner, flows)
	case l.Has(FeatureLimit):
		// An unanswered UDP flow is tracked for 30 s, so at this rate such flows fill the quota once more.
		rate := bucket{Rate{2 * uint64(flows), time.Minute}, flows}
		rates := l.declareDynamicSet(l.inet, name, "the rate of each owner's new flows", time.Minute, owner)
		return flowQuota{exceeded: slices.Concat(isFirstPacket, rates.meter(rate.exceeded()))}
	}
	return flowQuota{}
}

func (l *layout) declareFlowCount(name string, owner field, flows uint32) flowQuota {
	key, lists := []field{owner}, uint32(1)
	if l.Has(FeatureNumgen) {
		// A power of two, because "nft -f" refuses a mask that is greater than numgen's modulus.
		lists = 1 << bits.Len32(min(flows/flowsPerList, maxLists)>>1)
	}
	if lists > 1 {
		turns := lists * flowsPerTurn
		key = append(key, nextTurn(turns).masked(native32(turns-flowsPerTurn)))
	}
	perList := (flows + lists - 1) / lists
	counts := l.declare(newSet(l.inet, name, key...), fmt.Sprintf("each owner's conntrack entries, at most %d x %d", lists, perList))
	counts.Dynamic, counts.Size = true, maxQuotaKeys
	l.flowCounts = append(l.flowCounts, counts)
	isFull := counts.meter(&expr.Connlimit{Count: perList, Flags: expr.NFT_CONNLIMIT_F_INV})
	return flowQuota{slices.Concat(isFirstPacket, isFull), counts, lists}
}

// reset makes the kernel forget the flows that it has counted for an owner.
func (q flowQuota) reset(b *batch, l *layout, owner []byte) {
	elements := make([]nftables.SetElement, q.lists)
	for list := range q.lists {
		elements[list].Key = owner
		if q.lists > 1 {
			elements[list].Key = slices.Concat(owner, native32(list*flowsPerTurn))
		}
	}
	if q.counts != nil {
		l.deleteIfThere(b, q.counts.Set, elements)
	}
}

// keepsCounts reports whether a set in the kernel counts flows as this layout does. A rebuild
// keeps such a set, or every sandbox would get a second quota on top of the flows that it has
// open. Each element holds a copy of the limit, which is why the comment has to match too.
func (l *layout) keepsCounts(table *nftables.Table, name, comment string) bool {
	return slices.ContainsFunc(l.flowCounts, func(s *set) bool { return s.Table == table && s.Name == name && s.Comment == comment })
}

// fill accepts a packet, unless it would start a flow beyond the quota.
func (q flowQuota) fill(w chainWriter) {
	if q.exceeded != nil {
		w.add("", q.exceeded, dropFor(DropFlowLimit))
	}
	w.add("", accept)
}
