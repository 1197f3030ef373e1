package nft

import (
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"fastlet-egress/internal/policy"
)

// SidecarTableName is the table of the sidecar profile, as OpenSandbox names it.
const SidecarTableName = "opensandbox"

// OwnMark is the socket mark that tells a sidecar's traffic from the workload's.
const OwnMark = 0x1

// OwnGeneration is the generation of the flows that no policy judges: those that a sidecar
// opens itself, and inbound ones to nested containers. No subject may have it.
const OwnGeneration Generation = 0xffff

// ownZone can be any zone that the pod does not use otherwise.
const ownZone = 0xe653

var (
	packetMark = metaField(expr.MetaKeyMARK, nftables.TypeMark)
	isOurs     = packetMark.is(native32(OwnMark)...)
	isNotOurs  = packetMark.isNot(native32(OwnMark)...)
	isOwnFlow  = flowGeneration.is(OwnGeneration.key()...)
	admitAsOwn = slices.Concat(setGeneration(OwnGeneration), accept)
)

// sidecar is the profile in which the namespace's own traffic is the one subject.
// That subject has no address, so its sets are keyed without one.
type sidecar struct {
	*layout
	proxied, intercepted *set
	trusted              map[*family]*set

	nestedDevices             *set
	nestedNets, nestedSources rangeSets
}

func newSidecar(l *layout) *sidecar {
	l.inet.Name, l.families = SidecarTableName, []*family{ipv4, ipv6}
	l.reasons = slices.DeleteFunc(l.reasons, func(reason DropReason) bool {
		return slices.Contains([]DropReason{DropIPv6, DropSibling, DropFlowLimit, DropFragmentLimit}, reason)
	})
	l.declareVerdictSets(ipVersion)
	p := &sidecar{layout: l, trusted: map[*family]*set{}}
	p.proxied = l.declare(newSet(l.inet, "proxied", ipVersion), "not empty while TCP goes through the proxy")
	p.intercepted = l.declare(newSet(l.inet, "intercepted", ipVersion), "not empty while the web ports go through the proxy")
	for _, f := range l.families {
		p.trusted[f] = l.declare(newSet(l.inet, "own_destinations"+f.suffix, f.destination, flowPort), "our resolvers, webhook and API server")
	}
	p.declareNestedSets()
	return p
}

func (p *sidecar) names(string, map[string]bool) (chain, setPrefix string) { return "subject", "" }

func (p *sidecar) memberships(s Subject, chain string) (elements []element) {
	for _, version := range []byte{unix.NFPROTO_IPV4, unix.NFPROTO_IPV6} {
		elements = append(elements, p.jump(chain, []byte{version}))
		if s.Proxied {
			elements = append(elements, member(p.proxied, []byte{version}))
		} else if s.Intercepted {
			elements = append(elements, member(p.intercepted, []byte{version}))
		}
	}
	return elements
}

func (p *sidecar) place(topology Topology) (elements []element, ranges []filledSet) {
	for _, to := range topology.Trusted {
		elements = append(elements, member(p.trusted[familyOf(to.Addr())], to.Addr().AsSlice(), be16(to.Port())))
	}
	return append(elements, deviceElements(p.nestedDevices, topology.Routing.NestedDevices)...), slices.Concat(
		p.placePodAddresses(topology.Routing),
		p.placeChainedProxy(topology.Routing),
		p.placeNestedNets(topology.Routing),
	)
}

func (p *sidecar) fromActiveSubject() clause { return nil }

func (p *sidecar) chains() []fixedChain {
	nat := baseChain(p.inet, "capture", nftables.ChainHookOutput, priorityCapture, p.fillCapture)
	nat.Type = nftables.ChainTypeNAT
	ownFlows := baseChain(p.inet, "own_flows", nftables.ChainHookOutput, *nftables.ChainPriorityRaw, fillOwnZone)
	if !p.Has(FeatureZones) {
		ownFlows = baseChain(p.inet, "own_flows", nftables.ChainHookOutput, priorityFilter-1, p.fillInheritedFlows)
	}
	chains := append(p.nestedChains(), ownFlows, nat,
		regularChain(p.inet, chainAdmit, func(w chainWriter) { w.add("", accept) }),
		baseChain(p.inet, "ingress", nftables.ChainHookInput, priorityFilter, p.fillIngress))
	if p.NamesOnly {
		return chains
	}
	egress := baseChain(p.inet, "egress", nftables.ChainHookOutput, priorityFilter, p.fillEgress)
	egress.Policy = new(nftables.ChainPolicyDrop) // holds even if someone flushes the rules
	return append(chains, egress)
}

// toExemptResolver lists the matches for a query that we leave to an exempt resolver.
func (p *sidecar) toExemptResolver() (matches []clause) {
	for _, addr := range p.ExemptResolvers {
		for _, transport := range tcpAndUDP {
			matches = append(matches, slices.Concat(sentTo(addr), transport, packetPort.is(be16(policy.PortDNS)...)))
		}
	}
	return matches
}

func sentTo(addr netip.Addr) clause {
	f := familyOf(addr)
	return slices.Concat(f.is, f.packetDestination.is(addr.AsSlice()...))
}

// fillOwnZone keeps our queries and relays apart from the workload's flows, which go from
// the same address to the same servers. A conntrack entry outlives its socket, and
// whoever had the source port next would inherit its redirect, or the lack of one.
func fillOwnZone(w chainWriter) {
	w.add("a conntrack zone of our own", isOurs, intoZone(ownZone))
}

