package nft

import (
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
)

const arpRequest = 1

var (
	hookARPInput = nftables.ChainHookRef(0) // NF_ARP_IN

	arpOperation = headerField(expr.PayloadBaseNetworkHeader, 6, nftables.TypeInetService)
	arpSender    = headerField(expr.PayloadBaseNetworkHeader, 14, nftables.TypeIPAddr)

	// arpRequestRate is far above what a sandbox needs, which asks only for its gateway.
	arpRequestRate = bucket{Rate{2, time.Second}, 32}
)

// arpFilter is the table that sees the ARP which the bridge table does not: that of
// routed veths, and of all slots on a kernel without the bridge family. Each request
// adds its sender to the neighbour table, which all namespaces of a node share.
type arpFilter struct {
	*slots
	uplinks               *set
	pinned                macOwnership // only without the bridge table
	addresses             *set         // likewise
	deviceRates, macRates *set
}

func (l *slots) declareARPFilter() *arpFilter {
	l.arp = &nftables.Table{Family: nftables.TableFamilyARP, Name: TableName}
	a := &arpFilter{slots: l, uplinks: l.declareUplinks(l.arp)}
	a.deviceRates = l.declareDynamicSet(l.arp, "requests_by_device", "", time.Minute, inInterface)
	if l.bridge == nil {
		a.pinned = l.declareMACOwnership(l.arp, arpSender)
		a.addresses = l.declare(newSet(l.arp, "bound_addresses", arpSender), "")
		a.macRates = l.declareDynamicSet(l.arp, "requests_by_mac", "", time.Minute, frameSource)
	}
	return a
}

func (a *arpFilter) chain() fixedChain {
	return baseChain(a.arp, "input", hookARPInput, priorityFilter, func(w chainWriter) {
		if a.bridge == nil {
			dropManagementFrames(w, drop)
		}
		notSlotInterface := inInterface.isNot(interfacePattern(a.SlotInterface)...)
		if a.Scope == ScopeNode {
			w.add("", notSlotInterface, accept)
		} else {
			for _, fromOutside := range a.fromPodInterface(a.uplinks) {
				w.add("", notSlotInterface, fromOutside, accept)
			}
		}
		if a.bridge == nil {
			w.add("", fromABridge, isEthernet, a.pinned.owners.has(), accept)
			w.add("a bound MAC claims another address", fromABridge, isEthernet, a.pinned.macs.has(), drop)
			w.add("another MAC claims a bound address", fromABridge, a.addresses.has(), drop)
			a.limitRequests(w, a.macRates, fromABridge, isEthernet)
		}
		w.add("", fromABridge, accept)
		a.limitRequests(w, a.deviceRates)
	})
}

func (a *arpFilter) limitRequests(w chainWriter, rates *set, only ...clause) {
	if a.Has(FeatureLimit) {
		w.add("", append(only, arpOperation.is(be16(arpRequest)...), rates.meter(arpRequestRate.exceeded()), drop)...)
	}
}

func (a *arpFilter) memberships(s Subject) []element {
	if a.bridge != nil {
		return nil
	}
	return append(a.pinned.memberships(s), member(a.addresses, s.Addr.AsSlice()))
}
