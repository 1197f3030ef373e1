package nft

import (
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"fastlet-egress/internal/policy"
)

// maxInlineCap is the most port ranges that dispatch lists in a rule, because an
// anonymous set has to fit one netlink message.
const maxInlineCap = elementsPerMessage / 2

// fillDispatch writes what holds for every subject, then hands the flow to its
// subject's chain. Only flows that are new or carry a stale generation get here.
func (l *layout) fillDispatch(w chainWriter, overlay *StagedOverlay) {
	l.refillRefuse(w.batch, overlay.rules.Reject)
	l.profile.beforeOverlay(w)
	if overlay.rules == noOverlayYet {
		// A sidecar may have yet to fetch its rules from the API server, on port 443.
		// So until then, its own traffic is accepted ahead of DoH blocking.
		l.profile.afterOverlay(w)
	}
	for _, transport := range tcpAndUDP {
		w.add("DNS over TLS or QUIC", transport, flowPort.is(be16(policy.PortDoT)...), dropFor(DropDoT))
	}
	l.blockDoH(w)
	l.capPorts(w, overlay)
	overlay.writeDenies(w)
	l.profile.afterOverlay(w)
	l.acceptFlowsInGrace(w)
	w.add("", l.subjects.follow())
	w.add("", dropFor(DropInactive))
}

// dropDNSBypass drops port 53 flows that began before our rules did. NAT sees only
// a flow's first packet, so these were never redirected.
func dropDNSBypass(w chainWriter, only clause) {
	for _, transport := range tcpAndUDP {
		w.add("older than the redirect", only, transport, flowPort.is(be16(policy.PortDNS)...), dropFor(DropDNSBypass))
	}
}

// asSent matches packets whose header still has the flow's original destination.
// OpenSandbox's scripts look for DoH blocking and the port cap in the form of
// packet matches, so those come first. Rules on the conntrack tuple catch the rest.
var asSent = slices.Concat(isOriginal, flowStatus.hasNone(statusRedirect))

func (l *layout) blockDoH(w chainWriter) {
	if !l.BlockDoH {
		return
	}
	https := be16(policy.PortHTTPS)
	block := func(packet, flow clause) {
		// The scripts want the packet rule to end in a plain drop, so a separate rule counts.
		w.add("", flow, isTCP, flowPort.is(https...), jumpTo(noteChain(DropDoH)))
		w.add("", asSent, packet, isTCP, packetPort.is(https...), drop)
		w.add("", flow, isTCP, flowPort.is(https...), drop)
	}
	if len(l.doh) == 0 {
		block(nil, nil)
	}
	for _, f := range l.families {
		if servers := l.doh[f]; servers != nil {
			block(slices.Concat(f.is, servers.by(f.packetDestination).has()), servers.has())
		}
	}
}

func (l *layout) capPorts(w chainWriter, overlay *StagedOverlay) {
	if len(overlay.rules.PortCap) == 0 {
		return
	}
	if outside := overlay.rules.PortCap.Complement(); len(outside) > 0 && len(outside) <= maxInlineCap {
		inline := &nftables.Set{Table: l.inet, Name: "__set%d", Anonymous: true, Constant: true, Interval: true, KeyType: packetPort.datatype}
		w.batch.addSet(inline, portElements(outside))
		lookup := append(packetPort.load(scratch), &expr.Lookup{SourceRegister: scratch, SetName: inline.Name, SetID: inline.ID})
		w.add("reachable.ports.cap", asSent, isTCP, lookup, dropFor(DropPortCap))
	}
	w.add("reachable.ports.cap", isTCP, overlay.portCap.lacks(), dropFor(DropPortCap))
}
