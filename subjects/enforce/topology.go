package enforce

import (
	"errors"
	"net/netip"
	"slices"
	"sync"

	"go4.org/netipx"

	"fastlet-egress/nft"
	"fastlet-egress/subjects/devices"
	"fastlet-egress/subjects/state"
)

// maxTrusted leaves room for the addresses of a webhook behind a rotating name.
const maxTrusted = 128

// topology works out what a view says about the network around the subjects.
type topology struct {
	cfg           Config
	readNamespace func(slotInterface string) (devices.Topology, error)

	mu       sync.Mutex       // guards the lists below, each of which has its oldest item first
	slotNets []netip.Prefix   // that bindings have named
	trusted  []netip.AddrPort // that a sidecar's own sockets have asked for
}

// remember appends an item to one of the lists, and drops the oldest item if the list is full.
func remember[T comparable](t *topology, list *[]T, item T, limit int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !slices.Contains(*list, item) {
		*list = append((*list)[max(0, len(*list)+1-limit):], item)
	}
}

// AddSlotNet makes a range count as slots. It still counts after its subjects have
// gone, because on routed veths nothing else tells that an address is an unbound sandbox.
func (e *Enforcer) AddSlotNet(net netip.Prefix) error {
	covers := func(known netip.Prefix) bool { return known.Bits() <= net.Bits() && known.Contains(net.Addr()) }
	if slices.ContainsFunc(e.View().Pod.SlotNets, covers) {
		return nil
	}
	remember(e.topology, &e.topology.slotNets, net, state.MaxSubjects)
	return e.UpdateTopology()
}

// Trust lets the sockets that carry nft.OwnMark reach a destination that the
// settings name, even if the overlay denies it. It may be called before Adopt.
func (e *Enforcer) Trust(to netip.AddrPort) error {
	to = netip.AddrPortFrom(to.Addr().Unmap().WithZone(""), to.Port())
	if slices.Contains(e.View().Trusted, to) {
		return nil
	}
	remember(e.topology, &e.topology.trusted, to, maxTrusted)
	if errors.Is(e.Status().Reason, state.ErrStarting) {
		return nil // the closed table lets our own sockets out, and Adopt installs the list
	}
	return e.UpdateTopology()
}

// UpdateTopology brings the view and the kernel up to date with the namespace's devices and addresses.
func (e *Enforcer) UpdateTopology() error {
	return e.writer.queue.do(&job{operation: opApply, plan: func(v *state.View) (step, error) {
		next := v.Edit()
		if err := e.topology.readInto(next); err != nil {
			return step{}, err
		}
		s := step{editView: func(d state.Draft) { *d.View = *next.View }}
		if !slices.Equal(next.Pod.SlotNets, v.Pod.SlotNets) || !slices.Equal(next.BridgePorts, v.BridgePorts) ||
			!slices.Equal(next.Trusted, v.Trusted) || !next.Routing.Equal(v.Routing) {
			s.change.Topology = topologyOf(next.View)
		}
		return s, nil
	}})
}

func (t *topology) readInto(d state.Draft) error {
	found, err := t.readNamespace(t.cfg.SlotInterface)
	if err != nil {
		return err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	var union netipx.IPSetBuilder
	for _, net := range slices.Concat(found.SlotNets, t.slotNets) {
		union.AddPrefix(net)
	}
	for s := range d.Subjects() {
		union.AddPrefix(s.Network.SlotNet())
	}
	nets, err := union.IPSet()
	if err != nil {
		return err
	}
	pod := t.cfg.Pod
	pod.SlotNets, pod.ChainAddrs = nets.Prefixes(), found.Routing.ChainAddrs
	pod.Addrs = slices.DeleteFunc(found.Addrs, func(addr netip.Addr) bool { return addr.Is6() && addr.IsLinkLocalUnicast() })
	// Evaluators are compared by pointer, so an unchanged pod keeps its pointer.
	if !slices.Equal(pod.SlotNets, d.Pod.SlotNets) || !slices.Equal(pod.Addrs, d.Pod.Addrs) || !slices.Equal(pod.ChainAddrs, d.Pod.ChainAddrs) {
		d.Pod = &pod
	}
	d.Trusted, d.HasSlotInterface = slices.Concat(t.trusted, t.cfg.Resolvers), found.HasSlotInterface
	d.Routing = found.Routing
	if t.cfg.Scope == nft.ScopeNode {
		d.BridgePorts = found.SlotPorts
	}
	return nil
}
