package resolver

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"
	"unsafe"

	"github.com/miekg/dns"

	"fastlet-egress/internal/policy"
)

var (
	errRcode    = errors.New("replied")
	errReferral = fmt.Errorf("%w with a referral, so it does not recurse", errRcode)
	errTooLarge = errors.New("the answer does not fit a DNS message")
)

// Answer is an upstream's NOERROR or NXDOMAIN, cut down to what a sandbox may
// see: every address in it is in Resolution. It is shared and never changes.
type Answer struct {
	Resolution policy.Resolution
	Addrs      []netip.Addr // those of Resolution, without their times

	received time.Time     // every TTL counts down from here
	lifetime time.Duration // of the shortest-lived record; zero if it may not be cached

	// The answer is kept packed, since that is a fraction of the records' size and can be sent as it is.
	wire        []byte
	questionEnd uint16
	records     []recordOffsets

	withoutECH *Answer // nil if the answer has no ech parameter
}

// recordOffsets says where in Answer.wire a record has its TTL, and where it ends.
type recordOffsets struct{ ttl, end uint16 }

// NewAnswer makes an Answer of the reply to q that arrived at the given time.
// It takes over the reply's records.
func NewAnswer(q Query, reply *dns.Msg, received time.Time) (*Answer, error) {
	if !isFinal(reply.Rcode) {
		return nil, fmt.Errorf("%w %s", errRcode, cmp.Or(dns.RcodeToString[reply.Rcode], fmt.Sprint("rcode ", reply.Rcode)))
	}
	if isReferral(reply) {
		return nil, errReferral
	}
	chain, err := followChain(q.Name, reply.Answer)
	if err != nil {
		return nil, err
	}
	msg := &dns.Msg{
		MsgHdr: dns.MsgHdr{
			Response: true, RecursionAvailable: true, Rcode: reply.Rcode, AuthenticatedData: reply.AuthenticatedData,
		},
		Compress: true,
		Question: []dns.Question{q.question()},
		Answer:   chain.relevant(q.Type, reply),
	}
	negative := reply.Rcode == dns.RcodeNameError || !slices.ContainsFunc(msg.Answer, func(rr dns.RR) bool {
		return rr.Header().Rrtype == q.Type || q.Type == dns.TypeANY
	})
	msg.Ns = authority(reply.Ns, negative)
	msg.Answer = mergeRRsets(msg.Answer)
	removeParams(msg.Answer, dns.SVCB_IPV4HINT, dns.SVCB_IPV6HINT)

	a := &Answer{received: received, lifetime: capTTLs(msg)}
	if negative && !slices.ContainsFunc(msg.Ns, isSOA) {
		a.lifetime = 0 // RFC 2308, section 5
	}
	a.resolve(q.Name, msg.Answer)
	if err := a.pack(msg); err != nil {
		return nil, err
	}
	if removeParams(msg.Answer, dns.SVCB_ECHCONFIG) {
		plain := *a
		if err := plain.pack(msg); err != nil {
			return nil, err
		}
		a.withoutECH = &plain
	}
	return a, nil
}

// capTTLs limits every TTL to policy.MaxTTL and returns the shortest.
func capTTLs(msg *dns.Msg) time.Duration {
	const limit = uint32(policy.MaxTTL / time.Second)
	shortest := limit
	for _, rr := range slices.Concat(msg.Answer, msg.Ns) {
		header := rr.Header()
		header.Ttl = min(ttlOf(rr), limit)
		shortest = min(shortest, header.Ttl)
	}
	return time.Duration(shortest) * time.Second
}

// resolve reads the chain and the addresses off records that are in chain order.
func (a *Answer) resolve(name policy.Name, records []dns.RR) {
	a.Resolution.Name = name
	for _, rr := range records {
		expires := a.received.Add(time.Duration(rr.Header().Ttl) * time.Second)
		if cname, ok := rr.(*dns.CNAME); ok {
			a.Resolution.Chain = append(a.Resolution.Chain, policy.Hop{Target: policy.NameFromDNS(cname.Target), Expires: expires})
		} else if addr, ok := addressOf(rr); ok {
			a.Resolution.Addrs = append(a.Resolution.Addrs, policy.TimedAddr{Addr: addr, Expires: expires})
			a.Addrs = append(a.Addrs, addr)
		}
	}
}

