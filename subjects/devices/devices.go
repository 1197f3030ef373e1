// Package devices reads the network devices, addresses and routes of the namespace. On a
// kernel without the bridge family of nftables, it also keeps sandboxes apart: see Guard.
package devices

import (
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"fastlet-egress/internal/policy"
)

// Device is one network device. The zero value is none.
type Device struct {
	Index int
	MAC   net.HardwareAddr

	// PeerMAC is the address of a veth's other end, if that end is in another namespace.
	PeerMAC net.HardwareAddr
}

// Find returns the device of that name, or the zero Device.
func Find(name string) (Device, error) {
	link, err := netlink.LinkByName(name)
	if errors.As(err, new(netlink.LinkNotFoundError)) {
		return Device{}, nil
	} else if err != nil {
		return Device{}, fmt.Errorf("looking up device %q: %w", name, err)
	}
	return Device{Index: link.Attrs().Index, MAC: link.Attrs().HardwareAddr, PeerMAC: peerMAC(link)}, nil
}

func peerMAC(link netlink.Link) net.HardwareAddr {
	attrs := link.Attrs()
	if link.Type() != "veth" || attrs.NetNsID < 0 {
		return nil
	}
	peer := nl.NewIfInfomsg(unix.AF_UNSPEC)
	peer.Index = int32(attrs.ParentIndex)
	request := nl.NewNetlinkRequest(unix.RTM_GETLINK, unix.NLM_F_ACK)
	request.AddData(peer)
	request.AddData(nl.NewRtAttr(unix.IFLA_TARGET_NETNSID, nl.Uint32Attr(uint32(attrs.NetNsID))))
	replies, err := request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWLINK)
	if err != nil || len(replies) != 1 {
		return nil
	}
	found, err := netlink.LinkDeserialize(nil, replies[0])
	if err != nil {
		return nil
	}
	return found.Attrs().HardwareAddr
}

// Topology is the namespace's addresses and its slot interface.
type Topology struct {
	Addrs []netip.Addr // every address of the namespace

	HasSlotInterface bool
	SlotNets         []netip.Prefix // the IPv4 subnets on the slot interface
	SlotPorts        []string       // the devices attached to it, if it is a bridge

	// Routing is left for the caller to fill in, from ReadUplinks or ReadNested.
	Routing policy.Routing
}

// ReadTopology lists the namespace's devices and addresses. A final * makes slotInterface a prefix.
func ReadTopology(slotInterface string) (found Topology, err error) {
	links, err := retry(netlink.LinkList)
	if err != nil {
		return found, fmt.Errorf("listing devices: %w", err)
	}
	slots := map[int]bool{}
	for _, link := range links {
		if matches(slotInterface, link.Attrs().Name) {
			slots[link.Attrs().Index], found.HasSlotInterface = true, true
		}
	}
	for _, link := range links {
		if slots[link.Attrs().MasterIndex] {
			found.SlotPorts = append(found.SlotPorts, link.Attrs().Name)
		}
	}

	addrs, err := retry(func() ([]netlink.Addr, error) { return netlink.AddrList(nil, netlink.FAMILY_ALL) })
	if err != nil {
		return found, fmt.Errorf("listing addresses: %w", err)
	}
	for _, addr := range addrs {
		if own, ok := netipx.FromStdIPNet(addr.IPNet); ok {
			found.Addrs = append(found.Addrs, own.Addr())
			if slots[addr.LinkIndex] && own.Addr().Is4() {
				found.SlotNets = append(found.SlotNets, own.Masked())
			}
		}
	}
	return found, nil
}

// retry repeats a listing that a change interrupted.
func retry[T any](list func() (T, error)) (result T, err error) {
	for range 10 {
		if result, err = list(); !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	return result, err
}
