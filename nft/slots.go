package nft

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/google/nftables"
	"go4.org/netipx"
)

// slots is the profile in which sandboxes sit behind the pod, each at its own
// address. hooks.go and bridge.go have its chains.
type slots struct {
	*layout

	active, gateways, proxied *set
	slotNets                  *set
	flows, dnsFlows           flowQuota
	routed, bridged           ownership
	macs, macOwners, senders  *set
	bridgePortsInScope        *set
}

// ownership records which device owns which address. A set belongs to one table,
// so each table needs its own copy.
type ownership struct{ addresses, devices, owners *set }

func newSlots(shared *layout) *slots {
	l := &slots{layout: shared}
	l.inet.Name, l.bridge = TableName, &nftables.Table{Family: nftables.TableFamilyBridge, Name: TableName}
	l.families, l.subjectKey = []*family{ipv4}, []field{flowSource} // slots have no IPv6
	l.declareVerdictSets(flowSource)

	l.active = l.declare(newSet(l.inet, "active", flowSource), "")
	l.gateways = l.declare(newSet(l.inet, "gateways", packetSource, packetDestination), "")
	l.proxied = l.declare(newSet(l.inet, "proxied", packetSource), "subjects whose TCP goes through the proxy")
	l.slotNets = l.declare(newRangeSet(l.inet, "slot_nets", packetSource), "")

	l.flows, l.dnsFlows = l.declareFlowQuota("flows", l.MaxFlows), l.declareFlowQuota("dns_flows", 2*l.MaxFlows)
	l.samples = l.declare(newSet(l.inet, "drop_samples", flowSource), "")
	l.samples.Dynamic, l.samples.HasTimeout, l.samples.Timeout = true, true, max(time.Minute, l.SampleRate.Period)

	ownershipIn := func(table *nftables.Table) ownership {
		return ownership{
			addresses: l.declare(newSet(table, "bound_addresses", packetSource), ""),
			devices:   l.declare(newSet(table, "bound_ports", inInterface), ""),
			owners:    l.declare(newSet(table, "owners", inInterface, packetSource), "which port owns which address"),
		}
	}
	l.routed, l.bridged = ownershipIn(l.inet), ownershipIn(l.bridge)
	l.macs = l.declare(newSet(l.bridge, "bound_macs", frameSource), "")
	l.macOwners = l.declare(newSet(l.bridge, "mac_owners", inInterface, frameSource), "")
	l.senders = l.declare(newSet(l.bridge, "senders", inInterface, frameSource, packetSource), "")
	l.bridgePortsInScope = l.declare(newSet(l.bridge, "slot_ports", inInterface), "")
	return l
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
	addr, device := s.Addr.AsSlice(), interfaceKey(s.Device)
	elements := []element{l.jump(chain, addr)}
	for _, own := range []ownership{l.routed, l.bridged} {
		elements = append(elements, member(own.addresses, addr), member(own.devices, device), member(own.owners, device, addr))
	}
	if l.Scope == ScopeNode {
		elements = append(elements, member(l.bridgePortsInScope, device))
	}
	if s.MAC != (MAC{}) {
		elements = append(elements, member(l.macs, s.MAC[:]), member(l.macOwners, device, s.MAC[:]), member(l.senders, device, s.MAC[:], addr))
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
	}
	return elements
}

func (l *slots) place(topology Topology) (ports []element, write func(*batch)) {
	for _, port := range topology.BridgePorts {
		ports = append(ports, member(l.bridgePortsInScope, interfaceKey(port)))
	}
	var nets []netipx.IPRange
	for _, net := range topology.Nets {
		nets = append(nets, netipx.RangeOfPrefix(net))
	}
	return ports, func(b *batch) {
		b.FlushSet(l.slotNets.Set)
		b.addElements(l.slotNets.Set, ipv4.rangeElements(slices.Values(mergeRanges(nets))))
	}
}

func (l *slots) beforeOverlay(w chainWriter) {
	w.add("unknown, or not active", l.active.lacks(), dropFor(DropInactive))
	w.add("", l.slotNets.by(ipv4.destination).has(), dropFor(DropSibling))
	dropDNSBypass(w, nil)
}

func (l *slots) afterOverlay(chainWriter) {}
