package nft

import (
	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"fastlet-egress/internal/policy"
)

// priorityAntiSpoof is ahead of reassembly (-400) and conntrack (-200), so that a forged
// packet can neither use a sibling's quota of fragments nor touch the state of a real flow.
const priorityAntiSpoof = -450

// failsReversePath matches if no route leads back to the source through the device that the packet came in on.
var failsReversePath = clause{
	&expr.Fib{Register: scratch, FlagSADDR: true, FlagIIF: true, ResultOIF: true},
	&expr.Cmp{Op: expr.CmpOpEq, Register: scratch, Data: native32(0)},
}

// sourceChains check each packet's source address before conntrack sees the packet.
func (l *slots) sourceChains() []fixedChain {
	return append(l.fragmentChains(),
		baseChain(l.inet, "prerouting", nftables.ChainHookPrerouting, priorityAntiSpoof, l.fillAntiSpoof),
		regularChain(l.inet, "bound_source", l.fillBoundSource))
}

func (l *slots) fillAntiSpoof(w chainWriter) {
	if l.bridge == nil {
		dropManagementFrames(w, dropFor(DropSpoof))
	}
	if l.Scope == ScopeNode {
		w.add("", inInterface.isNot(interfacePattern(l.SlotInterface)...), accept)
	}
	l.enterZone(w)
	if l.Scope == ScopeNode {
		l.trackQueries(w)
	}
	w.add("", isIPv4, l.routed.addresses.has(), goTo("bound_source"))
	w.add("a bound device sends another address", isIPv4, l.routed.devices.has(), dropFor(DropSpoof))
	if l.bridge == nil {
		w.add("a bound MAC sends another address", isIPv4, fromABridge, isEthernet, l.pinned.macs.has(), dropFor(DropSpoof))
	}
	posesAsOutsider := failsReversePath
	if !l.Has(FeatureFIB) {
		posesAsOutsider = l.slotNets.lacks()
	}
	w.add("an unbound sandbox poses as an outside host", isIPv4, l.fromSlotInterface(), posesAsOutsider, dropFor(DropSpoof))
	w.add("", isIPv4Fragment, goTo("unbound_fragments"))
	w.add("", isIPv6Fragment, goTo("unbound_fragments"))
}

func (l *slots) fillBoundSource(w chainWriter) {
	checked := goTo("bound_fragments")
	if l.bridge != nil {
		w.add("the bridge table has checked the bridge port", fromABridge, checked)
	} else {
		w.add("the bridge port is locked to this MAC", isIPv4, fromABridge, isEthernet, l.pinned.owners.has(), checked)
	}
	w.add("", isIPv4, l.routed.owners.has(), checked)
	w.add("", dropFor(DropSpoof))
}

// trackQueries keeps NodeLocal DNSCache's NOTRACK rules from a sandbox's queries, which
// could not be redirected without a conntrack entry. NOTRACK leaves a packet alone
// if it has been given a zone, and zone 0 is the one that it would have anyway. A packet keeps its first zone.
func (l *slots) trackQueries(w chainWriter) {
	if !l.Has(FeatureZones) {
		return
	}
	for _, transport := range tcpAndUDP {
		w.add("tracked despite NOTRACK", isIPv4, transport, packetPort.is(be16(policy.PortDNS)...), intoZone(0))
	}
}

// dropManagementFrames is for the hooks of the IP and ARP layers. A bridge hands them
// such a frame as coming from the bridge port, without any of its own checks.
func dropManagementFrames(w chainWriter, verdict clause) {
	w.add("bridge management frames", isEthernet, isManagementFrame, verdict)
}
