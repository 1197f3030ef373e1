package nft

import (
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"fastlet-egress/internal/policy"
)

var (
	loopbackNets = []netip.Prefix{netip.MustParsePrefix("127.0.0.0/8"), netip.MustParsePrefix("::1/128")}

	// unicastAddrs leaves out the addresses that stand for no host, or for several.
	unicastAddrs = map[*family]netipx.IPRange{
		ipv4: netipx.MustParseIPRange("1.0.0.0-223.255.255.255"),
		ipv6: netipx.MustParseIPRange("::2-feff:ffff:ffff:ffff:ffff:ffff:ffff:ffff"),
	}
)

// rangeSets is one interval set for each family.
type rangeSets map[*family]*set

func (l *layout) declareRangeSets(name, comment string) rangeSets {
	sets := rangeSets{}
	for _, f := range l.families {
		sets[f] = l.declare(newRangeSet(l.inet, name+f.suffix, f.packetDestination), comment)
	}
	return sets
}

func (sets rangeSets) holding(nets []netip.Prefix) (filled []filledSet) {
	var ranges []netipx.IPRange
	for _, net := range nets {
		ranges = append(ranges, netipx.RangeOfPrefix(net))
	}
	ranges = mergeRanges(ranges)
	for _, f := range []*family{ipv4, ipv6} {
		if s := sets[f]; s != nil {
			filled = append(filled, filledSet{s, f.rangeElements(slices.Values(ranges))})
		}
	}
	return filled
}

// declarePodAddresses declares the sets that stand in for routing lookups on a kernel without fib.
func (l *layout) declarePodAddresses() {
	if !l.Has(FeatureFIB) {
		l.podAddresses = l.declareRangeSets("pod_addresses", "")
	}
}

func (l *layout) placePodAddresses(routing policy.Routing) []filledSet {
	nets := slices.Clone(loopbackNets)
	for _, addr := range routing.Addrs {
		nets = append(nets, netip.PrefixFrom(addr, addr.BitLen()))
	}
	return l.podAddresses.holding(nets)
}

func destinationType(routeType uint32) clause {
	return clause{
		&expr.Fib{Register: scratch, FlagDADDR: true, ResultADDRTYPE: true},
		&expr.Cmp{Op: expr.CmpOpEq, Register: scratch, Data: native32(routeType)},
	}
}

// toThePod lists the matches for a packet to an address of the namespace. Any one is enough.
func (l *layout) toThePod() (matches []clause) {
	if l.Has(FeatureFIB) {
		return []clause{destinationType(unix.RTN_LOCAL)}
	}
	for _, f := range l.families {
		matches = append(matches, slices.Concat(f.is, l.podAddresses[f].has()))
	}
	return matches
}

// toAnotherHost lists the matches for a packet to a single host other than the pod.
func (l *layout) toAnotherHost() (matches []clause) {
	if l.Has(FeatureFIB) {
		return []clause{destinationType(unix.RTN_UNICAST)}
	}
	for _, f := range l.families {
		isUnicast := f.packetDestination.between(unicastAddrs[f].From().AsSlice(), unicastAddrs[f].To().AsSlice())
		matches = append(matches, slices.Concat(f.is, isUnicast, l.podAddresses[f].lacks()))
	}
	return matches
}

// forgesIPv6Source matches an IPv6 packet whose source is no address of the namespace.
func (l *layout) forgesIPv6Source() clause {
	if !l.Has(FeatureFIB) {
		return slices.Concat(isIPv6, l.podAddresses[ipv6].by(ipv6.packetSource).lacks())
	}
	return slices.Concat(isIPv6, clause{
		&expr.Fib{Register: scratch, FlagSADDR: true, ResultADDRTYPE: true},
		&expr.Cmp{Op: expr.CmpOpNeq, Register: scratch, Data: native32(unix.RTN_LOCAL)},
	})
}

// declareUplinks returns nil under ScopeNode, which leaves all but the slot interface alone.
func (l *layout) declareUplinks(table *nftables.Table) *set {
	if l.Scope == ScopeNode {
		return nil
	}
	return l.declare(newSet(table, "uplinks", inInterface), "the devices that carry a default route")
}

// fromPodInterface lists the matches for a packet from a device that is known not to be a slot.
func (l *layout) fromPodInterface(uplinks *set) []clause {
	matches := []clause{fromLoopback, uplinks.has()}
	for _, pattern := range l.PodInterfaces {
		matches = append(matches, inInterface.is(interfacePattern(pattern)...))
	}
	return matches
}

// deviceElements returns the elements that put devices in a set, which may be nil.
func deviceElements(s *set, names []string) (elements []element) {
	if s == nil {
		return nil
	}
	for _, name := range names {
		elements = append(elements, member(s, interfaceKey(name)))
	}
	return elements
}
