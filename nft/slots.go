package nft

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/google/nftables"
)

// slots is the profile in which sandboxes sit behind the pod, each at its own address.
type slots struct {
	*layout

	active, gateways, proxied *set
	intercepted               *set
	slotNets, uplinks         *set
	fragments                 fragmentSets
	routed                    ownership
	pinned                    macOwnership // only without the bridge table

	flows, dnsFlows, inactiveFlows, unboundFlows flowQuota

	bridgeFilter *bridgeFilter // nil without FeatureBridge
	arpFilter    *arpFilter    // nil without FeatureARP
}

func newSlots(shared *layout) *slots {
	l := &slots{layout: shared}
	l.inet.Name = TableName
	l.families, l.subjectKey = []*family{ipv4}, []field{flowSource} // slots have no IPv6
	l.declareVerdictSets(flowSource)

	l.active = l.declare(newSet(l.inet, "active", flowSource), "")
	l.gateways = l.declare(newSet(l.inet, "gateways", packetSource, packetDestination), "")
	l.proxied = l.declare(newSet(l.inet, "proxied", packetSource), "subjects whose TCP goes through the proxy")
	l.intercepted = l.declare(newSet(l.inet, "intercepted", packetSource), "subjects whose web ports go through the proxy")
	l.slotNets = l.declare(newRangeSet(l.inet, "slot_nets", packetSource), "")
	l.uplinks = l.declareUplinks(l.inet)

	l.flows = l.declareFlowQuota("flows", flowSource, l.MaxFlows)
	l.dnsFlows = l.declareFlowQuota("dns_flows", flowSource, 2*l.MaxFlows)
	l.activeQuotas = []flowQuota{l.flows, l.dnsFlows}
	l.inactiveFlows = l.declareFlowQuota("inactive_flows", flowSource, maxInactiveFlows)
	// An unbound sandbox can send from any free address, so its flows are counted by device.
	l.unboundFlows = l.declareFlowQuota("unbound_flows", inInterface, maxInactiveFlows)
	l.declareZones()
	l.declareFragmentSets()
	l.samples = l.declareDynamicSet(l.inet, "drop_samples", "", max(time.Minute, l.SampleRate.Period), flowSource)

	l.routed = l.declareOwnership(l.inet)
	if l.Has(FeatureBridge) {
		l.bridgeFilter = l.declareBridgeFilter()
	} else {
		l.pinned = l.declareMACOwnership(l.inet, packetSource)
	}
	if l.Has(FeatureARP) {
		l.arpFilter = l.declareARPFilter()
	}
	return l
}

// ownership records which device owns which address. A set belongs to one table,
// so each table needs its own copy.
type ownership struct{ addresses, devices, owners *set }

func (l *layout) declareOwnership(table *nftables.Table) ownership {
	return ownership{
		addresses: l.declare(newSet(table, "bound_addresses", packetSource), ""),
		devices:   l.declare(newSet(table, "bound_ports", inInterface), ""),
		owners:    l.declare(newSet(table, "owners", inInterface, packetSource), "which device owns which address"),
	}
}

func (o ownership) memberships(s Subject) []element {
	addr, device := s.Addr.AsSlice(), interfaceKey(s.Device)
	return []element{member(o.addresses, addr), member(o.devices, device), member(o.owners, device, addr)}
}

// macOwnership records which MAC owns which address. Without the bridge table no rule sees a
// frame's bridge port, so devices.Guard locks each bridge port to one MAC, and rules go by the MAC.
type macOwnership struct{ macs, owners *set }

func (l *layout) declareMACOwnership(table *nftables.Table, address field) macOwnership {
	return macOwnership{
		macs:   l.declare(newSet(table, "bound_macs", frameSource), ""),
		owners: l.declare(newSet(table, "senders", frameSource, address), "which MAC owns which address"),
	}
}

func (o macOwnership) memberships(s Subject) []element {
	if s.MAC == (MAC{}) {
		return nil
	}
	return []element{member(o.macs, s.MAC[:]), member(o.owners, s.MAC[:], s.Addr.AsSlice())}
}

// names flattens a UID the way OpenSandbox's scripts expect. Two UIDs may
// flatten alike. The later one then gets the suffix "-2", which cannot clash
// with another UID, as flattening removes hyphens.
func (l *slots) names(uid string, taken map[string]bool) (chain, setPrefix string) {
	base := "subj_s_" + strings.Map(func(r rune) rune {
		if 'a' <= r && r <= 'z' || '0' <= r && r <= '9' {
			return r
		}
		return '_'
	}, strings.ToLower(uid))
	name := base
	for n := 2; taken[name]; n++ {
		name = fmt.Sprintf("%s-%d", base, n)
	}
	return name, name + "_"
}

func (l *slots) memberships(s Subject, chain string) []element {
	addr := s.Addr.AsSlice()
	elements := append(l.routed.memberships(s), l.jump(chain, addr))
	if l.bridgeFilter != nil {
		elements = append(elements, l.bridgeFilter.memberships(s)...)
	} else {
		elements = append(elements, l.pinned.memberships(s)...)
	}
	if l.arpFilter != nil {
		elements = append(elements, l.arpFilter.memberships(s)...)
	}
	if s.Policy == nil {
		return elements
	}
	elements = append(elements, member(l.active, addr))
	if s.Gateway.Is4() {
		elements = append(elements, member(l.gateways, addr, s.Gateway.AsSlice()))
	}
	if s.Proxied {
		elements = append(elements, member(l.proxied, addr))
	} else if s.Intercepted {
		elements = append(elements, member(l.intercepted, addr))
	}
	return elements
}

func (l *slots) place(topology Topology) (elements []element, ranges []filledSet) {
	elements = deviceElements(l.uplinks, topology.Routing.Uplinks)
	if l.bridgeFilter != nil {
		elements = append(elements, deviceElements(l.bridgeFilter.portsInScope, topology.BridgePorts)...)
	}
	if l.arpFilter != nil {
		elements = append(elements, deviceElements(l.arpFilter.uplinks, topology.Routing.Uplinks)...)
	}
	return elements, slices.Concat(
		rangeSets{ipv4: l.slotNets}.holding(topology.Nets),
		l.placePodAddresses(topology.Routing),
		l.placeChainedProxy(topology.Routing),
	)
}

func (l *slots) fromActiveSubject() clause {
	return slices.Concat(isIPv4, l.active.by(packetSource).has())
}

func (l *slots) beforeOverlay(w chainWriter) {
	w.add("unknown, or not active", l.active.lacks(), dropFor(DropInactive))
	w.add("", l.slotNets.by(ipv4.destination).has(), dropFor(DropSibling))
	dropDNSBypass(w, nil)
	l.closeChainedProxy(w, nil)
}

func (l *slots) afterOverlay(chainWriter) {}
