package subjects

import (
	"maps"
	"net/netip"
	"slices"

	"fastlet-egress/internal/policy"
	"fastlet-egress/nft"
	"fastlet-egress/subjects/leases"
	"fastlet-egress/subjects/store"
)

// view is everything that the kernel enforces, at one instant. Once published it
// never changes, apart from the lease books.
type view struct {
	pod     *policy.Pod
	overlay *policy.Overlay
	byUID   map[string]*subject
	byAddr  map[netip.Addr]*subject

	slotPorts        []string
	hasSlotInterface bool
	trusted          []netip.AddrPort

	issued uint32 // the generations that this view knows of
}

// registration is the part of a subject that requests change. Whoever holds the
// subject's lock may rely on it staying as it is.
type registration struct {
	uid          string
	store.Record // with no Policy after a null binding

	mac         nft.MAC
	quarantined bool
	unreplayed  bool // adopted, and not yet confirmed by the Fastlet
}

// subject adds the part that belongs to the writer. It is zero unless the subject is active.
type subject struct {
	registration
	binding    uint64
	generation nft.Generation
	book       *leases.Book
}

func (s *registration) active() bool { return s.Ready && s.Policy != nil && !s.quarantined }

// isActive also takes nil, which is an absent subject.
func (s *subject) isActive() bool { return s != nil && s.active() }

func emptyView(pod policy.Pod) *view {
	return &view{pod: &pod, overlay: &policy.Overlay{}, byUID: map[string]*subject{}, byAddr: map[netip.Addr]*subject{}}
}

func (v *view) clone() *view {
	next := *v
	next.byUID, next.byAddr = maps.Clone(v.byUID), maps.Clone(v.byAddr)
	return &next
}

func (v *view) put(s *subject) { v.byUID[s.uid], v.byAddr[s.Network.Addr] = s, s }

func (v *view) remove(s *subject) {
	delete(v.byUID, s.uid)
	delete(v.byAddr, s.Network.Addr)
}

func (v *view) rules(p *policy.Policy) policy.Evaluator {
	return policy.Evaluator{Pod: v.pod, Overlay: v.overlay, Policy: p}
}

func (v *view) public(s *subject) policy.Subject {
	return policy.Subject{UID: s.uid, Addr: s.Network.Addr, Activation: s.binding, Rules: v.rules(s.Policy)}
}

// same finds the subject again, unless it has been closed since.
func (v *view) same(earlier policy.Subject) *subject {
	if s := v.byUID[earlier.UID]; s.isActive() && s.binding == earlier.Activation {
		return s
	}
	return nil
}

func (v *view) topology() *nft.Topology {
	return &nft.Topology{Nets: v.pod.SlotNets, BridgePorts: v.slotPorts, Trusted: v.trusted}
}

func (v *view) forKernel(s *subject) nft.Subject {
	k := nft.Subject{
		UID: s.uid, Addr: s.Network.Addr, Gateway: s.Network.Gateway, Device: s.Network.Port, MAC: s.mac,
		Fingerprint: stampOf(&s.registration, v.overlay).String(),
	}
	if s.active() {
		k.Policy, k.Proxied, k.Generation = s.Policy, v.rules(s.Policy).Proxied(), s.generation
	}
	return k
}

// whole is the view as a rebuild takes it.
func (v *view) whole() nft.Change {
	state := nft.Change{Topology: v.topology()}
	for _, s := range v.byUID {
		state.Put = append(state.Put, v.forKernel(s))
		if s.active() {
			state.Grant = append(state.Grant, s.leases(s.book.Held())...)
		}
	}
	return state
}

func (s *subject) leases(openings []leases.Element) []nft.LeaseElement {
	list := make([]nft.LeaseElement, len(openings))
	for i, t := range openings {
		list[i] = nft.LeaseElement{Source: s.Network.Addr, LeaseKey: t.LeaseKey, Until: t.Until, Held: t.Held}
	}
	return list
}

func (s *subject) leaseChange(edit leases.Edit) nft.Change {
	return nft.Change{Grant: s.leases(edit.Grant), Revoke: s.leases(edit.Revoke)}
}

func (v *view) inSlots(addr netip.Addr) bool {
	return slices.ContainsFunc(v.pod.SlotNets, func(net netip.Prefix) bool { return net.Contains(addr) })
}

// at returns the subject that sends from an address.
func (v *view) at(source netip.Addr) *subject {
	if v.pod.Sidecar {
		return v.byUID[PodUID]
	}
	return v.byAddr[source]
}
