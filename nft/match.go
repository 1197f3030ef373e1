package nft

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"fastlet-egress/internal/policy"
)

// clause is a match or a statement. A rule is a sequence of clauses.
type clause = []expr.Any

// field is something a rule can load from a packet or its flow.
type field struct {
	datatype nftables.SetDatatype
	load     func(register uint32) clause
}

const scratch = unix.NFT_REG_1

func metaField(key expr.MetaKey, datatype nftables.SetDatatype) field {
	return field{datatype, func(register uint32) clause { return clause{&expr.Meta{Key: key, Register: register}} }}
}

func headerField(base expr.PayloadBase, offset uint32, datatype nftables.SetDatatype) field {
	return field{datatype, func(register uint32) clause {
		return clause{&expr.Payload{DestRegister: register, Base: base, Offset: offset, Len: datatype.Bytes}}
	}}
}

func ctField(key expr.CtKey, datatype nftables.SetDatatype) field {
	return field{datatype, func(register uint32) clause { return clause{&expr.Ct{Key: key, Register: register}} }}
}

// masked returns the field with the bits outside the mask cleared.
func (f field) masked(mask []byte) field {
	return field{f.datatype, func(register uint32) clause {
		return append(f.load(register), &expr.Bitwise{
			SourceRegister: register, DestRegister: register, Len: uint32(len(mask)), Mask: mask, Xor: make([]byte, len(mask)),
		})
	}}
}

func (f field) compare(op expr.CmpOp, value []byte) clause {
	return append(f.load(scratch), &expr.Cmp{Op: op, Register: scratch, Data: value})
}

func (f field) is(value ...byte) clause    { return f.compare(expr.CmpOpEq, value) }
func (f field) isNot(value ...byte) clause { return f.compare(expr.CmpOpNeq, value) }

func (f field) between(low, high []byte) clause {
	if slices.Equal(low, high) {
		return f.is(low...)
	}
	return append(f.compare(expr.CmpOpGte, low), &expr.Cmp{Op: expr.CmpOpLte, Register: scratch, Data: high})
}

func (f field) hasAny(bits uint32) clause  { return f.masked(native32(bits)).isNot(0, 0, 0, 0) }
func (f field) hasNone(bits uint32) clause { return f.masked(native32(bits)).is(0, 0, 0, 0) }

const (
	metaIIFKind = 26 // NFT_META_IIFKIND

	statusSeenReply = 1 << 1 // IPS_SEEN_REPLY
	statusConfirmed = 1 << 3 // IPS_CONFIRMED: the flow's first packet has passed
	statusRedirect  = 1 << 5 // IPS_DST_NAT

	generationShift = 16
	generationMask  = 0xffff << generationShift

	tcpFIN, tcpSYN, tcpRST, tcpPSH, tcpACK = 0x01, 0x02, 0x04, 0x08, 0x10

	icmpEchoRequest = 8

	// ICMPv6 types 130 to 137 are multicast listener discovery and neighbour discovery.
	icmpv6ListenerQuery, icmpv6Redirect, icmpv6ListenerReport = 130, 137, 143
	icmpv6RouterAdvertisement                                 = 134
	icmpv6NeighbourSolicitation, icmpv6NeighbourAdvertisement = 135, 136
)

