package nft

import (
	"encoding/binary"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// Rules judge a flow by its original conntrack tuple, not by the packet. One
// rule then serves both directions, and sees the destination that the sandbox
// asked for even after a redirect or somebody else's DNAT.
//
// The library cannot encode these loads: it sends no direction with the keys
// that name an address family, and nft 1.0.6 crashes listing the untyped ones.
// So we have it encode a placeholder of the right size, with the real key in the
// direction attribute. finishTupleLoads then corrects the encoded bytes.
const (
	ctSourceV4      = 19 // NFT_CT_SRC_IP
	ctDestinationV4 = 20 // NFT_CT_DST_IP
	ctDestinationV6 = 22 // NFT_CT_DST_IP6

	directionOriginal = 0
	directionReply    = 1
)

var (
	flowSource = tupleField(ctSourceV4, nftables.TypeIPAddr)

	// A rule must match isTCP or isUDP before it uses flowPort, or "nft -f" cannot read the rule back.
	flowPort = tupleField(unix.NFT_CT_PROTO_DST, nftables.TypeInetService)

	flowZone = tupleField(unix.NFT_CT_ZONE, nftables.TypeInteger)
)

func tupleField(key uint32, datatype nftables.SetDatatype) field {
	return field{datatype, func(register uint32) clause {
		return clause{&expr.Ct{Key: expr.CtKeyDST, Register: register, Direction: key}}
	}}
}

// intoZone puts a new flow's original direction in a conntrack zone, so that
// replies find it without a rule. It has to come before conntrack does.
func intoZone(zone uint16) clause {
	return clause{
		&expr.Immediate{Register: scratch, Data: native16(zone)},
		&expr.Ct{Key: expr.CtKeyDST, Register: scratch, SourceRegister: true, Direction: unix.NFT_CT_ZONE},
	}
}

// finishTupleLoads rewrites the placeholders of an encoded rule in place.
func finishTupleLoads(rule attributes) {
	for _, expression := range rule.get(unix.NFTA_RULE_EXPRESSIONS).each {
		load := expression.get(unix.NFTA_EXPR_DATA)
		if expression.get(unix.NFTA_EXPR_NAME).text() != "ct" || load.get(unix.NFTA_CT_DIRECTION) == nil {
			continue
		}
		copy(load.get(unix.NFTA_CT_KEY), load.get(unix.NFTA_CT_DIRECTION))
		// The direction comes last. As one byte and its padding, it takes the same room.
		direction := attribute(unix.NFTA_CT_DIRECTION, []byte{directionOriginal})
		copy(load[len(load)-len(direction):], direction)
	}
}

func be16(n uint16) []byte     { return binary.BigEndian.AppendUint16(nil, n) }
func be32(n uint32) []byte     { return binary.BigEndian.AppendUint32(nil, n) }
func native16(n uint16) []byte { return binary.NativeEndian.AppendUint16(nil, n) }
func native32(n uint32) []byte { return binary.NativeEndian.AppendUint32(nil, n) }
