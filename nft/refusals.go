package nft

import (
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

const (
	// chainRefuse is where a denied packet goes before it is dropped. It is empty
	// unless the overlay says deny.action=reject.
	chainRefuse = "refuse"

	chainSendRefusal  = "send_refusal"
	chainResetStray   = "reset_stray"
	chainInvalidTCP   = "invalid_tcp"
	invalidTCPMemory  = 10 * time.Second
	maxInvalidTCPKeys = 4096

	// closedPort is where a kernel without the reject feature redirects a stray segment, so that
	// the pod's own TCP stack resets it. No SYN is let through, so a listener there does no harm.
	closedPort = 1
)

var (
	// refusalRate limits the resets and ICMP errors that one subject gets. The rest is dropped.
	refusalRate = bucket{Rate{100, time.Second}, 500}

	// thirdCopy is exceeded by the third packet with the same key.
	thirdCopy = bucket{Rate{1, time.Minute}, 2}

	sendReset      = clause{&expr.Reject{Type: unix.NFT_REJECT_TCP_RST}}
	sendProhibited = clause{&expr.Reject{Type: unix.NFT_REJECT_ICMPX_UNREACH, Code: unix.NFT_REJECT_ICMPX_ADMIN_PROHIBITED}}

	isBridgedDNAT = slices.Concat(fromABridge, isRedirected, isTCP)
	tcpSequence   = headerField(expr.PayloadBaseTransportHeader, 4, nftables.TypeMark)
)

// undoDNAT gives a TCP packet its original destination back. With br_netfilter on, the
// kernel sends a reset straight to the bridge and does not translate it, so a reset for a
// translated packet would come from an address that the sandbox never dialled.
func undoDNAT(f *family) clause {
	const tcpChecksum, ipv4Checksum = 16, 10
	address := &expr.Payload{
		OperationType: expr.PayloadWrite, SourceRegister: scratch, CsumFlags: unix.NFT_PAYLOAD_L4CSUM_PSEUDOHDR,
		Base: expr.PayloadBaseNetworkHeader, Offset: f.destinationOffset, Len: f.destination.datatype.Bytes,
	}
	if f == ipv4 {
		address.CsumType, address.CsumOffset = expr.CsumTypeInet, ipv4Checksum
	}
	port := &expr.Payload{
		OperationType: expr.PayloadWrite, SourceRegister: scratch, CsumType: expr.CsumTypeInet, CsumOffset: tcpChecksum,
		Base: expr.PayloadBaseTransportHeader, Offset: 2, Len: 2,
	}
	return slices.Concat(f.is, f.destination.load(scratch), clause{address}, flowPort.load(scratch), clause{port})
}

// refusalSets exist only on a kernel with the reject feature.
type refusalSets struct {
	rates      *set // nil in a sidecar, which has one subject
	invalidTCP *set
}

func (l *layout) declareRefusalSets() {
	if !l.Has(FeatureReject) {
		return
	}
	if l.Scope != ScopeSidecar {
		l.refusals.rates = l.declareDynamicSet(l.inet, "refusals", "each subject's rate of resets and ICMP errors", time.Minute, packetSource)
	}
	l.refusals.invalidTCP = l.declareDynamicSet(l.inet, "invalid_segments", "by sequence number", invalidTCPMemory, tcpSequence)
	l.refusals.invalidTCP.Size = maxInvalidTCPKeys
}

func (l *layout) refusalChains() []fixedChain {
	if !l.Has(FeatureReject) {
		return nil
	}
	return []fixedChain{
		regularChain(l.inet, chainRefuse, func(chainWriter) {}),
		regularChain(l.inet, chainSendRefusal, l.fillSendRefusal),
		regularChain(l.inet, chainResetStray, func(w chainWriter) {
			w.add("", jumpTo(noteChain(DropInvalid)))
			w.add("", goTo(chainSendRefusal))
		}),
		regularChain(l.inet, chainInvalidTCP, l.fillInvalidTCP),
	}
}

// refillRefuse follows the overlay's deny.action. Only a packet from an active subject is
// answered: a sandbox that is still starting has to retry, and outside hosts learn nothing.
func (l *layout) refillRefuse(b *batch, reject bool) {
	if !l.Has(FeatureReject) {
		return
	}
	w := b.rulesOf(l.inet, chainRefuse)
	b.FlushChain(w.chain)
	if !reject {
		return
	}
	if l.Has(FeatureMangle) {
		for _, f := range l.families {
			w.add("br_netfilter would not translate the reset", isBridgedDNAT, isOriginal, l.profile.fromActiveSubject(), undoDNAT(f))
		}
	}
	w.add("deny.action", isOriginal, l.profile.fromActiveSubject(), goTo(chainSendRefusal))
}

func (l *layout) overRefusalRate() clause {
	if l.refusals.rates == nil {
		return clause{refusalRate.exceeded()}
	}
	return slices.Concat(isIPv4, l.refusals.rates.meter(refusalRate.exceeded()))
}

func (l *layout) fillSendRefusal(w chainWriter) {
	w.add("", l.overRefusalRate(), drop)
	if !l.Has(FeatureMangle) {
		w.add("br_netfilter would not translate a reset", isBridgedDNAT, sendProhibited)
	}
	w.add("", isTCP, sendReset)
	w.add("", sendProhibited)
}

// resetStrays answers a TCP segment in mid-stream that has no flow, as from a guest that
// was resumed or cloned. Without a reset its client would wait for many minutes. The rule is
// for a NAT chain, ahead of any redirect.
func (l *layout) resetStrays(w chainWriter, only ...clause) {
	verdict := goTo(chainResetStray)
	if !l.Has(FeatureReject) {
		verdict = redirectTo(closedPort)
	}
	w.add("a connection that we know nothing of", startsWithoutSYN, slices.Concat(only...), verdict)
}

// acceptRedirectedStrays completes resetStrays in the input hook.
func (l *layout) acceptRedirectedStrays(w chainWriter) {
	if !l.Has(FeatureReject) {
		w.add("for the pod to reset", isRedirected, isTCP, packetPort.is(be16(closedPort)...), tcpFlags.masked([]byte{tcpSYN}).is(0), goTo(chainAdmit))
	}
}

// dropInvalid drops a subject's packets that conntrack cannot place.
func (l *layout) dropInvalid(w chainWriter) {
	if l.Has(FeatureReject) {
		w.add("", isInvalid, isTCP, l.profile.fromActiveSubject(), goTo(chainInvalidTCP))
	}
	w.add("", isInvalid, dropFor(DropInvalid))
}

// fillInvalidTCP resets the stray segments that resetStrays does not see. Conntrack calls
// one invalid if it has FIN, or if nf_conntrack_tcp_loose is off. It says the same of a late
// copy of a segment on a healthy connection, but only a stuck sender keeps repeating its data.
func (l *layout) fillInvalidTCP(w chainWriter) {
	awaitsAck := tcpFlags.masked([]byte{tcpPSH | tcpFIN}).isNot(0)
	w.add("one subject must not fill the set", isTCP, awaitsAck, l.overRefusalRate(), dropFor(DropInvalid))
	w.add("", isTCP, awaitsAck, l.refusals.invalidTCP.meter(thirdCopy.exceeded()), goTo(chainResetStray))
	w.add("", dropFor(DropInvalid))
}
