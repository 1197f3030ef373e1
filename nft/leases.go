package nft

import (
	"encoding/binary"
	"fmt"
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
	block  policy.PortBlock // each size has a set of its own, because a rule masks the port to look it up
	family *family
}

var leaseSetNames = [...]string{
	policy.OpenAlways:        "leases_always",
	policy.OpenAll:           "leases",
	policy.OpenPort:          "leases_by_port",
	policy.DenyAddress:       "blocked",
	policy.OpenAlwaysTCP:     "leases_always_tcp",
	policy.OpenTCP:           "leases_tcp",
	policy.GraceAlways:       "reprieved_always",
	policy.GraceOnPort:       "reprieved_by_port",
	policy.GraceForOpenFlows: "reprieved",
}

func (l *layout) declareLeaseSets(f *family) {
	declare := func(in leaseSetKey, name string, port ...field) {
		key := slices.Concat(l.subjectKey, []field{f.destination}, port)
		l.leases[in] = l.declare(newSet(l.inet, name+f.suffix, key...), "")
		l.leases[in].HasTimeout = true
	}
	for i, name := range leaseSetNames {
		in := leaseSetKey{kind: policy.LeaseKind(i), family: f}
		if in.kind == policy.OpenAll && l.Scope == ScopeSidecar {
			name = "dyn_allow" // as in OpenSandbox's sidecar
		}
		if !in.kind.HasPort() {
			declare(in, name)
			continue
		}
		declare(in, name, flowPort)
		for in.block = policy.OnePort + 1; in.block <= policy.LargestPortBlock; in.block++ {
			firstOfBlock := flowPort.masked(be16(^uint16(in.block.Size() - 1)))
			declare(in, fmt.Sprintf("%s_block%d", name, in.block.Size()), firstOfBlock)
		}
	}
}

// leased matches a flow whose address has an element of a kind without ports.
func (l *layout) leased(kind policy.LeaseKind, f *family) clause {
	return l.leases[leaseSetKey{kind: kind, family: f}].has()
}

const graceComment = "an open flow that is about to be judged again"

// wasAdmitted matches a flow that has some generation, which is all that a grace element serves.
var wasAdmitted = flowMark.hasAny(generationMask)

// acceptFlowsInGrace lets the open flows to an address in allow.always go on until they are judged again.
// No rule of a subject can deny such a flow, so one rule in dispatch serves all subjects.
func (l *layout) acceptFlowsInGrace(w chainWriter) {
	for _, f := range l.families {
		w.add(graceComment, wasAdmitted, l.leased(policy.GraceAlways, f), accept)
	}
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

// write never needs to know whether an element has expired by now. Not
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
		l.deleteIfThere(b, s, elements)
	}
	fresh.each(b.addElements)
}

// leaseElement returns no set for a family that subjects cannot use.
func (l *layout) leaseElement(lease LeaseElement) (*set, []byte) {
	parts := l.keyOf(lease.Source, lease.Addr.AsSlice())
	if lease.Kind.HasPort() {
		parts = append(parts, be16(lease.Port))
	}
	return l.leases[leaseSetKey{lease.Kind, lease.Block, familyOf(lease.Addr)}], joinKey(parts...)
}

// parseLease is the reverse of leaseElement.
func (l *layout) parseLease(in leaseSetKey, key []byte) (lease LeaseElement) {
	size := in.family.destination.datatype.Bytes
	lease.Kind, lease.Block, lease.Held = in.kind, in.block, true
	lease.Source, key = l.cutSource(key)
	lease.Addr, _ = netip.AddrFromSlice(key[:size])
	if in.kind.HasPort() {
		lease.Port = binary.BigEndian.Uint16(key[size:])
	}
	return lease
}
