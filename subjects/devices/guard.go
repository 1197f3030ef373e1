package devices

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"fastlet-egress/internal/background"
)

// guardPeriod bounds how long a change that raises no event goes unnoticed, such as a new MAC in an unbound slot.
const guardPeriod = 5 * time.Second

// Slot is what a binding says of a sandbox's place on a bridge.
type Slot struct {
	Device string
	Addr   netip.Addr
	MAC    MAC // zero if unknown; the bridge port then passes nothing
}

// Guard keeps the sandboxes on a bridge apart without the bridge family of nftables. It
// isolates each bridge port, locks it to one MAC, and gives each bound address a permanent
// neighbour entry, which no ARP packet can change. The ruleset then ties addresses to MACs.
//
// The settings stay when the process ends, and a bridge port that is added then stays closed. The methods are safe for concurrent use.
type Guard struct {
	slotInterface string

	mu    sync.Mutex      // guards the fields below, and is held while the kernel is changed
	slots map[string]Slot // by UID; nil until Replace or Update says what is bound
	stale bool            // the last attempt failed
}

// NewGuard returns a guard for the slot interface, and for any other bridge that a slot is on.
func NewGuard(slotInterface string) *Guard { return &Guard{slotInterface: slotInterface} }

// Replace makes these the only bound slots.
func (g *Guard) Replace(slots map[string]Slot) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.slots = map[string]Slot{}
	maps.Copy(g.slots, slots)
	return g.apply(false)
}

// Update unbinds some slots and binds others.
func (g *Guard) Update(removed []string, put map[string]Slot) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.slots == nil {
		g.slots = map[string]Slot{}
	}
	changed := len(removed) > 0
	for _, uid := range removed {
		delete(g.slots, uid)
	}
	for uid, slot := range put {
		changed = changed || g.slots[uid] != slot
		g.slots[uid] = slot
	}
	if !changed && !g.stale {
		return nil
	}
	return g.apply(false)
}

// Refresh guards new bridge ports, and restores what others have undone.
func (g *Guard) Refresh() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.apply(true)
}

// Run calls Refresh whenever a device changes, and periodically, until ctx ends.
// It waits for the goroutines that it starts.
func (g *Guard) Run(ctx context.Context, failed func(error)) {
	refresh := func() {
		if err := g.Refresh(); err != nil {
			failed(err)
		}
	}
	background.Run(ctx,
		func(ctx context.Context) { WatchAll(ctx, func(Change) { refresh() }) },
		func(ctx context.Context) { background.Every(ctx, guardPeriod, refresh) })
}

// apply changes only what differs, since each change raises an event that leads here again.
// With followPeers, it also asks each unbound slot that has a MAC already whether that is still its MAC.
func (g *Guard) apply(followPeers bool) error {
	g.stale = true
	found, err := readBridges()
	if err != nil {
		return err
	}
	bound := map[string]Slot{}
	for _, slot := range g.slots {
		bound[slot.Device] = slot
	}
	bridges := found.named(g.slotInterface)
	for _, port := range found.ports {
		if _, isBound := bound[port.name]; isBound {
			bridges[port.bridge] = true
		}
	}

	var errs []error
	neighbours := map[neighbour]MAC{}
	for _, port := range found.ports {
		if !bridges[port.bridge] {
			continue
		}
		slot, isBound := bound[port.name]
		mac := slot.MAC
		if !isBound {
			// Before Replace, a bridge port that has a MAC may belong to a subject that is yet to be adopted.
			mac = found.unboundMAC(port, followPeers && g.slots != nil)
		} else if mac != (MAC{}) {
			neighbours[neighbour{port.bridge, slot.Addr}] = mac
		}
		if err := found.lock(port, mac); err != nil && stillAttached(port) {
			errs = append(errs, fmt.Errorf("guarding bridge port %s: %w", port.name, err))
		}
	}
	for bridge := range bridges {
		if err := found.closeNewPorts(bridge); err != nil {
			errs = append(errs, fmt.Errorf("keeping new ports of bridge %s closed: %w", found.links[bridge].name, err))
		}
	}
	if g.slots != nil {
		errs = append(errs, setNeighbours(bridges, neighbours))
	}
	err = errors.Join(errs...)
	g.stale = err != nil
	return err
}

