package lint

import (
	"encoding/binary"
	"net/netip"
	"strings"

	"go4.org/netipx"

	"fastlet-egress/internal/policy"
	"fastlet-egress/overlay"
)

// A feed that denies this much of the public IPv4 addresses is probably broken. Lists of bogons stay far below it.
const alarmingPercent = 10

var (
	everyIPv4  = netipx.RangeOfPrefix(netip.MustParsePrefix("0.0.0.0/0"))
	publicIPv6 = netipx.RangeOfPrefix(netip.MustParsePrefix("2000::/3"))
	everyIPv6  = netipx.RangeOfPrefix(netip.MustParsePrefix("::/0"))
)

// adviseOnReach warns of feeds that block much of the internet. The parser has warned of a line that is a
// whole address family or top-level domain. This finds the same when it is spread over lines or feeds.
func (r *Result) adviseOnReach(deny *policy.List) {
	var feeds []policy.List
	warned := false
	for key, feed := range deny.Files() {
		if !isFeed(key) {
			continue
		}
		feeds = append(feeds, feed)
		percent := publicPercent(&feed)
		warned = warned || percent >= alarmingPercent
		if percent >= alarmingPercent && !hasLine(&feed, everyIPv4) {
			r.warn(key, 0, "its ranges block %d%% of all public IPv4 addresses, for every sandbox", percent)
		}
		if covers(&feed, publicIPv6) && !hasLine(&feed, everyIPv6) {
			r.warn(key, 0, "its ranges block all public IPv6 addresses, for every sandbox")
		}
		if registries := patternsOf(&feed, isUnderRegistry); len(registries) > 0 {
			r.warn(key, registries[0].Place.Number, "%s blocks every domain that is registered there, for every sandbox; the feed has %d such line(s)", registries[0].Target, len(registries))
		}
	}
	if !warned && len(feeds) > 1 {
		all := policy.JoinLists(feeds...)
		if percent := publicPercent(&all); percent >= alarmingPercent {
			r.warn("", 0, "together, the feeds block %d%% of all public IPv4 addresses, for every sandbox", percent)
		}
	}
}

func isFeed(key string) bool {
	return strings.HasPrefix(strings.TrimPrefix(key, policy.AuditPrefix), overlay.KeyDeny+".")
}

func isUnderRegistry(p policy.Pattern, _ policy.Place) bool {
	return p.Wildcard && strings.Contains(string(p.Name), ".") && p.Name.IsRegistry()
}

func hasLine(list *policy.List, line netipx.IPRange) bool {
	for addrs := range list.Overlapping(line) {
		return addrs == line
	}
	return false
}

func covers(list *policy.List, wanted netipx.IPRange) bool {
	for addrs := range list.Ranges() {
		if addrs.Contains(wanted.From()) {
			return addrs.Contains(wanted.To())
		}
	}
	return false
}

// publicPercent is how much of the public IPv4 addresses a list holds.
func publicPercent(list *policy.List) int64 {
	internal := policy.InternalRanges()
	public := func(addrs netipx.IPRange) int64 {
		size := sharedIPv4(addrs, everyIPv4)
		for _, other := range internal {
			size -= sharedIPv4(addrs, other)
		}
		return size
	}
	var held int64
	for addrs := range list.Ranges() {
		held += public(addrs)
	}
	return 100 * held / public(everyIPv4)
}

// sharedIPv4 counts the IPv4 addresses that are in both ranges.
func sharedIPv4(a, b netipx.IPRange) int64 {
	if !a.From().Is4() || !b.From().Is4() {
		return 0
	}
	number := func(addr netip.Addr) int64 {
		bytes := addr.As4()
		return int64(binary.BigEndian.Uint32(bytes[:]))
	}
	return max(0, min(number(a.To()), number(b.To()))-max(number(a.From()), number(b.From()))+1)
}
