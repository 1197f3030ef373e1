//go:build memory

package memory

import (
	"encoding/binary"
	"fmt"
	"net"
	"strings"
	"time"

	"github.com/miekg/dns"

	"fastlet-egress/verify/lab"
)

// largeResolver answers from the lab's zone, and under some domains with the
// largest answers that DNS can carry. It writes their address records itself,
// because the lab's own resolvers would take longer over them than the daemon.
const largeResolver = "192.0.2.55"

const (
	// A name under wideDomain has as many addresses as fit in a message.
	wideDomain = "wide.test."
	// A name under slowDomain has them too, after a delay that lets lookups pile up.
	slowDomain = "slow.test."
	// A name under chainDomain leads through long CNAMEs to 2,000 addresses.
	chainDomain = "chain.test."
	// A name under singleDomain has one address of its own.
	singleDomain = "single.test."

	slowAnswerDelay = 500 * time.Millisecond
)

// longName is the nth name of almost the greatest length under a domain. Its
// bytes are not printable, so as text it is four times as long again.
func longName(n int, domain string) string {
	label := strings.Repeat(`\255`, 56)
	return fmt.Sprintf("%d.%s.%s.%s.%s.%s", n, label, label, label, label, domain)
}

func serveLargeAnswers(l *lab.Lab) {
	l.World.AddAddress(largeResolver)
	packets := l.World.ListenUDP(lab.HostPort(largeResolver, 53))
	_ = packets.SetReadBuffer(4 << 20) // a smaller buffer only costs retries
	go func() {
		for wire := make([]byte, 4096); ; {
			size, from, err := packets.ReadFromUDPAddrPort(wire)
			if err != nil {
				return // the test has ended
			}
			_, _ = packets.WriteToUDPAddrPort(answer(l.World.Zone, wire[:size], false), from)
		}
	}()
	listener := l.World.Listen(lab.HostPort(largeResolver, 53))
	go func() {
		for {
			socket, err := listener.Accept()
			if err != nil {
				return // the test has ended
			}
			go answerOverTCP(l.World.Zone, socket)
		}
	}()
}

// answerOverTCP returns when the daemon closes the connection.
func answerOverTCP(zone *lab.Zone, socket net.Conn) {
	conn := &dns.Conn{Conn: socket}
	defer conn.Close()
	for {
		wire, err := conn.ReadMsgHeader(nil)
		if err != nil {
			return
		}
		if _, err := conn.Write(answer(zone, wire, true)); err != nil {
			return
		}
	}
}

func answer(zone *lab.Zone, wire []byte, overTCP bool) []byte {
	query := new(dns.Msg)
	if query.Unpack(wire) != nil || len(query.Question) != 1 {
		return nil
	}
	name := strings.ToLower(query.Question[0].Name)
	under := func(domain string) bool { return strings.HasSuffix(name, "."+domain) }
	reply := new(dns.Msg).SetReply(query)
	reply.RecursionAvailable = true
	switch {
	case under(singleDomain):
		return withAddresses(reply, name, 1)
	case !under(wideDomain) && !under(slowDomain) && !under(chainDomain):
		return pack(zone.Answer(query))
	case !overTCP:
		reply.Truncated = true
		return pack(reply)
	case under(chainDomain):
		return withAddresses(withChain(reply), name, 2000)
	case under(slowDomain):
		time.Sleep(slowAnswerDelay)
	}
	return withAddresses(reply, name, 4000)
}

const chainEnd = "end.test."

func withChain(reply *dns.Msg) *dns.Msg {
	const links = 10
	owner := reply.Question[0].Name
	for link := 1; link <= links; link++ {
		target := longName(link, "link.test.")
		if link == links {
			target = chainEnd
		}
		header := dns.RR_Header{Name: owner, Rrtype: dns.TypeCNAME, Class: dns.ClassINET, Ttl: 300}
		reply.Answer = append(reply.Answer, &dns.CNAME{Hdr: header, Target: target})
		owner = target
	}
	return reply
}

// withAddresses packs a reply, and appends count A records for the last name in
// it. The number that starts name chooses their place in 198.18.0.0/15.
func withAddresses(reply *dns.Msg, name string, count int) []byte {
	const headerSize, answerCountAt, pointer = 12, 6, 0xc000
	wire, ownerAt := pack(reply), headerSize
	if len(reply.Answer) > 0 {
		ownerAt = len(wire) - len(chainEnd) - 1
	}
	var block int
	_, _ = fmt.Sscanf(name, "%d.", &block) // any other name gets the first block
	for n := range count {
		wire = binary.BigEndian.AppendUint16(wire, uint16(pointer|ownerAt))
		wire = append(wire, "\x00\x01\x00\x01\x00\x00\x01\x2c\x00\x04"...) // A, IN, 300 s, 4 bytes
		wire = binary.BigEndian.AppendUint32(wire, 198<<24|18<<16|uint32(block*count+n)%(1<<17))
	}
	binary.BigEndian.PutUint16(wire[answerCountAt:], uint16(len(reply.Answer)+count))
	return wire
}

func pack(message *dns.Msg) []byte {
	wire, err := message.Pack()
	if err != nil {
		panic(err) // the test has built a bad message
	}
	return wire
}
