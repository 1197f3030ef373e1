package nft

import (
	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// priorityBridgeFilter is ahead of br_netfilter (0), which hands frames to the IP hooks.
const priorityBridgeFilter = -200

var (
	frameDestination = headerField(expr.PayloadBaseLLHeader, 0, nftables.TypeEtherAddr)
	frameSource      = headerField(expr.PayloadBaseLLHeader, 6, nftables.TypeEtherAddr)
	frameType        = metaField(expr.MetaKeyPROTOCOL, nftables.TypeEtherType)
	arpSender        = headerField(expr.PayloadBaseNetworkHeader, 14, nftables.TypeIPAddr)

	carriesIPv4 = frameType.is(be16(unix.ETH_P_IP)...)
	carriesARP  = frameType.is(be16(unix.ETH_P_ARP)...)
)

// bridgeChains keep sandboxes apart. The IP hooks never see which bridge port a
// frame came from. With br_netfilter off, they do not see frames between bridge
// ports at all. This table holds no policy, only which device owns which address.
func (l *slots) bridgeChains() []fixedChain {
	hook := func(name string, hook *nftables.ChainHook, fill func(chainWriter)) fixedChain {
		return baseChain(l.bridge, name, hook, priorityBridgeFilter, func(w chainWriter) {
			// Matching on a device's bridge needs a further kernel module, so a set lists our bridge's ports.
			if l.Scope == ScopeNode && hook != nftables.ChainHookOutput {
				w.add("another bridge's", l.bridgePortsInScope.lacks(), accept)
			}
			fill(w)
		})
	}
	return []fixedChain{
		hook("prerouting", nftables.ChainHookPrerouting, l.fillBridgePrerouting),
		hook("input", nftables.ChainHookInput, func(w chainWriter) {
			// Frames to these addresses skip prerouting, yet teach the bridge their source and reach the pod.
			linkLocal := frameDestination.masked([]byte{0xff, 0xff, 0xff, 0xff, 0xff, 0xf0}).is(0x01, 0x80, 0xc2, 0, 0, 0)
			w.add("bridge management frames", linkLocal, dropFor(DropSpoof))
		}),
		hook("forward", nftables.ChainHookForward, func(w chainWriter) {
			w.add("", carriesARP, drop) // every ARP request is flooded, so these are not worth counting
			w.add("", dropFor(DropSibling))
		}),
		hook("output", nftables.ChainHookOutput, func(w chainWriter) {
			w.add("flooded, or misled by a forged MAC", carriesIPv4,
				l.bridged.owners.by(outInterface, packetDestination).lacks(), l.bridged.addresses.by(packetDestination).has(), drop)
		}),
	}
}

func (l *slots) fillBridgePrerouting(w chainWriter) {
	own := l.bridged
	w.add("all is as bound; the rest of this chain is for when it is not", carriesIPv4, l.senders.has(), accept)
	w.add("would take over a sibling's forwarding entry", l.macs.has(), l.macOwners.lacks(), dropFor(DropSpoof))
	w.add("", carriesIPv4, own.owners.has(), accept)
	w.add("", carriesARP, own.owners.by(inInterface, arpSender).has(), accept)
	w.add("", frameType.is(be16(unix.ETH_P_IPV6)...), dropFor(DropIPv6))
	w.add("a bound port sends another address", own.devices.has(), dropFor(DropSpoof))
	w.add("a sandbox that is not bound yet", carriesIPv4, own.addresses.lacks(), accept)
	w.add("", carriesARP, own.addresses.by(arpSender).lacks(), accept)
	w.add("", dropFor(DropSpoof))
}
