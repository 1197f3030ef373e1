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

// OwnGeneration is the generation of the flows that a sidecar opens itself. No subject may have it.
const OwnGeneration Generation = 0xffff

// ownZone can be any zone that the pod does not use otherwise.
const ownZone = 0xe653

// ICMPv6 types 130 to 137 are multicast listener discovery and neighbour discovery.
const icmpv6ListenerQuery, icmpv6Redirect, icmpv6ListenerReport = 130, 137, 143

var (
	packetMark = metaField(expr.MetaKeyMARK, nftables.TypeMark)
	isOurs     = packetMark.is(native32(OwnMark)...)
	admitAsOwn = slices.Concat(setGeneration(OwnGeneration), accept)

	isICMPv6   = protocol.is(unix.IPPROTO_ICMPV6)
	icmpv6Type = headerField(expr.PayloadBaseTransportHeader, 0, nftables.TypeICMP6Type)

	// In IPv6, unlike IPv4, a process needs no capability to send from another host's address.
	fromAnotherHost = clause{
		&expr.Fib{Register: scratch, FlagSADDR: true, ResultADDRTYPE: true},
		&expr.Cmp{Op: expr.CmpOpNeq, Register: scratch, Data: native32(unix.RTN_LOCAL)},
	}
)

// sidecar is the profile in which the namespace's own traffic is the one subject.
// That subject has no address, so its sets are keyed without one.
type sidecar struct {
	*layout
	proxied *set
	trusted map[*family]*set
}

func newSidecar(l *layout) *sidecar {
	l.inet.Name, l.families = SidecarTableName, []*family{ipv4, ipv6}
	l.reasons = slices.DeleteFunc(l.reasons, func(reason DropReason) bool {
		return slices.Contains([]DropReason{DropIPv6, DropSibling, DropPod, DropFlowLimit}, reason)
	})
	l.declareVerdictSets(ipVersion)
	p := &sidecar{layout: l, trusted: map[*family]*set{}}
	p.proxied = l.declare(newSet(l.inet, "proxied", ipVersion), "not empty while TCP goes through the proxy")
	for _, f := range l.families {
		p.trusted[f] = l.declare(newSet(l.inet, "own_destinations"+f.suffix, f.destination, flowPort), "our resolvers, webhook and API server")
	}
	return p
}

func (p *sidecar) names(string, map[string]bool) (chain, setPrefix string) { return "subject", "" }

func (p *sidecar) memberships(s Subject, chain string) (elements []element) {
	for _, version := range []byte{unix.NFPROTO_IPV4, unix.NFPROTO_IPV6} {
		elements = append(elements, p.jump(chain, []byte{version}))
		if s.Proxied {
			elements = append(elements, member(p.proxied, []byte{version}))
		}
	}
	return elements
}

func (p *sidecar) place(topology Topology) (elements []element, write func(*batch)) {
	for _, to := range topology.Trusted {
		elements = append(elements, member(p.trusted[familyOf(to.Addr())], to.Addr().AsSlice(), be16(to.Port())))
	}
	return elements, func(*batch) {}
}

func (p *sidecar) chains() []fixedChain {
	nat := baseChain(p.inet, "capture", nftables.ChainHookOutput, priorityCapture, p.fillCapture)
	nat.Type = nftables.ChainTypeNAT
	zone := baseChain(p.inet, "own_flows", nftables.ChainHookOutput, *nftables.ChainPriorityRaw, fillOwnFlows)
	chains := []fixedChain{zone, nat, regularChain(p.inet, chainAdmit, func(w chainWriter) { w.add("", accept) })}
	if p.NamesOnly {
		return chains
	}
	egress := baseChain(p.inet, "egress", nftables.ChainHookOutput, priorityFilter, p.fillEgress)
	egress.Policy = new(nftables.ChainPolicyDrop) // holds even if someone flushes the rules
	return append(chains, egress, baseChain(p.inet, "ingress", nftables.ChainHookInput, priorityFilter, p.fillIngress))
}

