package subjects

import (
	"net/netip"
	"slices"

	"go4.org/netipx"

	"fastlet-egress/nft"
	"fastlet-egress/subjects/devices"
	"fastlet-egress/subjects/store"
)

// maxDeclaredNets bounds the slot ranges that we remember after their subjects have gone.
const maxDeclaredNets = MaxSubjects

// declareNet makes sure that a slot's range counts as slots. It still does after
// its subjects have gone: on routed veths, that is how we know an unbound sandbox.
func (r *Registry) declareNet(n store.Network) error {
	net := netOf(n)
	if slices.ContainsFunc(r.view().pod.SlotNets, func(known netip.Prefix) bool { return known.Bits() <= net.Bits() && known.Contains(net.Addr()) }) {
		return nil
	}
	return r.resurvey(n)
}

func netOf(n store.Network) netip.Prefix {
	if n.Net.Contains(n.Addr) {
		return n.Net.Masked()
	}
	return netip.PrefixFrom(n.Addr, n.Addr.BitLen())
}

func withNet(nets []netip.Prefix, n store.Network) []netip.Prefix {
	if !n.Addr.IsValid() || slices.Contains(nets, netOf(n)) {
		return nets
	}
	return append(nets, netOf(n))
}

// survey fills in what a view that is not yet published knows about the pod.
func (r *Registry) survey(v *view) error {
	found, err := devices.Look(r.cfg.SlotInterface)
	if err != nil {
		return err
	}
	var union netipx.IPSetBuilder
	for _, net := range slices.Concat(found.SlotNets, r.declaredNets) {
		union.AddPrefix(net)
	}
	for _, s := range v.byUID {
		union.AddPrefix(netOf(s.Network))
	}
	nets, err := union.IPSet()
	if err != nil {
		return err
	}
	pod := r.cfg.Pod
	pod.SlotNets = nets.Prefixes()
	pod.Addrs = slices.DeleteFunc(found.Addrs, func(addr netip.Addr) bool { return addr.Is6() && addr.IsLinkLocalUnicast() })
	if !slices.Equal(pod.SlotNets, v.pod.SlotNets) || !slices.Equal(pod.Addrs, v.pod.Addrs) {
		v.pod = &pod
	}
	v.trusted = append(r.trusted.list(), r.cfg.Resolvers...)
	if v.hasSlotInterface = found.HasSlotInterface; r.cfg.Scope == nft.ScopeNode {
		v.slotPorts = found.SlotPorts
	}
	return nil
}

// resurvey brings the view and the kernel up to date with the pod's addresses,
// and with the range of a slot that is about to be bound, if one is given.
func (r *Registry) resurvey(declared store.Network) error {
	return r.do(&job{operation: opApply, plan: func(v *view) (step, error) {
		r.declaredNets = withNet(r.declaredNets, declared)
		r.declaredNets = r.declaredNets[max(0, len(r.declaredNets)-maxDeclaredNets):]
		next := *v
		if err := r.survey(&next); err != nil {
			return step{}, err
		}
		s := step{update: func(v *view) { *v = next }}
		if !slices.Equal(next.pod.SlotNets, v.pod.SlotNets) || !slices.Equal(next.slotPorts, v.slotPorts) || !slices.Equal(next.trusted, v.trusted) {
			s.change.Topology = next.topology()
		}
		return s, nil
	}})
}
