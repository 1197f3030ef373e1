package dns

import (
	"bytes"
	"net"
	"slices"
	"testing"

	"github.com/miekg/dns"
)

func TestTruncation(t *testing.T) {
	r := start(t, setup{})
	for _, c := range []struct {
		network, name string
		edns          uint16
		limit, whole  int // whole is the number of addresses if all fit
	}{
		{"udp", "many20.test", 0, 512, 20},
		{"udp", "many20.test", 100, 512, 20},
		{"udp", "MANY50.test", 0, 512, 0},
		{"udp", "MANY50.test", 1232, 1232, 50},
		{"udp", "many50.test", 840, 840, 50},
		{"udp", "many50.test", 839, 839, 0},
		{"udp", "many200.test", 4096, 4096, 200},
		{"udp", "many400.test", 65535, 4096, 0},
		{"tcp", "many400.test", 512, 65535, 400},
	} {
		query, conn := question(c.name, dns.TypeA), r.dial(c.network, picky)
		if c.edns > 0 {
			query.SetEdns0(c.edns, false)
		}
		conn.send(pack(t, query))
		packet := conn.receive()
		reply := unpack(t, packet)
		if len(packet) > c.limit || reply.Truncated != (c.whole == 0) || c.whole > 0 && len(reply.Answer) != c.whole ||
			(reply.IsEdns0() != nil) != (c.edns > 0) || reply.Question[0] != query.Question[0] {
			t.Errorf("%+v: %d bytes, %d addresses, %v", c, len(packet), len(reply.Answer), &reply.MsgHdr)
		}
	}
}

func TestEDNS(t *testing.T) {
	r := start(t, setup{})
	conn := r.dial("udp", picky)
	query := question("A.test", dns.TypeA).SetEdns0(4000, true)
	query.CheckingDisabled = true
	query.IsEdns0().Option = []dns.EDNS0{
		&dns.EDNS0_SUBNET{Code: dns.EDNS0SUBNET, Family: 1, SourceNetmask: 24, Address: net.IPv4(198, 51, 100, 0)},
		&dns.EDNS0_LOCAL{Code: dns.EDNS0LOCALSTART, Data: []byte("secret")},
	}
	reply := conn.exchange(query)
	if opt := reply.IsEdns0(); len(reply.Answer) != 1 || !reply.CheckingDisabled || !opt.Do() || len(opt.Option) > 0 {
		t.Errorf("the reply is %v", reply)
	}
	sent := r.upstream.Queries()[0]
	if opt := sent.IsEdns0(); sent.Question[0].Name != "a.test." || !sent.CheckingDisabled || !opt.Do() || len(opt.Option) > 0 {
		t.Errorf("the upstream got %v", sent.Msg)
	}

	query.IsEdns0().SetVersion(1)
	if reply := conn.exchange(query); reply.Rcode != dns.RcodeBadVers || reply.IsEdns0().Version() != 0 || len(reply.Answer) > 0 {
		t.Errorf("version 1 got %v", reply)
	}
}

func TestAnOddPacketCostsOnlyItself(t *testing.T) {
	const ignored = -1
	changed := func(change func(*dns.Msg)) []byte {
		msg := question("odd.test", dns.TypeA)
		change(msg)
		return pack(t, msg)
	}
	good := changed(func(*dns.Msg) {})
	cases := map[string]struct {
		packet []byte
		rcode  int
	}{
		"empty":          {nil, ignored},
		"short":          {good[:11], ignored},
		"a response":     {changed(func(m *dns.Msg) { m.Response = true }), ignored},
		"header only":    {good[:12], dns.RcodeFormatError},
		"cut name":       {good[:15], dns.RcodeFormatError},
		"no class":       {good[:len(good)-2], dns.RcodeFormatError},
		"pointer loop":   {slices.Concat(good[:12], []byte{0xc0, 12, 0, 1, 0, 1}), dns.RcodeFormatError},
		"oversized":      {slices.Concat(good, bytes.Repeat([]byte{0}, 9000)), dns.RcodeFormatError},
		"no question":    {changed(func(m *dns.Msg) { m.Question = nil }), dns.RcodeFormatError},
		"two questions":  {changed(func(m *dns.Msg) { m.Question = append(m.Question, m.Question...) }), dns.RcodeFormatError},
		"two OPTs":       {changed(func(m *dns.Msg) { m.SetEdns0(512, false).SetEdns0(512, false) }), dns.RcodeFormatError},
		"with an answer": {changed(func(m *dns.Msg) { m.Answer = []dns.RR{denialSOA()} }), dns.RcodeFormatError},
		"an update":      {changed(func(m *dns.Msg) { m.Opcode = dns.OpcodeUpdate }), dns.RcodeNotImplemented},
		"class CH":       {changed(func(m *dns.Msg) { m.Question[0].Qclass = dns.ClassCHAOS }), dns.RcodeRefused},
	}
	overBothTransports(t, func(t *testing.T, network string) {
		r := start(t, setup{})
		conn := r.dial(network, picky)
		for name, c := range cases {
			conn.send(c.packet)
			if c.rcode != ignored {
				if packet := conn.receive(); unpack(t, packet).Rcode != c.rcode || !bytes.HasPrefix(packet, c.packet[:2]) {
					t.Errorf("%s: got %v", name, unpack(t, packet))
				}
			}
			conn.expect("a.test", dns.TypeA, addrOfA)
		}
		if got := len(r.upstream.Queries()); got != 1 {
			t.Errorf("the upstream got %d queries, want only the good one", got)
		}
	})
}
