package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/net/ipv4"

	"fastlet-egress/verify/lab"
)

// cachedLookups asks for one allowed name, whose answer is cached and leased.
func cachedLookups(t lab.T, p plan) func() float64 {
	l := startPod(t)
	l.World.Zone.AddTTL("cached.test", 300, lab.Web)
	box := l.Sandbox("bench").Activate(lab.DefaultDeny(lab.Allow("cached.test")))
	box.Resolves("cached.test", lab.Web)
	return func() float64 { return lookupRate(t, box, p.duration, func() string { return "cached" }) }
}

// newNameLookups asks for names that all need the upstream and a new lease.
func newNameLookups(t lab.T, p plan) func() float64 {
	l := startPod(t)
	var answered atomic.Uint32
	l.World.Resolver.Handle(func(query *dns.Msg) *dns.Msg {
		n, reply := answered.Add(1), new(dns.Msg).SetReply(query)
		reply.Answer = []dns.RR{&dns.A{
			Hdr: dns.RR_Header{Name: query.Question[0].Name, Rrtype: dns.TypeA, Class: dns.ClassINET, Ttl: 60},
			A:   net.IPv4(198, 18+byte(n>>16&1), byte(n>>8), byte(n)),
		}}
		return reply
	})
	box := l.Sandbox("bench").Activate(lab.DefaultDeny(lab.Allow("*.test")))
	asked := 0
	return func() float64 {
		rate := lookupRate(t, box, p.duration, func() string { asked++; return "n" + strconv.Itoa(asked) })
		box.Passes(box.Lookup(fmt.Sprintf("check%d.test", asked)).Addresses()[0], 443)
		return rate
	}
}

// window is how many queries are kept in flight.
const window = 32

// lookupRate asks for LABEL.test over UDP for a while, and returns the answers a
// second. Any query that is lost or gets no address fails the row.
func lookupRate(t lab.T, box *lab.Sandbox, duration time.Duration, label func() string) float64 {
	must := func(err error) {
		if errors.Is(err, os.ErrDeadlineExceeded) {
			t.Fatalf("a lookup was lost")
		} else if err != nil {
			t.Fatalf("lookups: %v", err)
		}
	}
	socket, err := box.DialContext(context.Background(), "udp", lab.HostPort(lab.Gateway, 53))
	must(err)
	defer socket.Close()
	began := time.Now()
	must(socket.SetDeadline(began.Add(duration + lab.Patience)))
	// Batches keep the load's own share of the processors small.
	conn, queries, replies := ipv4.NewPacketConn(socket.(*net.UDPConn)), batch(), batch()

	sent, answered := 0, 0
	for sent == 0 || answered < sent {
		if free := window - (sent - answered); sent == 0 || time.Since(began) < duration {
			for i := range free {
				queries[i].Buffers[0] = appendQuery(queries[i].Buffers[0][:0], uint16(sent+i), label())
			}
			count, err := conn.WriteBatch(queries[:free], 0)
			must(err)
			sent += count
		}
		count, err := conn.ReadBatch(replies, 0)
		must(err)
		for _, reply := range replies[:count] {
			header := reply.Buffers[0]
			if rcode := int(header[3] & 0xf); rcode != dns.RcodeSuccess || binary.BigEndian.Uint16(header[6:]) == 0 {
				t.Fatalf("a lookup got %s and no address", dns.RcodeToString[rcode])
			}
		}
		answered += count
	}
	return float64(answered) / time.Since(began).Seconds()
}

func batch() []ipv4.Message {
	messages := make([]ipv4.Message, window)
	for i := range messages {
		messages[i].Buffers = [][]byte{make([]byte, dns.MinMsgSize)}
	}
	return messages
}

// appendQuery writes a recursive query for the A records of LABEL.test.
func appendQuery(wire []byte, id uint16, label string) []byte {
	wire = binary.BigEndian.AppendUint16(wire, id)
	wire = append(wire, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0, byte(len(label)))
	return append(append(wire, label...), "\x04test\x00\x00\x01\x00\x01"...)
}
