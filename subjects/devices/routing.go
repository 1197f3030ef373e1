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
		if slices.ContainsFunc(routes[link.index], isDefault) {
			found.Uplinks = append(found.Uplinks, link.name)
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
		isPodInterface := slices.ContainsFunc(podInterfaces, func(pattern string) bool { return matches(pattern, link.name) })
		if isPodInterface || !canLeadToContainers(link) || slices.ContainsFunc(routes[link.index], isDefault) {
			continue
		}
		found.NestedDevices = append(found.NestedDevices, link.name)
		for _, net := range routes[link.index] {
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
func canLeadToContainers(link link) bool {
	return link.master == 0 && link.isEthernet && slices.Contains([]string{"bridge", "veth", "tun"}, link.kind)
}

func isDefault(net netip.Prefix) bool { return net.Bits() == 0 }

// matches takes a final * in the pattern as any suffix.
func matches(pattern, name string) bool {
	prefix, wildcard := strings.CutSuffix(pattern, "*")
	return name == pattern || wildcard && strings.HasPrefix(name, prefix)
}

// listRoutes returns the devices, and the destinations of the unicast routes through each, by its index.
func listRoutes() ([]link, map[int][]netip.Prefix, error) {
	links, err := listLinks()
	if err != nil {
		return nil, nil, err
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
