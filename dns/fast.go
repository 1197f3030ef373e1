package dns

import (
	"encoding/binary"
	"time"

	"github.com/miekg/dns"

	"fastlet-egress/internal/policy"
)

const (
	maxLabel = 63

	// optSize is an OPT record without options: the root name, type, UDP size,
	// extended rcode, version, flags and data length.
	optSize      = 11
	flagDNSSECOK = 0x80 // in the first byte of those flags

	// Where a header's counts have their low bytes.
	questionCount, authorityCount, additionalCount = 5, 9, 11
)

// packedDenialSOA is denialSOA on the wire.
const packedDenialSOA = "\x00" + "\x00\x06\x00\x01" + packedDenialTTL + "\x00\x25" +
	"\x06egress\x07invalid\x00" + "\x00" + "\x00\x00\x00\x01" +
	packedDenialTTL + packedDenialTTL + packedDenialTTL + packedDenialTTL

const packedDenialTTL = "\x00\x00\x00" + string(rune(denialTTL))

// parseFast reads what stub resolvers send: one question for a host name, and
// perhaps an OPT record. For all else it returns false. The packet must have a
// whole header.
func (r *request) parseFast(packet []byte) bool {
	r.parseHeader(packet)
	questions, answers, authorities, additionals := counts(packet)
	if r.opcode != dns.OpcodeQuery || questions != 1 || answers > 0 || authorities > 0 || additionals > 1 || len(packet) > maxDatagram {
		return false
	}
	body := packet[headerSize:]
	var text [maxWireName]byte
	length, ok := lowerHostName(&text, body)
	if !ok || len(body) < length+4 {
		return false
	}
	r.qtype, r.qclass = binary.BigEndian.Uint16(body[length:]), binary.BigEndian.Uint16(body[length+2:])
	rest := body[length+4:]
	if r.qclass != dns.ClassINET || additionals == 0 && len(rest) > 0 || additionals == 1 && !r.parseOPT(rest) {
		return false
	}
	r.name = policy.Name(text[1 : length-1])
	r.wireNameLen = copy(r.wireName[:], body[:length])
	r.fastPath = true
	return true
}

// lowerHostName copies the name at the start of wire into text, in lower case
// and with a dot for each length byte, and returns its length on the wire. It
// takes no root, no compression and no byte that would need an escape.
func lowerHostName(text *[maxWireName]byte, wire []byte) (length int, ok bool) {
	wire = wire[:min(len(wire), maxWireName)]
	nextLabel := 0
	for i, c := range wire {
		switch {
		case i == nextLabel && c == 0:
			return i + 1, i > 0
		case i == nextLabel && c > maxLabel:
			return 0, false
		case i == nextLabel:
			nextLabel, c = i+1+int(c), '.'
		case 'a' <= c && c <= 'z', '0' <= c && c <= '9', c == '-', c == '_':
		case 'A' <= c && c <= 'Z':
			c += 'a' - 'A'
		default:
			return 0, false
		}
		text[i] = c
	}
	return 0, false
}

// parseOPT reads an OPT record of version 0 that ends the packet. Cookies and
// padding are the options that cannot be malformed, so only they are skipped here.
func (r *request) parseOPT(record []byte) bool {
	read := binary.BigEndian.Uint16
	if len(record) < optSize || record[0] != 0 || read(record[1:]) != dns.TypeOPT || record[6] != 0 ||
		int(read(record[9:])) != len(record)-optSize {
		return false
	}
	for options := record[optSize:]; len(options) > 0; {
		if len(options) < 4 {
			return false
		}
		code, end := read(options), 4+int(read(options[2:]))
		if code != dns.EDNS0COOKIE && code != dns.EDNS0PADDING || end > len(options) {
			return false
		}
		options = options[end:]
	}
	r.edns, r.udpSize, r.dnssecOK = true, read(record[3:]), record[7]&flagDNSSECOK != 0
	return true
}

// packFast packs into an empty buf the reply to a query that parseFast has read.
func (l *lookup) packFast(buf []byte, now time.Time) (reply []byte) {
	if l.answer != nil {
		reply = l.answer.AppendTo(buf, now, l.maxAnswer())
		l.echoHeader(reply)
		copy(reply[headerSize:], l.wireName[:l.wireNameLen])
		binary.BigEndian.PutUint16(reply[headerSize+l.wireNameLen:], l.qtype) // see lookup.followsA
	} else {
		reply = l.appendHeader(buf, l.rcode)
		reply[questionCount] = 1
		reply = append(reply, l.wireName[:l.wireNameLen]...)
		reply = binary.BigEndian.AppendUint16(reply, l.qtype)
		reply = binary.BigEndian.AppendUint16(reply, l.qclass)
		if l.soa {
			reply[authorityCount] = 1
			reply = append(reply, packedDenialSOA...)
		}
	}
	if l.edns {
		reply[additionalCount] = 1
		reply = l.appendOPT(reply)
	}
	return reply
}

func (l *lookup) appendOPT(reply []byte) []byte {
	var flags byte
	if l.dnssecOK {
		flags = flagDNSSECOK
	}
	reply = append(reply, 0, 0, byte(dns.TypeOPT), maxDatagram>>8, maxDatagram&0xff, 0, 0, flags, 0)
	if l.blockedBy == "" {
		return append(reply, 0, 0) // no options
	}
	// The one option is an extended error (RFC 8914): a code and a text.
	const optionHeader, errorCode = 4, 2
	length := uint16(errorCode + len(l.blockedBy))
	for _, field := range [...]uint16{optionHeader + length, dns.EDNS0EDE, length, dns.ExtendedErrorCodeBlocked} {
		reply = binary.BigEndian.AppendUint16(reply, field)
	}
	return append(reply, l.blockedBy...)
}