func stillAttached(port bridgePort) bool {
	link, err := netlink.LinkByIndex(port.index)
	return !errors.As(err, new(netlink.LinkNotFoundError)) && (err != nil || link.Attrs().MasterIndex == port.bridge)
}

// Unguard undoes what a Guard has done to the namespace's bridges. It knows their ports
// by the guard's flags together with its kind of forwarding entry, and returns their names.
func Unguard() (ports []string, err error) {
	// Every start comes here, and seldom finds a guarded bridge port.
	all, err := listBridgePorts()
	if err != nil {
		return nil, err
	}
	vlans, err := listVLANs()
	if err != nil || !vlans.anyMarker() && !slices.ContainsFunc(all, func(port bridgePort) bool { return port.guarded }) {
		return nil, err
	}
	found, err := readBridges()
	if err != nil {
		return nil, err
	}
	var errs []error
	bridges := map[int]bool{}
	for _, port := range found.ports {
		if port.guarded && len(found.pinned[port.index]) > 0 {
			bridges[port.bridge] = true
		}
	}
	for index := range found.links {
		if bridges[index] || found.ownsVLANs(index) {
			errs = append(errs, found.reopenNewPorts(index))
		}
	}
	for _, port := range found.ports {
		if port.guarded && bridges[port.bridge] {
			ports = append(ports, port.name)
			port.removeSourceFilter()
			errs = append(errs, port.setGuarded(false), found.unpinAllBut(port, MAC{}))
		}
	}
	return ports, errors.Join(append(errs, setNeighbours(bridges, nil))...)
}

// bridgeState is the namespace's bridges at one moment.
type bridgeState struct {
	links map[int]link
	ports []bridgePort
	vlans vlans

	// These are by bridge port: its sticky forwarding entries outside any VLAN, and in slotVLAN.
	pinned, pinnedInVLAN map[int][]MAC

	// locked has each bridge port for which lock has succeeded, and its MAC.
	locked map[int]MAC

	// taken has the MACs that are pinned, and those of the bridges and bridge ports themselves.
	taken map[MAC]bool
}

func readBridges() (*bridgeState, error) {
	ports, err := listBridgePorts()
	if err != nil {
		return nil, err
	}
	s := &bridgeState{
		links: map[int]link{}, ports: ports, pinned: map[int][]MAC{}, pinnedInVLAN: map[int][]MAC{}, locked: map[int]MAC{}, taken: map[MAC]bool{},
	}
	links, err := listLinks()
	if err != nil {
		return nil, err
	}
	for _, link := range links {
		s.links[link.index] = link
	}
	if slices.ContainsFunc(links, func(l link) bool { return l.options.canFilterVLANs }) {
		if s.vlans, err = listVLANs(); err != nil {
			return nil, err
		}
	}
	if len(ports) == 0 {
		return s, nil
	}
	entries, err := retry(func() ([]netlink.Neigh, error) { return netlink.NeighList(0, unix.AF_BRIDGE) })
	if err != nil {
		return nil, fmt.Errorf("listing forwarding entries: %w", err)
	}
	for _, entry := range entries {
		if len(entry.HardwareAddr) != len(MAC{}) || entry.State&(netlink.NUD_NOARP|netlink.NUD_PERMANENT) == 0 {
			continue
		}
		mac := MAC(entry.HardwareAddr)
		s.taken[mac] = true
		switch {
		case entry.Flags&netlink.NTF_STICKY == 0:
		case entry.Vlan == 0:
			s.pinned[entry.LinkIndex] = append(s.pinned[entry.LinkIndex], mac)
		case entry.Vlan == slotVLAN:
			s.pinnedInVLAN[entry.LinkIndex] = append(s.pinnedInVLAN[entry.LinkIndex], mac)
		}
	}
	return s, nil
}

