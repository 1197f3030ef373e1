package nft

import (
	"strings"

	"github.com/google/nftables"
)

// Zone is a conntrack zone that keeps a subject's flows apart from the entries that earlier
// tenants of its address have left, so that the subject need not wait until those are purged.
// Zero is the kernel's default zone, which serves a subject whose address has no such entries.
//
// A zone covers only a flow's original direction, so replies find their entry without a rule.
// If a new flow's replies would match an old entry, NAT gives the new flow another source port.
type Zone uint16

// The zones that subjects may have. Any other zone belongs to other software, and counts as zero.
const (
	FirstZone Zone = 0x4000
	LastZone  Zone = 0x7fff
)

func subjectZone(number uint64) Zone {
	if zone := Zone(number); FirstZone <= zone && zone <= LastZone {
		return zone
	}
	return 0
}

func (l *slots) declareZones() {
	if l.Has(FeatureZones) {
		l.zones = l.declare(newSet(l.inet, "zones", packetSource), "subjects that have a conntrack zone of their own")
		l.zones.IsMap, l.zones.DataType = true, nftables.TypeVerdict
	}
}

// enterZone has to come before conntrack does.
func (l *slots) enterZone(w chainWriter) {
	if l.zones != nil {
		w.add("", isIPv4, l.zones.follow())
	}
}

// dropEarlierTenantsReplies needs to look at replies only, because a subject's own packets never match an entry of another zone.
func (l *slots) dropEarlierTenantsReplies(w chainWriter) {
	if l.zones != nil {
		w.add("", isReply, l.zones.by(flowSource).follow())
	}
}

// zoneChain is the chain that the verdict map leads to. The zero value is that of a subject with no zone.
type zoneChain struct {
	name string
	zone Zone
}

func (l *layout) renderZone(r *rendering, s Subject) {
	if s.Zone == 0 {
		return
	}
	r.zone = zoneChain{"zone" + strings.TrimPrefix(r.chain, "subj"), s.Zone}
	jump := member(l.zones, s.Addr.AsSlice())
	jump.jump = r.zone.name
	r.elements = append(r.elements, jump)
}

// encode writes a chain that serves both hooks, because the first rule leaves a tracked packet alone.
func (c zoneChain) encode(b *batch, l *layout) {
	addChain(c.name).encode(b, l)
	w := b.rulesOf(l.inet, c.name)
	w.add("", intoZone(uint16(c.zone)))
	w.add("a flow of an earlier tenant", flowZone.isNot(native16(uint16(c.zone))...), dropFor(DropInactive))
}

// changeZone adds the operations that take a subject from one zone chain to another.
func (tx *transaction) changeZone(old, next zoneChain) {
	if old == next {
		return
	}
	if old.zone != 0 {
		tx.removals = append(tx.removals, flushChain(old.name))
	}
	if next.zone != 0 {
		tx.additions = append(tx.additions, next)
	} else {
		tx.removals = append(tx.removals, deleteChain(old.name))
	}
}

// resetQuotas is for a subject that starts in a zone of its own. The entries of
// earlier tenants would otherwise count against its quotas until they are purged.
type resetQuotas struct{ owner []byte }

func (op resetQuotas) encode(b *batch, l *layout) {
	for _, quota := range l.activeQuotas {
		quota.reset(b, l, op.owner)
	}
}
