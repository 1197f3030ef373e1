// Package devices reads the network devices, addresses and routes of the namespace. On a
// kernel without the bridge family of nftables, it also keeps sandboxes apart: see Guard.
package devices

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"

	"fastlet-egress/internal/policy"
)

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
	links, err := listLinks()
	if err != nil {
		return found, err
	}
	slots := map[int]bool{}
	for _, link := range links {
		if matches(slotInterface, link.name) {
			slots[link.index], found.HasSlotInterface = true, true
		}
	}
	for _, link := range links {
		if slots[link.master] {
			found.SlotPorts = append(found.SlotPorts, link.name)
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
