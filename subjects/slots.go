package subjects

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"go.uber.org/zap"
	"go4.org/netipx"

	"fastlet-egress/nft"
	"fastlet-egress/subjects/devices"
	"fastlet-egress/subjects/store"
)

const (
	// maxDeclaredNets bounds the slot ranges that we remember after their subjects have gone.
	maxDeclaredNets = MaxSubjects

	// deviceCheckPeriod is for the changes that raised no event that we could read.
	deviceCheckPeriod = 30 * time.Second
)

func identity(device devices.Device) store.Device {
	return store.Device{Index: device.Index, MAC: device.MAC.String()}
}

// attach notes which device a subject's port is now, if it is there yet.
func (r *Registry) attach(s *registration) error {
	device, err := devices.Find(s.Network.Port)
	s.Device, s.mac = identity(device), r.view().unclaimed(device, s)
	return err
}

// reattach reports whether a recorded subject's port is still the same device.
func (r *Registry) reattach(v *view, s *registration) bool {
	device, err := devices.Find(s.Network.Port)
	if err != nil || identity(device) != s.Device {
		r.Log.Info("subject s-"+s.uid+": not adopted: its device has gone or been replaced", zap.String("subject", s.uid), zap.Error(err))
		return false
	}
	s.mac = v.unclaimed(device, s)
	return true
}

// unclaimed returns the MAC behind a port, unless another port had it first.
func (v *view) unclaimed(device devices.Device, s *registration) (mac nft.MAC) {
	if len(device.PeerMAC) != len(mac) {
		return mac
	}
	for _, other := range v.byUID {
		if other.mac == nft.MAC(device.PeerMAC) && other.Network.Port != s.Network.Port {
			return mac
		}
	}
	return nft.MAC(device.PeerMAC)
}

func (r *Registry) watchDevices(ctx context.Context) {
	watched := make(chan struct{})
	go func() {
		defer close(watched)
		every(ctx, deviceCheckPeriod, func() { r.deviceChanged(ctx, devices.Change{}) })
	}()
	devices.Watch(ctx, func(change devices.Change) { r.deviceChanged(ctx, change) })
	<-watched
}

func (r *Registry) deviceChanged(ctx context.Context, change devices.Change) {
	anything := change == devices.Change{}
	for uid, s := range r.view().byUID {
		if !r.cfg.Pod.Sidecar && (anything || s.Network.Port == change.Name || s.Device.Index == change.Index) {
			r.report("cannot check a subject's device", r.with(ctx, uid, func(s *subject) error { return r.checkDevice(ctx, s) }))
		}
	}
	// In a pod only addresses matter to the survey, and those come as "anything".
	if anything || r.cfg.Scope == nft.ScopeNode {
		r.report("cannot survey the pod's network", r.resurvey(store.Network{}))
	}
}

// checkDevice closes a subject whose device has gone. Its REMOVE_BINDING may be
// lost, and the next sandbox may get the same device name and address.
func (r *Registry) checkDevice(ctx context.Context, s *subject) error {
	if s == nil {
		return nil
	}
	next := s.registration
	switch err := r.attach(&next); {
	case err != nil:
		return err
	case s.Device.Index != 0 && s.Device.Index != next.Device.Index:
		r.park(s, "its device "+s.Network.Port+" has gone")
		return nil
	case s.mac != nft.MAC{}:
		next.mac = s.mac // the sandbox can change its end, and must not claim a sibling's that way
	}
	if next == s.registration {
		return nil
	}
	_, err := r.change(ctx, s, next)
	return err
}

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
