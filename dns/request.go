package dns

import (
	"encoding/binary"

	"github.com/miekg/dns"

	"fastlet-egress/internal/policy"
)

const (
	headerSize = 12

	// maxDatagram bounds queries, and replies over UDP. The path to a sandbox is
	// one local link, where fragments are safe.
	maxDatagram = 4096

	maxWireName = 255
)

// Bits of the header's third byte.
const (
	flagResponse         = 0x80
	flagRecursionDesired = 0x01
	opcodeShift          = 3
	opcodeMask           = 0x0f << opcodeShift
)

// Bits of the header's fourth byte.
const (
	flagRecursionAvailable = 0x80
	flagCheckingDisabled   = 0x10
)

// request is all that is kept of a query. It holds no part of the packet's buffer.
type request struct {
	id               uint16
	opcode           uint8
	recursionDesired bool
	checkingDisabled bool

	name          policy.Name
	qtype, qclass uint16

	// wireName is the name as the client sent it, in wire form. Its length is
	// zero if the question could not be read.
	wireName    [maxWireName]byte
	wireNameLen int

	// fastPath is set by parseFast. It means that wireName differs from name by letter case at most.
	fastPath bool

	edns     bool
	dnssecOK bool
	udpSize  uint16
	overTCP  bool
}

func (r *request) parseHeader(packet []byte) {
	r.id = binary.BigEndian.Uint16(packet)
	r.opcode = packet[2] & opcodeMask >> opcodeShift
	r.recursionDesired = packet[2]&flagRecursionDesired != 0
	r.checkingDisabled = packet[3]&flagCheckingDisabled != 0
}

// counts returns the number of records that a header announces in each section.
func counts(packet []byte) (questions, answers, authorities, additionals uint16) {
	read := binary.BigEndian.Uint16
	return read(packet[4:]), read(packet[6:]), read(packet[8:]), read(packet[10:])
}

// supported is false for questions that are about a server rather than a name.
func (r *request) supported() bool {
	switch r.qtype {
	case dns.TypeAXFR, dns.TypeIXFR, dns.TypeOPT, dns.TypeTSIG, dns.TypeTKEY:
		return false
	}
	return r.qclass == dns.ClassINET
}

// maxReply is the size of the largest reply that the client can take.
func (r *request) maxReply() int {
	if r.overTCP {
		return dns.MaxMsgSize
	}
	return min(max(int(r.udpSize), dns.MinMsgSize), maxDatagram)
}

// maxAnswer is maxReply less the room for our OPT record.
func (r *request) maxAnswer() int {
	if r.edns {
		return r.maxReply() - optSize
	}
	return r.maxReply()
}

// appendHeader appends a reply that has no sections.
func (r *request) appendHeader(buf []byte, rcode int) []byte {
	header := [headerSize]byte{2: flagResponse, 3: flagRecursionAvailable | byte(rcode)}
	r.echoHeader(header[:])
	return append(buf, header[:]...)
}

// echoHeader copies into a reply's header what it must repeat of the query's.
func (r *request) echoHeader(reply []byte) {
	binary.BigEndian.PutUint16(reply, r.id)
	reply[2] |= r.opcode << opcodeShift
	if r.recursionDesired {
		reply[2] |= flagRecursionDesired
	}
	if r.checkingDisabled {
		reply[3] |= flagCheckingDisabled
	}
}