// pack stores msg and finds its TTLs. Reading each record back also checks
// that it was packed properly, since miekg/dns accepts some records that it cannot pack.
func (a *Answer) pack(msg *dns.Msg) error {
	wire, err := msg.Pack()
	if err != nil {
		return fmt.Errorf("packing the answer: %w", err)
	}
	if len(wire) > dns.MaxMsgSize {
		return errTooLarge
	}
	_, offset, err := dns.UnpackDomainName(wire, headerSize)
	if err != nil {
		return fmt.Errorf("reading the question back: %w", err)
	}
	offset += 4 // type and class
	a.questionEnd = uint16(offset)
	a.records = make([]recordOffsets, len(msg.Answer)+len(msg.Ns))
	for i := range a.records {
		var rr dns.RR
		if rr, offset, err = dns.UnpackRR(wire, offset); err != nil {
			return fmt.Errorf("reading the answer back: %w", err)
		}
		ttl := offset - int(rr.Header().Rdlength) - 6 // back over the data, its length and the TTL
		a.records[i] = recordOffsets{ttl: uint16(ttl), end: uint16(offset)}
	}
	a.wire = slices.Clone(wire) // Pack sizes its buffer for the uncompressed message
	return nil
}

// fresh is false in an answer's last second, when the client would see a TTL
// of zero and a lease that lasts exactly the TTL would be of no use.
func (a *Answer) fresh(now time.Time) bool {
	return now.Sub(a.received)+time.Second <= a.lifetime && a.lifetime > 0
}

// Size estimates the memory that the answer holds.
func (a *Answer) Size() int {
	size := int(unsafe.Sizeof(*a)) + cap(a.wire) + cap(a.records)*int(unsafe.Sizeof(recordOffsets{})) +
		cap(a.Addrs)*int(unsafe.Sizeof(netip.Addr{})) +
		cap(a.Resolution.Addrs)*int(unsafe.Sizeof(policy.TimedAddr{})) +
		cap(a.Resolution.Chain)*int(unsafe.Sizeof(policy.Hop{}))
	for _, hop := range a.Resolution.Chain {
		size += len(hop.Target)
	}
	if a.withoutECH != nil {
		size += a.withoutECH.Size()
	}
	return size
}

// Records counts the records of the answer section.
func (a *Answer) Records() int { return count(a.wire, answerCount) }

// NameError reports whether the answer is NXDOMAIN, which holds for every type of record.
func (a *Answer) NameError() bool { return rcodeOf(a.wire) == dns.RcodeNameError }

// WithoutECH returns the answer with no ech parameter in its HTTPS and SVCB records.
func (a *Answer) WithoutECH() *Answer { return cmp.Or(a.withoutECH, a) }

// AppendTo appends the answer as a packed response with ID zero, the question
// in its canonical spelling, and no additional section. Each TTL is what is
// left of it at now, rounded down so that none outlasts its Expires. Records
// that end past limit bytes are left out, and TC is set.
func (a *Answer) AppendTo(buf []byte, now time.Time, limit int) []byte {
	age := uint32((min(max(now.Sub(a.received), 0), policy.MaxTTL) + time.Second - 1) / time.Second)
	kept, end := 0, int(a.questionEnd)
	for kept < len(a.records) && int(a.records[kept].end) <= limit {
		kept, end = kept+1, int(a.records[kept].end)
	}
	// Compression points only backwards, so whole records can be cut off the end.
	buf = append(buf, a.wire[:end]...)
	msg := buf[len(buf)-end:]
	for _, record := range a.records[:kept] {
		ttl := binary.BigEndian.Uint32(msg[record.ttl:])
		binary.BigEndian.PutUint32(msg[record.ttl:], ttl-min(ttl, age))
	}
	if kept < len(a.records) {
		answers := min(binary.BigEndian.Uint16(msg[answerCount:]), uint16(kept))
		binary.BigEndian.PutUint16(msg[answerCount:], answers)
		binary.BigEndian.PutUint16(msg[authorityCount:], uint16(kept)-answers)
		msg[2] |= flagTruncated
	}
	return buf
}

// Message returns what AppendTo appends, unpacked. The caller may change it.
func (a *Answer) Message(now time.Time, limit int) (*dns.Msg, error) {
	msg := new(dns.Msg)
	return msg, msg.Unpack(a.AppendTo(nil, now, limit))
}