// toExemptResolver lists the matches for a query that we leave to an exempt resolver.
func (p *sidecar) toExemptResolver() (ways []clause) {
	for _, addr := range p.ExemptResolvers {
		for _, transport := range tcpAndUDP {
			ways = append(ways, slices.Concat(sentTo(addr), transport, packetPort.is(be16(policy.PortDNS)...)))
		}
	}
	return ways
}

func sentTo(addr netip.Addr) clause {
	f := familyOf(addr)
	return slices.Concat(f.is, f.packetDestination.is(addr.AsSlice()...))
}

// fillOwnFlows keeps our queries and relays apart from the workload's flows, which go from
// the same address to the same servers. A conntrack entry outlives its socket, and
// whoever had the source port next would inherit its redirect, or the lack of one.
func fillOwnFlows(w chainWriter) {
	w.add("a conntrack zone of our own", isOurs, intoZone(ownZone))
}

func (p *sidecar) fillCapture(w chainWriter) {
	w.add("our own", isOurs, accept)
	for _, exempt := range p.toExemptResolver() {
		w.add("NAMESERVER_EXEMPT", exempt, accept)
	}
	for _, transport := range tcpAndUDP {
		w.add("", transport, packetPort.is(be16(policy.PortDNS)...), redirectTo(p.DNSPort))
	}
	w.add("", p.proxied.has(), isTCP, toAnotherHost, redirectTo(p.ProxyPort))
}

func (p *sidecar) acceptAdmitted(w chainWriter) {
	w.add("a flow that the current generation admitted", isOfAFlow, p.admitted.has(), accept)
	w.add("a flow of our own", isOfAFlow, flowGeneration.is(OwnGeneration.key()...), accept)
	w.add("", isRelated, isICMP, accept)
	w.add("", isRelated, isICMPv6, accept)
}

func (p *sidecar) fillEgress(w chainWriter) {
	p.acceptAdmitted(w)
	w.add("to whoever opened a connection to the pod", isReply, isOfAFlow, accept)
	w.add("neighbour discovery", isICMPv6, icmpv6Type.between([]byte{icmpv6ListenerQuery}, []byte{icmpv6Redirect}), accept)
	w.add("", isICMPv6, icmpv6Type.is(icmpv6ListenerReport), accept)
	w.add("would pass for an inbound flow, which may be answered", isIPv6, fromAnotherHost, dropFor(DropSpoof))
	w.add("the first packet of a relay", flowStatus.hasNone(statusConfirmed),
		isRedirected, isTCP, packetPort.is(be16(p.ProxyPort)...), goTo(chainDispatch))
	w.add("loopback, and what is redirected to us", toThePod, accept)
	w.add("", outInterface.is(interfaceKey("lo")...), accept)
	w.add("", isInvalid, dropFor(DropInvalid))
	w.add("", startsWithoutSYN, dropFor(DropInvalid))
	for _, f := range p.families {
		w.add("", isOurs, p.trusted[f].has(), admitAsOwn)
	}
	for _, exempt := range p.toExemptResolver() {
		w.add("NAMESERVER_EXEMPT", exempt, admitAsOwn)
	}
	w.add("", goTo(chainDispatch))
}

// fillIngress accepts inbound connections. It judges the replies to the pod's own
// connections, so that a flow which is now forbidden stops in both directions.
func (p *sidecar) fillIngress(w chainWriter) {
	w.add("", fromLoopback, accept)
	p.acceptAdmitted(w)
	w.add("", isTCP, isInvalid, dropFor(DropInvalid))
	w.add("would turn a flow that we ended into an inbound one", startsWithoutSYN, dropFor(DropInvalid))
	w.add("", isReply, isOfAFlow, goTo(chainDispatch))
}

func (p *sidecar) beforeOverlay(w chainWriter) {
	dropDNSBypass(w, packetMark.isNot(native32(OwnMark)...))
}

func (p *sidecar) afterOverlay(w chainWriter) {
	w.add("ours, which the operator's rules bind and the subject's do not", isOurs, admitAsOwn)
}
