package nft

import (
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"fastlet-egress/internal/policy"
)

// This file has a sidecar's rules for containers that are nested in its pod. What they send
// out of the pod is the subject's traffic. Traffic among them or to the pod is not judged.

var (
	// A container sends from these before it has an address, and for neighbour discovery.
	addresslessNets = []netip.Prefix{
		netip.MustParsePrefix("0.0.0.0/32"), netip.MustParsePrefix("::/128"), netip.MustParsePrefix("fe80::/10"),
	}

	// hasListener matches if a socket of the pod would get the packet.
	hasListener = clause{
		&expr.Socket{Key: expr.SocketKeyTransparent, Register: scratch},
		&expr.Cmp{Op: expr.CmpOpEq, Register: scratch, Data: []byte{0}},
	}
)

func (p *sidecar) declareNestedSets() {
	p.nestedDevices = p.declare(newSet(p.inet, "nested_devices", inInterface), "the devices behind which the pod's own containers are")
	p.nestedNets = p.declareRangeSets("nested_nets", "")
	p.nestedSources = p.declareRangeSets("nested_sources", "")
}

func (p *sidecar) placeNestedNets(routing policy.Routing) []filledSet {
	sources := slices.Concat(routing.NestedNets, addresslessNets)
	return slices.Concat(p.nestedNets.holding(routing.NestedNets), p.nestedSources.holding(sources))
}

func (p *sidecar) fromNested() clause { return p.nestedDevices.has() }
func (p *sidecar) toNested() clause   { return p.nestedDevices.by(outInterface).has() }

func (p *sidecar) nestedChains() []fixedChain {
	nat := baseChain(p.inet, "capture_nested", nftables.ChainHookPrerouting, priorityCapture, p.fillCaptureNested)
	nat.Type = nftables.ChainTypeNAT
	if p.NamesOnly {
		return []fixedChain{nat}
	}
	forward := baseChain(p.inet, "forward", nftables.ChainHookForward, priorityFilter, p.fillForward)
	forward.Policy = new(nftables.ChainPolicyDrop) // holds even if someone flushes the rules
	return []fixedChain{nat, forward}
}

func (p *sidecar) fillCaptureNested(w chainWriter) {
	w.add("", p.nestedDevices.lacks(), accept)
	for _, toThePod := range p.toThePod() {
		// Podman runs a name server for its containers' names on the gateway's address. That
		// server's own queries come to us. If the pod has no such server, we answer.
		if p.Has(FeatureSocket) {
			w.add("", toThePod, hasListener, accept)
			for _, transport := range tcpAndUDP {
				w.add("", toThePod, transport, packetPort.is(be16(policy.PortDNS)...), redirectTo(p.DNSPort))
			}
		}
		w.add("", toThePod, accept)
	}
	for _, f := range p.families {
		w.add("to another container", f.is, p.nestedNets[f].has(), accept)
	}
	p.captureOutbound(w)
}

// A flow with a forged outside source would pass for an inbound one, and its replies could
// carry data to that source. So a container may reply to the outside only in a flow whose
// packets were seen to come from outside, which then has our own generation in its mark.
func (p *sidecar) fillForward(w chainWriter) {
	p.atChainPort(w, nil, dropFor(DropChainedProxy))
	p.acceptAdmitted(w)
	for _, toThePod := range p.toThePod() {
		w.add("bridged, but addressed to the pod", p.fromNested(), toThePod, dropFor(DropSpoof))
	}
	w.add("among containers", p.fromNested(), p.toNested(), accept)
	w.add("", p.fromNested(), isReply, flowGeneration.isNot(OwnGeneration.key()...), dropFor(DropSpoof))
	acceptICMPErrors(w)
	w.add("", p.toNested(), isInvalid, dropFor(DropInvalid))
	p.dropInvalid(w)
	w.add("", startsWithoutSYN, dropFor(DropInvalid))
	w.add("an inbound connection", p.toNested(), isOriginal, admitAsOwn)
	p.judgeOutbound(w)
}

// dropForgedSources keeps a container from posing as an outside host to the pod.
func (p *sidecar) dropForgedSources(w chainWriter) {
	dropManagementFrames(w, dropFor(DropSpoof))
	for _, f := range p.families {
		w.add("a container poses as an outside host", p.fromNested(), f.is, p.nestedSources[f].by(f.packetSource).lacks(), dropFor(DropSpoof))
	}
	w.add("would make its device an uplink", p.fromNested(), isICMPv6, icmpv6Type.is(icmpv6RouterAdvertisement), dropFor(DropSpoof))
}

// guardListeners lets only redirected flows reach the DNS server and the proxy. They listen
// on every address, because a container's flow is redirected to the address of its bridge.
func (p *sidecar) guardListeners(w chainWriter) {
	redirected := slices.Concat(p.fromNested(), isRedirected)
	for _, transport := range tcpAndUDP {
		w.add("", redirected, transport, packetPort.is(be16(p.DNSPort)...), accept)
	}
	if !p.NamesOnly {
		w.add("the first packet of a relay", redirected, isFirstPacket, p.toProxyPort(), goTo(chainDispatch))
		w.add("", redirected, p.toProxyPort(), accept)
	}
	if p.Has(FeatureReject) {
		for _, port := range []uint16{p.DNSPort, p.ProxyPort} {
			w.add("as if nothing listened", isTCP, packetPort.is(be16(port)...), sendReset)
		}
	}
	for _, ownPort := range p.ownPorts() {
		w.add("", ownPort, dropFor(DropPod))
	}
}
