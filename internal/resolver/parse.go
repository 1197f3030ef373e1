package resolver

import (
	"context"
	"encoding/binary"
	"errors"
	"time"

	"github.com/miekg/dns"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/cpu"
)

// A compressed name takes two bytes in a message and up to a kilobyte as text, so a parsed
// reply can be hundreds of times as large as its packet. Replies are therefore parsed
// record by record, up to a limit, and only a few at a time.
const (
	// A reply may take parseBase, and parseFactor times its length, while it is parsed and packed again.
	parseBase   = 64 * budget.KiB
	parseFactor = 48

	// recordOverhead is what a record needs beside its names and data, in the message and in the Answer.
	recordOverhead = 256

	// textFactor allows for the escapes in a name's text, which has up to four characters a byte.
	textFactor = 4

	// maxHIPLength bounds the one type of record that can hold any number of compressed names.
	maxHIPLength = 1024

	// Replies that could have come over UDP have slots of their own, so they never wait behind large ones.
	smallParseSlots, largeParseSlots = 4, 1

	// parseTimePerByte is a low estimate, for the CPU pacer.
	parseTimePerByte = 60 * time.Nanosecond
)

var errExpands = errors.New("the reply expands to too much memory")

// parser turns packets into answers within the memory budget.
type parser struct {
	memory       *budget.Account
	pacer        *cpu.Pacer
	now          func() time.Time
	small, large chan struct{} // semaphores
}

func newParser(cfg Config) *parser {
	return &parser{
		memory: cfg.Memory, pacer: cfg.Pacer, now: cfg.Now,
		small: make(chan struct{}, smallParseSlots), large: make(chan struct{}, largeParseSlots),
	}
}

// reply is what a server said.
type reply struct {
	truncated bool
	rcode     int
	answer    *Answer
	unusable  error // why there is no answer
}

// parse reads a packet whose records start at offset. It returns errBadReply for a garbled one.
func (p *parser) parse(ctx context.Context, q Query, packet []byte, offset int) (reply, error) {
	received := p.now()
	slots, take := p.small, p.memory.Take
	if len(packet) > datagramSize {
		slots, take = p.large, p.memory.TakeBesideReserve // one such reply could use up the quiet subjects' reserve
		if err := p.pacer.Wait(ctx, subjectOf(ctx), parseTimePerByte*time.Duration(len(packet))); err != nil {
			return reply{}, err
		}
	}
	select {
	case slots <- struct{}{}:
		defer func() { <-slots }()
	case <-ctx.Done():
		return reply{}, ctx.Err()
	}
	cost := budget.Cost{Heap: parseBase + parseFactor*budget.Bytes(len(packet))}
	if err := take(cost); err != nil {
		return reply{}, busy(err)
	}
	defer p.memory.Release(cost)

	msg, err := unpackRecords(packet, offset, cost.Heap)
	if errors.Is(err, errExpands) {
		return reply{unusable: err}, nil
	}
	if err != nil {
		return reply{}, errBadReply
	}
	answer, err := NewAnswer(q, msg, received)
	return reply{rcode: msg.Rcode, answer: answer, unusable: err}, nil
}

// unpackRecords reads the rcode, the AD bit and the answer and authority sections. It
// returns errExpands as soon as the records need more memory than room.
func unpackRecords(packet []byte, offset int, room budget.Bytes) (*dns.Msg, error) {
	msg := &dns.Msg{MsgHdr: dns.MsgHdr{Rcode: rcodeOf(packet), AuthenticatedData: packet[3]&flagAuthenticated != 0}}
	answers, authorities := count(packet, answerCount), count(packet, authorityCount)
	var owner string
	for i := range answers + authorities + count(packet, additionalCount) {
		if offset == len(packet) && i >= answers {
			break // some servers announce records that they then leave out
		}
		header, dataOffset, err := unpackHeader(packet, offset)
		if err != nil {
			return nil, err
		}
		offset = dataOffset + int(header.Rdlength)
		if i >= answers+authorities {
			if header.Rrtype == dns.TypeOPT {
				msg.Rcode |= int(header.Ttl>>24) << 4 // the rcode's upper bits (RFC 6891, section 6.1.3)
			}
			continue
		}
		if header.Rrtype == dns.TypeHIP && header.Rdlength > maxHIPLength {
			return nil, errExpands
		}
		if header.Name != owner {
			owner = header.Name
			room -= budget.Bytes(len(owner))
		}
		header.Name = owner // the records of one name share its text
		rr, _, err := dns.UnpackRRWithHeader(header, packet[:offset], dataOffset)
		if err != nil {
			return nil, err
		}
		// Pack's buffer has room for every record without compression.
		length := dns.Len(rr)
		room -= budget.Bytes(recordOverhead + length + textFactor*(length-dns.Len(&header)))
		if room < 0 {
			return nil, errExpands
		}
		if i < answers {
			msg.Answer = append(msg.Answer, rr)
		} else {
			msg.Ns = append(msg.Ns, rr)
		}
	}
	return msg, nil
}

// unpackHeader reads a record up to its data, and checks that the packet holds the data.
func unpackHeader(packet []byte, offset int) (header dns.RR_Header, dataOffset int, err error) {
	const fixedSize = 10 // type, class, TTL and length
	header.Name, offset, err = dns.UnpackDomainName(packet, offset)
	if err != nil || offset+fixedSize > len(packet) {
		return header, 0, errBadReply
	}
	fixed, order := packet[offset:], binary.BigEndian
	header.Rrtype, header.Class = order.Uint16(fixed), order.Uint16(fixed[2:])
	header.Ttl, header.Rdlength = order.Uint32(fixed[4:]), order.Uint16(fixed[8:])
	if fixedSize+int(header.Rdlength) > len(fixed) {
		return header, 0, errBadReply
	}
	return header, offset + fixedSize, nil
}

// The layout of a message's header.
const (
	headerSize = 12

	// The offsets of the sections' counts.
	questionCount, answerCount, authorityCount, additionalCount = 4, 6, 8, 10

	// Bits of the third byte.
	flagResponse, opcodeMask, flagTruncated = 0x80, 0x78, 0x02

	// Bits of the fourth byte.
	flagAuthenticated, rcodeMask = 0x20, 0x0f
)

func count(packet []byte, section int) int { return int(binary.BigEndian.Uint16(packet[section:])) }

func rcodeOf(packet []byte) int { return int(packet[3] & rcodeMask) }
