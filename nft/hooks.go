package nft

import (
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"fastlet-egress/internal/policy"
)

const (
	// Ahead of the usual DNAT (-100), so that kube-proxy never claims a query to cluster DNS.
	priorityCapture = -110
	priorityFilter  = 0
)

// chains hook the traffic of sandboxes that sit behind the pod, on a bridge
// or on routed veths, and lead it to dispatch.
func (l *slots) chains() []fixedChain {
	forward := baseChain(l.inet, "forward", nftables.ChainHookForward, priorityFilter, l.fillForward)
	if l.Scope == ScopePod {
		forward.Policy = new(nftables.ChainPolicyDrop) // holds even if someone flushes the rules
	}
	nat := baseChain(l.inet, "prerouting_nat", nftables.ChainHookPrerouting, priorityCapture, func(w chainWriter) {
		for _, fromSlot := range l.fromSlot() {
			w.add("", fromSlot, goTo("capture"))
		}
	})
	nat.Type = nftables.ChainTypeNAT
	chains := l.sourceChains()
	if l.bridgeFilter != nil {
		chains = append(chains, l.bridgeFilter.chains()...)
	}
	if l.arpFilter != nil {
		chains = append(chains, l.arpFilter.chain())
	}
	return append(chains,
		nat,
		regularChain(l.inet, "capture", l.fillCapture),
		baseChain(l.inet, "input", nftables.ChainHookInput, priorityFilter, l.fillInput),
		regularChain(l.inet, "to_pod", l.fillToPod),
		regularChain(l.inet, "to_dns", l.fillToDNS),
		regularChain(l.inet, "inactive_to_dns", l.inactiveFlows.fill),
		regularChain(l.inet, "unbound_to_dns", l.unboundFlows.fill),
		forward,
		regularChain(l.inet, "icmp_error", l.fillICMPError),
		regularChain(l.inet, chainAdmit, l.flows.fill),
	)
}

// fromSlot lists the matches for a packet from a sandbox; any one is enough. Routed
// veths have no bridge, so they are known by the devices and ranges in the bindings.
func (l *slots) fromSlot() []clause {
	matches := []clause{l.fromSlotInterface()}
	if l.Scope == ScopePod {
		matches = append(matches, l.routed.devices.has(), slices.Concat(isIPv4, l.slotNets.has()))
	}
	return matches
}

func (l *slots) fromSlotInterface() clause {
	return inInterface.is(interfacePattern(l.SlotInterface)...)
}

// fillCapture redirects. It judges nothing: the input hook does, on the original destination.
func (l *slots) fillCapture(w chainWriter) {
	l.resetStrays(w, l.fromActiveSubject())
	for _, transport := range tcpAndUDP {
		w.add("", isIPv4, transport, packetPort.is(be16(policy.PortDNS)...), redirectTo(l.DNSPort))
	}
	l.captureForProxy(w, slices.Concat(isIPv4, l.proxied.has()), slices.Concat(isIPv4, l.intercepted.has()))
}

func (l *slots) fillInput(w chainWriter) {
	// Shortcuts for the busiest flows, all of which to_pod would accept too.
	open := flowState.hasAny(expr.CtStateBitESTABLISHED)
	highest := max(l.DNSPort, l.ProxyPort)
	for _, ports := range l.PodPorts {
		highest = max(highest, ports.High)
	}
	w.add("", isUDP, packetPort.is(be16(l.DNSPort)...), open, isRedirected, accept)
	w.add("", l.toProxyPort(), open, isRedirected, l.active.has(), accept)
	w.add("a connection that the pod opened", isIPv4, isTCP, packetPort.compare(expr.CmpOpGt, be16(highest)), isReply, open, accept)
	w.add("", fromLoopback, accept)
	for _, fromSlot := range l.fromSlot() {
		w.add("", fromSlot, goTo("to_pod"))
	}
	for _, ownPort := range l.ownPorts() {
		w.add("for redirected flows only", ownPort, isOriginal, dropFor(DropPod))
	}
	if l.Scope == ScopePod {
		l.closeToUnknownDevices(w)
	}
}

