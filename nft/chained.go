package nft

import (
	"net/netip"
	"slices"

	"fastlet-egress/internal/policy"
)

// This file has the rules that send only some ports to the proxy, and those that keep
// sandboxes from the chained proxy, which may let the pod's address go anywhere.

// captureForProxy redirects all TCP of the proxied subjects, and the intercepted ports of the
// intercepted ones. NAT sees only a flow's first packet, so flows that are open go on as they were.
func (l *layout) captureForProxy(w chainWriter, isProxied, isIntercepted clause) {
	// The subject comes last, because nft 1.1 cannot read back an address after "meta nfproto @set".
	for _, toAnotherHost := range l.toAnotherHost() {
		w.add("", isTCP, toAnotherHost, isProxied, redirectTo(l.ProxyPort))
		for _, ports := range policy.MergePorts(append(policy.PortsOf(policy.PortHTTP, policy.PortHTTPS), l.ExtraPorts...)...) {
			w.add("", isTCP, portIn(packetPort, ports), toAnotherHost, isIntercepted, redirectTo(l.ProxyPort))
		}
	}
}

func (l *layout) declareChainedProxy() {
	if l.ChainPort != 0 {
		l.chainedProxy = l.declareRangeSets("chained_proxy", "closed to sandboxes")
		l.reasons = append(l.reasons, DropChainedProxy)
	}
}

func (l *layout) placeChainedProxy(routing policy.Routing) []filledSet {
	var nets []netip.Prefix
	for _, addr := range routing.ChainAddrs {
		nets = append(nets, netip.PrefixFrom(addr, addr.BitLen()))
		if addr.IsLoopback() {
			nets = append(nets, loopbackNets...) // it may listen on all of them
		}
	}
	return l.chainedProxy.holding(nets)
}

// toChainedProxy lists the matches for a flow to an address of the chained proxy, if there is one.
func (l *layout) toChainedProxy() (matches []clause) {
	for _, f := range l.families {
		if addrs := l.chainedProxy[f]; addrs != nil {
			matches = append(matches, addrs.by(f.destination).has())
		}
	}
	return matches
}

// atChainPort applies a verdict to the flows to the chained proxy's own port. As the first rule
// of a chain, it also covers a proxy in the pod, and flows from before an address was known.
func (l *layout) atChainPort(w chainWriter, only, verdict clause) {
	for _, toProxy := range l.toChainedProxy() {
		w.add("the chained proxy", slices.Concat(isTCP, flowPort.is(be16(l.ChainPort)...), isOriginal), only, toProxy, verdict)
	}
}

// closeChainedProxy closes the other ports of its addresses too.
func (l *layout) closeChainedProxy(w chainWriter, only clause) {
	for _, toProxy := range l.toChainedProxy() {
		w.add("", only, toProxy, dropFor(DropChainedProxy))
	}
}
