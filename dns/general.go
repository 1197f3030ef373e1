package dns

import (
	"strings"
	"time"

	"github.com/miekg/dns"

	"fastlet-egress/internal/policy"
)

// denialTTL is short, so that a name works soon after a policy allows it.
const denialTTL = 5

// denialSOA lets clients cache a denial, and shows in dig who denied.
func denialSOA() *dns.SOA {
	return &dns.SOA{
		Hdr: dns.RR_Header{Name: ".", Rrtype: dns.TypeSOA, Class: dns.ClassINET, Ttl: denialTTL},
		Ns:  "egress.invalid.", Mbox: ".",
		Serial: 1, Refresh: denialTTL, Retry: denialTTL, Expire: denialTTL, Minttl: denialTTL,
	}
}

// parseGeneral reads any packet that has a whole header. An rcode other than
// NOERROR is the reply.
func (r *request) parseGeneral(packet []byte) (rcode int) {
	*r = request{}
	r.parseHeader(packet)
	if r.opcode != dns.OpcodeQuery {
		return dns.RcodeNotImplemented
	}
	// The counts bound the cost of unpacking. IXFR brings an SOA; OPT and a
	// signature are the additional records.
	questions, answers, authorities, additionals := counts(packet)
	if questions != 1 || answers > 0 || authorities > 1 || additionals > 2 || len(packet) > maxDatagram {
		return dns.RcodeFormatError
	}
	var msg dns.Msg
	// Unpack forgives a packet that ends between two fields of the question.
	if msg.Unpack(packet) != nil || len(msg.Question) != 1 || msg.Question[0].Qclass == 0 {
		return dns.RcodeFormatError
	}
	question := msg.Question[0]
	length, err := dns.PackDomainName(question.Name, r.wireName[:], 0, nil, false)
	if err != nil {
		return dns.RcodeFormatError
	}
	r.wireNameLen = length
	r.name, r.qtype, r.qclass = policy.NameFromDNS(question.Name), question.Qtype, question.Qclass

	for _, rr := range msg.Extra {
		opt, ok := rr.(*dns.OPT)
		if !ok {
			continue
		}
		if r.edns || opt.Hdr.Name != "." {
			return dns.RcodeFormatError
		}
		r.edns, r.udpSize, r.dnssecOK = true, opt.UDPSize(), opt.Do()
		if opt.Version() != 0 {
			rcode = dns.RcodeBadVers
		}
	}
	return rcode
}

// packGeneral packs any reply, cut to the size that the client can take.
func (l *lookup) packGeneral(now time.Time) ([]byte, error) {
	if l.wireNameLen == 0 {
		return l.appendHeader(nil, l.rcode), nil
	}
	msg, err := l.message(now)
	if err != nil {
		return nil, err
	}
	reply, err := msg.Pack()
	if err == nil && len(reply) > l.maxReply() { // a name can be longer in UTF-8 than in punycode
		msg.Truncated, msg.Answer, msg.Ns = true, nil, nil
		reply, err = msg.Pack()
	}
	if err != nil {
		return nil, err
	}
	copy(reply[headerSize:], l.wireName[:l.wireNameLen])
	return reply, nil
}

// message builds the reply with its question in lower case, because miekg/dns
// compresses only names whose case matches.
func (l *lookup) message(now time.Time) (*dns.Msg, error) {
	asked, _, err := dns.UnpackDomainName(l.wireName[:l.wireNameLen], 0)
	if err != nil {
		return nil, err
	}
	asked = strings.ToLower(asked)

	msg := &dns.Msg{MsgHdr: dns.MsgHdr{Response: true, RecursionAvailable: true, Rcode: l.rcode}}
	if l.answer != nil {
		if msg, err = l.answer.Message(now, l.maxAnswer()); err != nil {
			return nil, err
		}
		// A name asked in UTF-8 was resolved as punycode.
		for _, rr := range msg.Answer {
			if header := rr.Header(); header.Name == msg.Question[0].Name {
				header.Name = asked
			}
		}
	}
	msg.Id, msg.RecursionDesired, msg.CheckingDisabled = l.id, l.recursionDesired, l.checkingDisabled
	msg.Question = []dns.Question{{Name: asked, Qtype: l.qtype, Qclass: l.qclass}}
	msg.Compress = true
	if l.soa {
		msg.Ns = []dns.RR{denialSOA()}
	}
	if l.edns {
		opt := msg.SetEdns0(maxDatagram, l.dnssecOK).IsEdns0()
		if l.blockedBy != "" {
			opt.Option = []dns.EDNS0{&dns.EDNS0_EDE{InfoCode: dns.ExtendedErrorCodeBlocked, ExtraText: l.blockedBy}}
		}
	}
	return msg, nil
}
