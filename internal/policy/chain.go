package policy

import (
	"net"
	"net/netip"
	"strconv"
)

// ChainTarget says how an allowed relay gets to r.Peer. If it must go through the chained
// proxy, target is the host and port for CONNECT. Otherwise r.Peer is dialled directly.
//
// The chained proxy resolves a name by itself, so CONNECT has the relay's name only if
// the rules allow that name on that port. Otherwise it has the address that was judged.
func (e Evaluator) ChainTarget(r Relay) (target string, chained bool) {
	port := r.Destination.Port()
	if !e.Pod.Interception.Chained || !e.Pod.InterceptedPorts().Contains(port) || e.bypassesChain(r) {
		return "", false
	}
	// The name in a proxy request is not the peer's.
	if r.Name != "" && r.Preamble != ProxyRequest && e.Through(e.nameOnPort(r.Name, port), r.Via).Allowed {
		return net.JoinHostPort(string(r.Name), strconv.Itoa(int(port))), true
	}
	return netip.AddrPortFrom(r.Peer.Unmap().WithZone(""), port).String(), true
}

// bypassesChain counts a name only if Peer is one of its addresses, since a client can claim any name.
func (e Evaluator) bypassesChain(r Relay) bool {
	bypass := &e.Pod.Interception.ChainBypass
	_, byAddress := bypass.MatchAddr(r.Peer)
	_, byName := bypass.MatchName(r.Name)
	return byAddress || byName && r.ByName
}

// ChainBypassNames reports whether the name alone would send a relay past the chained
// proxy. The caller must then find out whether the relay's peer is an address of that name.
func (e Evaluator) ChainBypassNames(name Name) bool {
	_, listed := e.Pod.Interception.ChainBypass.MatchName(name)
	return listed && e.Pod.Interception.Chained
}
