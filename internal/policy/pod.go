package policy

import (
	"net/netip"
	"slices"
)

// Pod is what verdicts need to know about the pod that they are made in.
type Pod struct {
	// BlockDoH drops TCP 443 to DoHServers, or to everywhere if that list is empty.
	BlockDoH   bool
	DoHServers List

	// Proxy sends the TCP of every subject whose rules name a host through the proxy.
	Proxy bool

	// Sidecar makes the pod's own traffic the one subject. The workload then reaches
	// loopback and the pod's addresses directly, but the proxy never dials them for it.
	Sidecar bool

	// NamesOnly is the sidecar's MODE=dns: lookups are filtered, and packets are not.
	NamesOnly bool

	Resolvers []netip.Addr   // our upstream resolvers
	SlotNets  []netip.Prefix // the subnets of the sandboxes' addresses
	Addrs     []netip.Addr   // the pod's own addresses

	Interception Interception

	// ChainAddrs are the addresses of the chained proxy, which no subject may reach.
	ChainAddrs []netip.Addr

	// SearchDomains are those of the pod's resolv.conf, which its sandboxes inherit.
	SearchDomains []Name
}

func prefixes(texts ...string) []netip.Prefix {
	list := make([]netip.Prefix, len(texts))
	for i, text := range texts {
		list[i] = netip.MustParsePrefix(text)
	}
	return list
}

var (
	// Documentation and benchmark ranges are left out: they count as public.
	internalNets = prefixes(
		"0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16", "172.16.0.0/12",
		"192.168.0.0/16", "224.0.0.0/3", "::/127", "fc00::/7", "fe80::/10", "ff00::/8")
	selfNets  = prefixes("0.0.0.0/8", "127.0.0.0/8", "::/127")
	nat64Nets = prefixes("64:ff9b::/96", "64:ff9b:1::/48")
)

func anyContains(nets []netip.Prefix, addr netip.Addr) bool {
	return slices.ContainsFunc(nets, func(net netip.Prefix) bool { return net.Contains(addr) })
}

// EmbeddedIPv4 returns the IPv4 address behind an IPv4-mapped or NAT64 one, and any other address without its zone.
func EmbeddedIPv4(addr netip.Addr) netip.Addr {
	addr = addr.WithZone("")
	if anyContains(nat64Nets, addr) {
		bytes := addr.As16()
		return netip.AddrFrom4([4]byte(bytes[12:]))
	}
	return addr.Unmap()
}

// Internal reports whether addr is private, link-local or otherwise not public. An
// allowed name gives no lease for such an address, unless leasable.cidrs lists it.
func (p *Pod) Internal(addr netip.Addr) bool {
	addr = EmbeddedIPv4(addr)
	return anyContains(internalNets, addr) || anyContains(p.SlotNets, addr)
}

// Local reports whether addr leads to the pod itself or to one of its sandboxes.
func (p *Pod) Local(addr netip.Addr) bool {
	addr = EmbeddedIPv4(addr)
	return anyContains(selfNets, addr) || anyContains(p.SlotNets, addr) || slices.Contains(p.Addrs, addr)
}
