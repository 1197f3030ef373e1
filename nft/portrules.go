package nft

import (
	"fmt"
	"slices"

	"github.com/google/nftables"
	"go4.org/netipx"

	"fastlet-egress/internal/policy"
)

// A policy can have thousands of rules with ports. A kernel rule for each would be slow, and an
// interval set for each would be large: on some kernels even a small one takes 18 KiB. So single
// hosts go into one hash set of address and port, and the other rules are grouped by their ports.

// maxHostPorts is the most ports that a host may have to go into the hash set, where each is an element.
const maxHostPorts = 16

// portGroup is the address ranges that have the same ports.
type portGroup struct {
	addrs []netipx.IPRange
	ports policy.Ports
}

// renderPorts gives a verdict to the TCP flows that match any of the rules.
func (l *layout) renderPorts(r *rendering, rules []policy.PortRule, verdict clause) {
	for _, f := range l.families {
		hosts, groups := groupPortRules(f, rules)
		if len(hosts) > 0 {
			own := newSet(l.inet, r.nextSetName("host_ports"), f.destination, flowPort)
			r.rule("", isTCP, r.ownSet(own, hostPortElements(hosts)).has(), verdict)
		}
		for _, group := range groups {
			portMatches := l.matchPorts(r, group.ports)
			for _, addrMatch := range l.matchGroup(r, f, group.addrs) {
				for _, portMatch := range portMatches {
					r.rule("", addrMatch, isTCP, portMatch, verdict)
				}
			}
		}
	}
}

func (r *rendering) nextSetName(kind string) string {
	return fmt.Sprintf("%s%s_%d", r.setPrefix, kind, len(r.sets))
}

// groupPortRules returns the family's rules for the hash set, if there are enough for one, and groups the rest.
func groupPortRules(f *family, rules []policy.PortRule) (hosts []policy.PortRule, groups []portGroup) {
	var others []policy.PortRule
	for _, rule := range rules {
		switch {
		case !f.holds(rule.Addrs.From()):
		case rule.Addrs.From() == rule.Addrs.To() && rule.Ports.Count() <= maxHostPorts:
			hosts = append(hosts, rule)
		default:
			others = append(others, rule)
		}
	}
	if len(hosts) <= maxInlineRanges {
		hosts, others = nil, slices.Concat(hosts, others)
	}

	byPorts := map[string]int{}
	for _, rule := range others {
		key := rule.Ports.String()
		at, found := byPorts[key]
		if !found {
			at, groups = len(groups), append(groups, portGroup{ports: rule.Ports})
			byPorts[key] = at
		}
		groups[at].addrs = append(groups[at].addrs, rule.Addrs)
	}
	for i := range groups {
		groups[i].addrs = mergeRanges(groups[i].addrs)
	}
	return hosts, groups
}

func hostPortElements(hosts []policy.PortRule) (elements []nftables.SetElement) {
	seen := map[string]bool{}
	for _, host := range hosts {
		for port := range host.Ports.Each {
			key := joinKey(host.Addrs.From().AsSlice(), be16(port))
			if !seen[string(key)] {
				seen[string(key)] = true
				elements = append(elements, nftables.SetElement{Key: key})
			}
		}
	}
	return elements
}

// matchGroup returns one clause for each rule that it takes to match the addresses.
func (l *layout) matchGroup(r *rendering, f *family, ranges []netipx.IPRange) (matches []clause) {
	if len(ranges) > maxInlineRanges {
		own := newRangeSet(l.inet, r.nextSetName("hosts"), f.destination)
		return []clause{r.ownSet(own, f.rangeElements(slices.Values(ranges))).has()}
	}
	for _, addrs := range ranges {
		matches = append(matches, f.goesTo(addrs))
	}
	return matches
}

// matchPorts is matchGroup for ports.
func (l *layout) matchPorts(r *rendering, ports policy.Ports) (matches []clause) {
	if len(ports) > maxInlineRanges {
		own := newRangeSet(l.inet, r.nextSetName("ports"), flowPort)
		return []clause{r.ownSet(own, portElements(ports)).has()}
	}
	for _, portRange := range ports {
		matches = append(matches, portIn(flowPort, portRange))
	}
	return matches
}