var (
	inInterface  = metaField(expr.MetaKeyIIFNAME, nftables.TypeIFName)
	outInterface = metaField(expr.MetaKeyOIFNAME, nftables.TypeIFName)
	ipVersion    = metaField(expr.MetaKeyNFPROTO, nftables.TypeNFProto)
	protocol     = metaField(expr.MetaKeyL4PROTO, nftables.TypeInetProto)

	// The addresses are those of an IPv4 header, so a rule must match isIPv4 first.
	packetSource      = headerField(expr.PayloadBaseNetworkHeader, 12, nftables.TypeIPAddr)
	packetDestination = headerField(expr.PayloadBaseNetworkHeader, 16, nftables.TypeIPAddr)
	packetPort        = headerField(expr.PayloadBaseTransportHeader, 2, nftables.TypeInetService)
	tcpFlags          = headerField(expr.PayloadBaseTransportHeader, 13, nftables.TypeTCPFlag)
	icmpv6Type        = headerField(expr.PayloadBaseTransportHeader, 0, nftables.TypeICMP6Type)

	flowState      = ctField(expr.CtKeySTATE, nftables.TypeCTState)
	flowStatus     = ctField(expr.CtKeySTATUS, nftables.TypeCTStatus)
	flowDirection  = ctField(expr.CtKeyDIRECTION, nftables.TypeCTDir)
	flowMark       = ctField(expr.CtKeyMARK, nftables.TypeMark)
	flowGeneration = flowMark.masked(native32(generationMask))

	isIPv4   = ipVersion.is(unix.NFPROTO_IPV4)
	isIPv6   = ipVersion.is(unix.NFPROTO_IPV6)
	isTCP    = protocol.is(unix.IPPROTO_TCP)
	isUDP    = protocol.is(unix.IPPROTO_UDP)
	isICMP   = protocol.is(unix.IPPROTO_ICMP)
	isICMPv6 = protocol.is(unix.IPPROTO_ICMPV6)

	tcpAndUDP = []clause{isTCP, isUDP}

	isOriginal    = flowDirection.is(directionOriginal)
	isReply       = flowDirection.is(directionReply)
	isRedirected  = flowStatus.hasAny(statusRedirect)
	isFirstPacket = flowStatus.hasNone(statusConfirmed)
	isRelated     = flowState.hasAny(expr.CtStateBitRELATED)
	isOfAFlow     = flowState.hasAny(expr.CtStateBitESTABLISHED | expr.CtStateBitNEW)
	isInvalid     = flowState.hasAny(expr.CtStateBitINVALID | expr.CtStateBitUNTRACKED)

	// Conntrack picks up a TCP flow in mid-stream, which would revive one that we ended.
	startsWithoutSYN = slices.Concat(flowState.hasAny(expr.CtStateBitNEW), isTCP, tcpFlags.masked([]byte{tcpFIN | tcpSYN | tcpRST | tcpACK}).isNot(tcpSYN))

	isPing       = slices.Concat(isICMP, headerField(expr.PayloadBaseTransportHeader, 0, nftables.TypeICMPType).is(icmpEchoRequest))
	fromABridge  = metaField(metaIIFKind, nftables.TypeIFName).is(interfaceKey("bridge")...)
	fromLoopback = inInterface.is(interfaceKey("lo")...)

	accept = clause{&expr.Verdict{Kind: expr.VerdictAccept}}
	drop   = clause{&expr.Verdict{Kind: expr.VerdictDrop}}
	goBack = clause{&expr.Verdict{Kind: expr.VerdictReturn}}
)

func goTo(chain string) clause { return clause{&expr.Verdict{Kind: expr.VerdictGoto, Chain: chain}} }

func jumpTo(chain string) clause { return clause{&expr.Verdict{Kind: expr.VerdictJump, Chain: chain}} }

func redirectTo(port uint16) clause {
	return clause{&expr.Immediate{Register: scratch, Data: be16(port)}, &expr.Redir{RegisterProtoMin: scratch}}
}

// setGeneration writes a generation into the flow's conntrack mark, and keeps the mark's other bits.
func setGeneration(generation Generation) clause {
	return append(flowMark.load(scratch),
		&expr.Bitwise{SourceRegister: scratch, DestRegister: scratch, Len: 4, Mask: native32(^uint32(generationMask)), Xor: generation.key()},
		&expr.Ct{Key: expr.CtKeyMARK, Register: scratch, SourceRegister: true})
}

func (g Generation) key() []byte { return native32(uint32(g) << generationShift) }

func interfaceKey(name string) []byte {
	key := make([]byte, unix.IFNAMSIZ)
	copy(key, name)
	return key
}

// interfacePattern returns the bytes to compare for a name, or for a prefix that ends in *.
func interfacePattern(pattern string) []byte {
	if prefix, wildcard := strings.CutSuffix(pattern, "*"); wildcard {
		return []byte(prefix)
	}
	return interfaceKey(pattern)
}

func portIn(f field, ports policy.PortRange) clause {
	return f.between(be16(ports.Low), be16(ports.High))
}

// family is an address family, as it shows in rules and in the names of sets.
type family struct {
	suffix      string
	is          clause
	everywhere  netipx.IPRange
	destination field // from the conntrack tuple; never matches a flow of the other family

	packetSource, packetDestination field
	destinationOffset               uint32 // in the IP header
}

var (
	ipv4 = &family{
		suffix: "_v4", is: isIPv4, everywhere: netipx.RangeOfPrefix(netip.MustParsePrefix("0.0.0.0/0")),
		destination:  tupleField(ctDestinationV4, nftables.TypeIPAddr),
		packetSource: packetSource, packetDestination: packetDestination, destinationOffset: 16,
	}
	ipv6 = &family{
		suffix: "_v6", is: isIPv6, everywhere: netipx.RangeOfPrefix(netip.MustParsePrefix("::/0")),
		destination:       tupleField(ctDestinationV6, nftables.TypeIP6Addr),
		packetSource:      headerField(expr.PayloadBaseNetworkHeader, 8, nftables.TypeIP6Addr),
		packetDestination: headerField(expr.PayloadBaseNetworkHeader, 24, nftables.TypeIP6Addr), destinationOffset: 24,
	}
)

func familyOf(addr netip.Addr) *family {
	if addr.Is4() {
		return ipv4
	}
	return ipv6
}

func (f *family) holds(addr netip.Addr) bool { return f.everywhere.Contains(addr) }

// goesTo matches flows to a range of this family.
func (f *family) goesTo(addrs netipx.IPRange) clause {
	if addrs == f.everywhere {
		return f.is
	}
	return f.destination.between(addrs.From().AsSlice(), addrs.To().AsSlice())
}
