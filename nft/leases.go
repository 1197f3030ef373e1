package nft

import (
	"encoding/binary"
	"net/netip"
	"slices"
	"time"

	"github.com/google/nftables"

	"fastlet-egress/internal/policy"
)

// shortestTimeout is safely more than one clock tick. The kernel rounds a
// timeout down to ticks, and a timeout of zero is permanent.
const shortestTimeout = 20 * time.Millisecond

type leaseSetKey struct {
	kind   policy.LeaseKind
	family *family
}

var leaseSetNames = [...]string{
	policy.OpenAlways:        "leases_always",
	policy.OpenAll:           "leases",
	policy.OpenPort:          "leases_by_port",
	policy.DenyAddress:       "blocked",
	policy.GraceAlways:       "reprieved_always",
	policy.GraceOnPort:       "reprieved_by_port",
	policy.GraceForOpenFlows: "reprieved",
}

func (l *layout) declareLeaseSets(f *family) {
	for i, name := range leaseSetNames {
		kind := policy.LeaseKind(i)
		if kind == policy.OpenAll && l.Scope == ScopeSidecar {
			name = "dyn_allow" // as in OpenSandbox's sidecar
		}
		key := append(slices.Clone(l.subjectKey), f.destination)
		if kind.HasPort() {
			key = append(key, flowPort)
		}
		s := l.declare(newSet(l.inet, name+f.suffix, key...), "")
		s.HasTimeout = true
		l.leases[leaseSetKey{kind, f}] = s
	}
}

// acceptFlowsInGrace lets the open flows to an address in allow.always go on until they are judged again.
// No rule of a subject can deny such a flow, so one rule in dispatch serves all subjects.
func (l *layout) acceptFlowsInGrace(w chainWriter) {
	for _, f := range l.families {
		w.add(graceComment, l.inGrace(policy.OpenAlways, f), accept)
	}
}

const graceComment = "an open flow that is about to be judged again"

// inGrace matches a flow that was admitted before, and has a grace element in place of a lease of this kind.
func (l *layout) inGrace(kind policy.LeaseKind, f *family) clause {
	return slices.Concat(flowMark.hasAny(generationMask), l.leases[leaseSetKey{kind.Grace(), f}].has())
}

type leaseEdits struct {
	dropAll       bool
	grant, revoke []LeaseElement
}

func (e *leaseEdits) add(c Change) {
	e.dropAll = e.dropAll || c.DropLeases
	e.grant = append(e.grant, c.Grant...)
	e.revoke = append(e.revoke, c.Revoke...)
}

// write never needs to know whether an element has expired by now. Deleting an
// absent element would fail the transaction, so the element is added first. Not
// every kernel refreshes a timeout when an element is added again, so a renewal is
// a deletion and an addition.
func (e *leaseEdits) write(b *batch, l *layout) {
	stale, fresh := elementsBySet{}, elementsBySet{}
	now := time.Now()
	collect := func(into elementsBySet, lease LeaseElement) {
		if s, key := l.leaseElement(lease); s != nil {
			into.add(s.Set, nftables.SetElement{Key: key, Timeout: max(lease.Until.Sub(now), shortestTimeout)})
		}
	}
	for _, lease := range e.revoke {
		collect(stale, lease)
	}
	for _, lease := range e.grant {
		if lease.Held {
			collect(stale, lease)
		}
		if lease.Until.After(now) { // or shortestTimeout would open it again
			collect(fresh, lease)
		}
	}
	if e.dropAll {
		clear(stale)
		for _, s := range l.leases {
			b.FlushSet(s.Set)
		}
	}
	for s, elements := range stale {
		for i := range elements {
			elements[i].Timeout = time.Hour // must not run out before the deletion, however large the batch
		}
		b.addElements(s, elements)
		b.deleteElements(s, elements)
	}
	fresh.each(b.addElements)
}

// leaseElement returns no set for a family that subjects cannot use.
func (l *layout) leaseElement(lease LeaseElement) (*set, []byte) {
	parts := l.keyOf(lease.Source, lease.Addr.AsSlice())
	if lease.Kind.HasPort() {
		parts = append(parts, be16(lease.Port))
	}
	return l.leases[leaseSetKey{lease.Kind, familyOf(lease.Addr)}], joinKey(parts...)
}

// parseLease is the reverse of leaseElement.
func (l *layout) parseLease(in leaseSetKey, key []byte) (lease LeaseElement) {
	size := in.family.destination.datatype.Bytes
	lease.Kind, lease.Held = in.kind, true
	lease.Source, key = l.cutSource(key)
	lease.Addr, _ = netip.AddrFromSlice(key[:size])
	if in.kind.HasPort() {
		lease.Port = binary.BigEndian.Uint16(key[size:])
	}
	return lease
}