// closeToUnknownDevices is for the slots that nothing tells from other devices: routed
// veths that are not bound yet. Connections that the pod opens through one still work.
func (l *slots) closeToUnknownDevices(w chainWriter) {
	for _, fromOutside := range l.fromPodInterface(l.uplinks) {
		w.add("", fromOutside, accept)
	}
	w.add("", flowState.hasAny(expr.CtStateBitESTABLISHED|expr.CtStateBitRELATED), accept)
	w.add("neighbour discovery", isICMPv6, icmpv6Type.between([]byte{icmpv6NeighbourSolicitation}, []byte{icmpv6NeighbourAdvertisement}), accept)
	w.add("", isIPv6, dropFor(DropIPv6))
	w.add("from an unknown device; see POD_INTERFACES", dropFor(DropPod))
}

func (l *slots) fillToDNS(w chainWriter) {
	w.add("", l.routed.addresses.by(flowSource).lacks(), goTo("unbound_to_dns"))
	w.add("", l.active.lacks(), goTo("inactive_to_dns"))
	l.dnsFlows.fill(w)
}

func (l *slots) fillToPod(w chainWriter) {
	w.add("", isIPv6, dropFor(DropIPv6))
	l.dropInvalid(w)
	l.atChainPort(w, nil, dropFor(DropChainedProxy))
	w.add("", isRelated, isICMP, accept)
	for _, transport := range tcpAndUDP {
		w.add("every source may ask; the proxy knows who is active",
			isRedirected, transport, packetPort.is(be16(l.DNSPort)...), flowPort.is(be16(policy.PortDNS)...), goTo("to_dns"))
	}

	// These rules come before the one that accepts replies. After we delete a flow's
	// conntrack entry, the next packet may come from the pod's side. Conntrack then
	// takes the pod for the flow's opener, and the sandbox's packets for replies.
	toProxy := slices.Concat(l.toProxyPort(), isRedirected)
	isActive := l.active.has()
	w.add("an open relay", toProxy, flowStatus.hasAny(statusConfirmed), isActive, accept)
	l.acceptRedirectedStrays(w)
	w.add("", startsWithoutSYN, dropFor(DropInvalid))
	w.add("", toProxy, goTo(chainDispatch))
	for _, ownPort := range l.ownPorts() {
		w.add("", ownPort, dropFor(DropPod))
	}
	for _, ports := range l.PodPorts {
		for _, transport := range tcpAndUDP {
			w.add("", transport, portIn(packetPort, ports), isActive, goTo(chainAdmit))
		}
		w.add("", isTCP, portIn(packetPort, ports), dropFor(DropPod))
	}

	w.add("a connection that the pod opened", isReply, accept)
	w.add("", isIPv4, isPing, l.gateways.has(), goTo(chainAdmit))
	w.add("", dropFor(DropPod))
}

func (l *slots) fillForward(w chainWriter) {
	slot := interfacePattern(l.SlotInterface)
	if l.Scope == ScopeNode {
		w.add("", inInterface.isNot(slot...), outInterface.isNot(slot...), accept)
	}
	l.atChainPort(w, nil, dropFor(DropChainedProxy))
	w.add("a flow that the current generation admitted", isOfAFlow, l.admitted.has(), accept)
	l.dropEarlierTenantsReplies(w)
	w.add("", isIPv6, dropFor(DropIPv6))
	l.dropInvalid(w)
	w.add("", isRelated, isICMP, goTo("icmp_error"))
	w.add("", startsWithoutSYN, dropFor(DropInvalid))
	w.add("no new flow towards a slot", isOriginal, outInterface.is(slot...), dropFor(DropSibling))
	w.add("", isOriginal, l.routed.devices.by(outInterface).has(), dropFor(DropSibling))
	w.add("the subject's chain would take it for a relay", l.toProxyPort(), isRedirected, l.proxied.by(flowSource).has(), dropFor(DropInvalid))
	w.add("", goTo(chainDispatch))
}

// fillICMPError keeps a sandbox from sending data out inside an ICMP error about
// another sandbox's flow.
func (l *slots) fillICMPError(w chainWriter) {
	w.add("", isIPv4, l.admitted.by(packetSource, flowGeneration).has(), accept)
	for _, fromSlot := range l.fromSlot() {
		w.add("", fromSlot, dropFor(DropInvalid))
	}
	w.add("", isReply, accept)
	w.add("", dropFor(DropInvalid))
}