// fillInheritedFlows stands in for fillOwnZone on a kernel without zones. It drops
// the packets that have inherited a conntrack entry from the other side.
func (p *sidecar) fillInheritedFlows(w chainWriter) {
	for _, ownPort := range p.ownPorts() {
		w.add("ours, in a flow of the workload's", isOurs, isOriginal, isRedirected, ownPort, dropFor(DropDNSBypass))
	}
	w.add("", isOurs, accept)
	for _, exempt := range p.toExemptResolver() {
		w.add("NAMESERVER_EXEMPT", exempt, accept)
	}
	w.add("the workload's, in a flow of ours", isOriginal, isOwnFlow, dropFor(DropDNSBypass))
	// Our flows to a resolver on loopback carry no generation, nor do any under NamesOnly.
	dropDNSBypass(w, slices.Concat(isOriginal, packetPort.isNot(be16(p.DNSPort)...)))
}

func (p *sidecar) fillCapture(w chainWriter) {
	w.add("our own", isOurs, accept)
	w.add("a reset or an ICMP error for a packet that we refused", isReply, accept)
	p.captureOutbound(w)
}

// captureOutbound redirects the queries and connections of the workload and of nested containers.
func (p *sidecar) captureOutbound(w chainWriter) {
	if !p.NamesOnly {
		for _, toAnotherHost := range p.toAnotherHost() {
			p.resetStrays(w, toAnotherHost)
		}
	}
	for _, exempt := range p.toExemptResolver() {
		w.add("NAMESERVER_EXEMPT", exempt, accept)
	}
	for _, transport := range tcpAndUDP {
		w.add("", transport, packetPort.is(be16(policy.PortDNS)...), redirectTo(p.DNSPort))
	}
	p.captureForProxy(w, p.proxied.has(), p.intercepted.has())
}

func (p *sidecar) acceptAdmitted(w chainWriter) {
	w.add("a flow that the current generation admitted", isOfAFlow, p.admitted.has(), accept)
	w.add("a flow that no policy judges", isOfAFlow, isOwnFlow, accept)
}

func acceptICMPErrors(w chainWriter) {
	w.add("", isRelated, isICMP, accept)
	w.add("", isRelated, isICMPv6, accept)
}

func (p *sidecar) fillEgress(w chainWriter) {
	p.atChainPort(w, isOurs, admitAsOwn)
	p.atChainPort(w, isNotOurs, dropFor(DropChainedProxy))
	p.acceptAdmitted(w)
	acceptICMPErrors(w)
	w.add("to whoever opened a connection to the pod", isReply, accept)
	w.add("neighbour discovery", isICMPv6, icmpv6Type.between([]byte{icmpv6ListenerQuery}, []byte{icmpv6Redirect}), accept)
	w.add("", isICMPv6, icmpv6Type.is(icmpv6ListenerReport), accept)
	// In IPv6, unlike IPv4, a process needs no capability to send from another host's address.
	w.add("would pass for an inbound flow, which may be answered", isNotOurs, p.forgesIPv6Source(), dropFor(DropSpoof))
	for _, toThePod := range p.toThePod() {
		w.add("the first packet of a relay", isFirstPacket, isRedirected, p.toProxyPort(), toThePod, goTo(chainDispatch))
		w.add("loopback, and what is redirected to us", toThePod, accept)
	}
	w.add("", outInterface.is(interfaceKey("lo")...), accept)
	p.dropInvalid(w)
	w.add("", startsWithoutSYN, dropFor(DropInvalid))
	for _, f := range p.families {
		for _, transport := range tcpAndUDP {
			w.add("", isOurs, transport, p.trusted[f].has(), admitAsOwn)
		}
	}
	p.judgeOutbound(w)
}

// judgeOutbound ends the chains of the packets that leave the pod.
func (p *sidecar) judgeOutbound(w chainWriter) {
	for _, exempt := range p.toExemptResolver() {
		w.add("NAMESERVER_EXEMPT", exempt, admitAsOwn)
	}
	w.add("the subject's chain would take it for a relay", p.toProxyPort(), isRedirected, p.proxied.has(), dropFor(DropInvalid))
	w.add("", goTo(chainDispatch))
}

// fillIngress accepts inbound connections. It judges the replies to the pod's own
// connections, so that a flow which is now forbidden stops in both directions.
func (p *sidecar) fillIngress(w chainWriter) {
	w.add("", fromLoopback, accept)
	if p.NamesOnly {
		p.guardListeners(w)
		return
	}
	p.dropForgedSources(w)
	p.atChainPort(w, p.fromNested(), dropFor(DropChainedProxy))
	p.acceptAdmitted(w)
	acceptICMPErrors(w)
	w.add("", isTCP, isInvalid, dropFor(DropInvalid))
	p.acceptRedirectedStrays(w)
	w.add("would turn a flow that we ended into an inbound one", startsWithoutSYN, dropFor(DropInvalid))
	p.guardListeners(w)
	w.add("", isReply, isOfAFlow, goTo(chainDispatch))
}

func (p *sidecar) beforeOverlay(w chainWriter) {
	dropDNSBypass(w, isNotOurs)
	p.closeChainedProxy(w, isNotOurs)
}

func (p *sidecar) afterOverlay(w chainWriter) {
	w.add("ours, which the operator's rules bind and the subject's do not", isOurs, admitAsOwn)
}