func (s *bridgeState) named(pattern string) map[int]bool {
	indexes := map[int]bool{}
	for index, link := range s.links {
		if matches(pattern, link.name) {
			indexes[index] = true
		}
	}
	return indexes
}

// unboundMAC returns the MAC to which a bridge port with no binding is to be locked.
func (s *bridgeState) unboundMAC(port bridgePort, followPeer bool) (mac MAC) {
	if pinned := s.pinned[port.index]; len(pinned) > 0 {
		mac = pinned[0]
	}
	if link, found := s.links[port.index]; found && (followPeer || mac == MAC{}) {
		if peer := (linkReader{}).peerMAC(link); len(peer) == len(mac) && !s.taken[MAC(peer)] {
			mac = MAC(peer)
		}
	}
	return mac
}

// lock lets a bridge port send from one MAC only, or from none if another device has that MAC.
func (s *bridgeState) lock(port bridgePort, mac MAC) error {
	isPinned := slices.Contains(s.pinned[port.index], mac)
	if !isPinned && s.taken[mac] {
		mac = MAC{}
	}
	needsPin := !isPinned && mac != MAC{}
	var errs []error
	if !port.canLock && (!port.guarded || !isPinned) {
		// The rest comes only after this, so that a failure is found and tried again the next time.
		if err := port.filterSource(mac); err != nil {
			return errors.Join(err, s.isolate(port), s.unpinAllBut(port, MAC{}))
		}
	}
	// A locked bridge port with no forwarding entry passes nothing, so the entry comes first.
	if needsPin {
		s.taken[mac] = true
		errs = append(errs, netlink.NeighSet(port.forwardingEntry(mac)))
	}
	errs = append(errs, s.unpinAllBut(port, mac), s.isolate(port))
	if err := errors.Join(errs...); err != nil {
		return err
	}
	s.locked[port.index] = mac
	return nil
}

func (s *bridgeState) isolate(port bridgePort) error {
	if port.guarded {
		return nil
	}
	return port.setGuarded(true)
}

func (s *bridgeState) unpinAllBut(port bridgePort, kept MAC) error {
	var errs []error
	for _, mac := range s.pinned[port.index] {
		if mac != kept {
			errs = append(errs, netlink.NeighDel(port.forwardingEntry(mac)))
		}
	}
	return errors.Join(errs...)
}

type neighbour struct {
	bridge int
	addr   netip.Addr
}

// entry has the flag "extern_learn", by which the next process knows the entry as ours.
func (n neighbour) entry(mac MAC) *netlink.Neigh {
	return &netlink.Neigh{LinkIndex: n.bridge, IP: n.addr.AsSlice(), HardwareAddr: mac[:], State: netlink.NUD_PERMANENT, Flags: netlink.NTF_EXT_LEARNED}
}

// setNeighbours makes the wanted entries our only ones on these bridges.
func setNeighbours(bridges map[int]bool, wanted map[neighbour]MAC) error {
	entries, err := retry(func() ([]netlink.Neigh, error) { return netlink.NeighList(0, unix.AF_INET) })
	if err != nil {
		return fmt.Errorf("listing neighbours: %w", err)
	}
	var errs []error
	missing := maps.Clone(wanted)
	for _, entry := range entries {
		addr, _ := netip.AddrFromSlice(entry.IP.To4())
		n := neighbour{entry.LinkIndex, addr}
		if !bridges[n.bridge] || entry.State != netlink.NUD_PERMANENT || entry.Flags&netlink.NTF_EXT_LEARNED == 0 {
			continue
		}
		if mac, isWanted := wanted[n]; !isWanted {
			errs = append(errs, netlink.NeighDel(n.entry(MAC{})))
		} else if slices.Equal(entry.HardwareAddr, mac[:]) {
			delete(missing, n)
		}
	}
	for n, mac := range missing {
		errs = append(errs, netlink.NeighSet(n.entry(mac)))
	}
	if err := errors.Join(errs...); err != nil {
		return fmt.Errorf("setting neighbour entries: %w", err)
	}
	return nil
}
