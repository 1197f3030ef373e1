package devices

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"fastlet-egress/internal/policy"
)

// ReadUplinks lists the devices that carry a default route, in any routing table.
func ReadUplinks() (policy.Routing, error) {
	links, routes, err := listRoutes()
	var found policy.Routing
	for _, link := range links {
		if slices.ContainsFunc(routes[link.Attrs().Index], isDefault) {
			found.Uplinks = append(found.Uplinks, link.Attrs().Name)
		}
	}
	slices.Sort(found.Uplinks)
	return found, err
}

// ReadNested lists the devices behind which a pod runs containers or machines of its own: the
// bridges, veths and taps that carry no default route and match none of podInterfaces.
func ReadNested(podInterfaces []string) (policy.Routing, error) {
	links, routes, err := listRoutes()
	var found policy.Routing
	for _, link := range links {
		attrs := link.Attrs()
		isPodInterface := slices.ContainsFunc(podInterfaces, func(pattern string) bool { return matches(pattern, attrs.Name) })
		if isPodInterface || !canLeadToContainers(link) || slices.ContainsFunc(routes[attrs.Index], isDefault) {
			continue
		}
		found.NestedDevices = append(found.NestedDevices, attrs.Name)
		for _, net := range routes[attrs.Index] {
			if !net.Addr().Is6() || !net.Addr().IsLinkLocalUnicast() { // every device has that route
				found.NestedNets = append(found.NestedNets, net)
			}
		}
	}
	slices.Sort(found.NestedDevices)
	slices.SortFunc(found.NestedNets, netipx.ComparePrefix)
	return found, err
}

// canLeadToContainers leaves out bridge ports, which IP rules never see, and tunnels, which lead out of the pod.
func canLeadToContainers(link netlink.Link) bool {
	attrs := link.Attrs()
	return attrs.MasterIndex == 0 && attrs.EncapType == "ether" && slices.Contains([]string{"bridge", "veth", "tuntap"}, link.Type())
}

func isDefault(net netip.Prefix) bool { return net.Bits() == 0 }

// matches takes a final * in the pattern as any suffix.
func matches(pattern, name string) bool {
	prefix, wildcard := strings.CutSuffix(pattern, "*")
	return name == pattern || wildcard && strings.HasPrefix(name, prefix)
}

// listRoutes returns the devices, and the destinations of the unicast routes through each, by its index.
func listRoutes() ([]netlink.Link, map[int][]netip.Prefix, error) {
	links, err := retry(netlink.LinkList)
	if err != nil {
		return nil, nil, fmt.Errorf("listing devices: %w", err)
	}
	routes, err := retry(func() ([]netlink.Route, error) {
		return netlink.RouteListFiltered(netlink.FAMILY_ALL, &netlink.Route{Table: unix.RT_TABLE_UNSPEC}, netlink.RT_FILTER_TABLE)
	})
	if err != nil {
		return nil, nil, fmt.Errorf("listing routes: %w", err)
	}
	byDevice := map[int][]netip.Prefix{}
	for _, route := range routes {
		if route.Type != unix.RTN_UNICAST || route.Dst == nil {
			continue
		}
		net, ok := netipx.FromStdIPNet(route.Dst)
		if !ok || net.Addr().IsMulticast() {
			continue
		}
		byDevice[route.LinkIndex] = append(byDevice[route.LinkIndex], net)
		for _, hop := range route.MultiPath {
			byDevice[hop.LinkIndex] = append(byDevice[hop.LinkIndex], net)
		}
	}
	return links, byDevice, nil
}
