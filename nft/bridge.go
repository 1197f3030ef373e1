package nft

import (
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// priorityBridgeFilter is ahead of br_netfilter (0), which hands frames to the IP hooks.
const priorityBridgeFilter = -200

// Each source MAC takes an entry in the bridge's forwarding table, and each source address can
// take one in the node's neighbour table. A slot needs one of each, whatever its binding says.
var newSourceRate = bucket{Rate{30, time.Minute}, 32}

// sourceMemory is how long a bridge keeps a forwarding entry by default.
const sourceMemory = 5 * time.Minute

var (
	frameDestination = headerField(expr.PayloadBaseLLHeader, 0, nftables.TypeEtherAddr)
	frameSource      = headerField(expr.PayloadBaseLLHeader, 6, nftables.TypeEtherAddr)
	frameType        = metaField(expr.MetaKeyPROTOCOL, nftables.TypeEtherType)

	carriesIPv4 = frameType.is(be16(unix.ETH_P_IP)...)
	carriesARP  = frameType.is(be16(unix.ETH_P_ARP)...)

	// Outside the bridge family, a rule must match isEthernet before it reads a frame's addresses.
	isEthernet = metaField(expr.MetaKeyIIFTYPE, nftables.TypeInetService).is(native16(unix.ARPHRD_ETHER)...)

	// Frames to these addresses skip a bridge's prerouting hook, yet teach it their source and reach the pod.
	isManagementFrame = frameDestination.masked([]byte{0xff, 0xff, 0xff, 0xff, 0xff, 0xf0}).is(0x01, 0x80, 0xc2, 0, 0, 0)
)

// bridgeFilter is the table that keeps sandboxes apart. The IP hooks never see which
// bridge port a frame came from. With br_netfilter off, they do not see frames between
// bridge ports at all. This table holds no policy, only which device owns which address.
type bridgeFilter struct {
	*layout
	own                      ownership
	macs, macOwners, senders *set
	portsInScope             *set

	// The sources that no binding names: those seen lately, and each bridge port's rate of new ones.
	seenMACs, seenAddresses, newSources *set
}

func (l *layout) declareBridgeFilter() *bridgeFilter {
	l.bridge = &nftables.Table{Family: nftables.TableFamilyBridge, Name: TableName}
	b := &bridgeFilter{layout: l, own: l.declareOwnership(l.bridge)}
	b.macs = l.declare(newSet(l.bridge, "bound_macs", frameSource), "")
	b.macOwners = l.declare(newSet(l.bridge, "mac_owners", inInterface, frameSource), "")
	b.senders = l.declare(newSet(l.bridge, "senders", inInterface, frameSource, packetSource), "")
	b.portsInScope = l.declare(newSet(l.bridge, "slot_ports", inInterface), "")
	b.seenMACs = l.declareDynamicSet(l.bridge, "seen_macs", "", sourceMemory, inInterface, frameSource)
	b.seenAddresses = l.declareDynamicSet(l.bridge, "seen_addresses", "", sourceMemory, inInterface, packetSource)
	b.newSources = l.declareDynamicSet(l.bridge, "new_sources", "each bridge port's rate of new MACs and addresses", sourceMemory, inInterface)
	return b
}

func (b *bridgeFilter) memberships(s Subject) []element {
	device := interfaceKey(s.Device)
	elements := b.own.memberships(s)
	if b.Scope == ScopeNode {
		elements = append(elements, member(b.portsInScope, device))
	}
	if s.MAC != (MAC{}) {
		elements = append(elements, member(b.macs, s.MAC[:]), member(b.macOwners, device, s.MAC[:]), member(b.senders, device, s.MAC[:], s.Addr.AsSlice()))
	}
	return elements
}

func (b *bridgeFilter) chains() []fixedChain {
	hook := func(name string, hook *nftables.ChainHook, fill func(chainWriter)) fixedChain {
		return baseChain(b.bridge, name, hook, priorityBridgeFilter, func(w chainWriter) {
			// Matching on a device's bridge needs a further kernel module, so a set lists our bridge's ports.
			if b.Scope == ScopeNode && hook != nftables.ChainHookOutput {
				w.add("another bridge's", b.portsInScope.lacks(), accept)
			}
			fill(w)
		})
	}
	return []fixedChain{
		hook("prerouting", nftables.ChainHookPrerouting, b.fillPrerouting),
		hook("input", nftables.ChainHookInput, func(w chainWriter) {
			w.add("bridge management frames", isManagementFrame, dropFor(DropSpoof))
		}),
		hook("forward", nftables.ChainHookForward, func(w chainWriter) {
			w.add("", carriesARP, drop) // every ARP request is flooded, so these are not worth counting
			w.add("", dropFor(DropSibling))
		}),
		hook("output", nftables.ChainHookOutput, func(w chainWriter) {
			w.add("flooded, or misled by a forged MAC", carriesIPv4,
				b.own.owners.by(outInterface, packetDestination).lacks(), b.own.addresses.by(packetDestination).has(), drop)
		}),
	}
}

func (b *bridgeFilter) fillPrerouting(w chainWriter) {
	w.add("all is as bound; the rest of this chain is for when it is not", carriesIPv4, b.senders.has(), accept)
	w.add("would take over a sibling's forwarding entry", b.macs.has(), b.macOwners.lacks(), dropFor(DropSpoof))
	w.add("", frameType.is(be16(unix.ETH_P_IPV6)...), dropFor(DropIPv6))
	b.limitNewSources(w, b.macOwners.lacks(), b.seenMACs)
	w.add("", carriesIPv4, b.own.owners.has(), accept)
	w.add("", carriesARP, b.own.owners.by(inInterface, arpSender).has(), accept)
	w.add("a bound device sends another address", b.own.devices.has(), dropFor(DropSpoof))
	b.limitNewSources(w, carriesIPv4, b.seenAddresses)
	b.limitNewSources(w, carriesARP, b.seenAddresses.by(inInterface, arpSender))
	w.add("a sandbox that is not bound yet", carriesIPv4, b.own.addresses.lacks(), accept)
	w.add("", carriesARP, b.own.addresses.by(arpSender).lacks(), accept)
	w.add("", dropFor(DropSpoof))
}

// limitNewSources drops a frame whose key is not in seen, if its bridge port has brought too many new keys.
func (b *bridgeFilter) limitNewSources(w chainWriter, only clause, seen *set) {
	if b.Has(FeatureLimit) {
		w.add("too many new sources", only, seen.lacks(), b.newSources.meter(newSourceRate.exceeded()), dropFor(DropSpoof))
		w.add("", only, seen.add())
	}
}
