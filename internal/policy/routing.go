package policy

import (
	"net/netip"
	"slices"
)

// Routing is what the kernel's rules need to know of the namespace's addresses
// and routes. The lists are sorted.
type Routing struct {
	Addrs   []netip.Addr // the namespace's own, only on a kernel whose rules cannot look them up
	Uplinks []string     // the devices that carry a default route

	// In a sidecar: the devices that lead to nested containers, and the ranges routed to those devices.
	NestedDevices []string
	NestedNets    []netip.Prefix

	// ChainAddrs are the addresses of the chained proxy.
	ChainAddrs []netip.Addr
}

// Equal reports whether nothing has changed.
func (r Routing) Equal(other Routing) bool {
	return slices.Equal(r.Addrs, other.Addrs) && slices.Equal(r.Uplinks, other.Uplinks) &&
		slices.Equal(r.NestedDevices, other.NestedDevices) && slices.Equal(r.NestedNets, other.NestedNets) &&
		slices.Equal(r.ChainAddrs, other.ChainAddrs)
}
