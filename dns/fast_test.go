package dns

import (
	"encoding/binary"
	"math/rand/v2"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"
)

var sources = []netip.Addr{picky, open, refusing, tenant, stranger}

// checkPaths answers a packet, checks what holds for every reply, and holds the
// fast path to the general one. It reports whether the fast path took the packet.
func checkPaths(t *testing.T, s *Server, source netip.Addr, packet []byte, overTCP bool) bool {
	var l lookup
	if !s.begin(&l, source, packet, overTCP) {
		return false
	}
	if l.waits() {
		s.finish(t.Context(), &l)
	}
	defer s.release(&l)
	reply := s.appendReply(nil, &l)
	got := unpack(t, reply)
	if len(reply) > l.maxReply() || !got.Response || got.Id != binary.BigEndian.Uint16(packet) || !l.verdict.Allowed && len(got.Answer) > 0 {
		t.Fatalf("%x got %d bytes: %v", packet, len(reply), got)
	}
	if !l.fastPath {
		return false
	}

	general := l
	rcode := general.parseGeneral(packet)
	general.overTCP, general.fastPath = overTCP, true
	if rcode != dns.RcodeSuccess || general.request != l.request {
		t.Fatalf("%x is read as %+v, but by miekg/dns as %+v (rcode %d)", packet, l.request, general.request, rcode)
	}
	general.fastPath = false
	want := unpack(t, s.appendReply(nil, &general))
	// The case of names in records depends on how they are compressed.
	if got.Question[0] != want.Question[0] || !strings.EqualFold(got.String(), want.String()) {
		t.Fatalf("%x: the fast path replies\n%v\nand the general one\n%v", packet, got, want)
	}
	return true
}

func randomQuery(t testing.TB, rng *rand.Rand) []byte {
	long := strings.Repeat(strings.Repeat("x", 63)+".", 3) + strings.Repeat("y", 56) + ".test"
	names := []string{
		"a.test", "bad.test", "a.example", "alias.test", "cloaked.test", "gone.test", "broken.test", "svc.test",
		"many29.test", "many30.test", "many80.test", "_x-1.test", "a.cluster.local", "malware.test", `a\.b.test`, ".", long,
	}
	types := []uint16{dns.TypeA, dns.TypeA, dns.TypeA, dns.TypeAAAA, dns.TypeHTTPS, dns.TypeTXT, dns.TypeANY, dns.TypeAXFR}
	coin := func() bool { return rng.IntN(2) == 0 }

	name := strings.Map(func(c rune) rune {
		if 'a' <= c && c <= 'z' && coin() {
			return c - 'a' + 'A'
		}
		return c
	}, names[rng.IntN(len(names))])
	msg := question(name, types[rng.IntN(len(types))])
	msg.Id, msg.RecursionDesired, msg.CheckingDisabled, msg.AuthenticatedData = uint16(rng.Uint32()), coin(), coin(), coin()
	if coin() {
		opt := msg.SetEdns0(uint16(rng.IntN(1500)), coin()).IsEdns0()
		for range rng.IntN(3) {
			codes := []uint16{dns.EDNS0COOKIE, dns.EDNS0PADDING, dns.EDNS0SUBNET}
			opt.Option = append(opt.Option, &dns.EDNS0_LOCAL{Code: codes[rng.IntN(len(codes))], Data: make([]byte, rng.IntN(10))})
		}
	}
	packet := pack(t, msg)
	switch rng.IntN(8) {
	case 0:
		packet = packet[:rng.IntN(len(packet))]
	case 1:
		packet = append(packet, 0)
	case 2, 3:
		packet[rng.IntN(len(packet))] ^= 1 << rng.IntN(8)
	}
	return packet
}

func TestFastPathAgreesWithGeneralPath(t *testing.T) {
	const rounds = 4000
	r, rng := listen(t, setup{resolver: new(instantResolver)}), rand.New(rand.NewPCG(1, 2))
	fast := 0
	for range rounds {
		r.clock.Advance(20 * time.Millisecond)
		if checkPaths(t, r.Server, sources[rng.IntN(len(sources))], randomQuery(t, rng), rng.IntN(4) == 0) {
			fast++
		}
	}
	if fast < rounds/3 || fast > rounds*3/4 {
		t.Errorf("the fast path took %d of %d packets, so one path was hardly tried", fast, rounds)
	}
}

func FuzzQuery(f *testing.F) {
	rng := rand.New(rand.NewPCG(3, 4))
	for i := range 40 {
		f.Add(uint8(i), i%4 == 0, randomQuery(f, rng))
	}
	r := listen(f, setup{resolver: new(instantResolver)})
	f.Fuzz(func(t *testing.T, source uint8, overTCP bool, packet []byte) {
		checkPaths(t, r.Server, sources[int(source)%len(sources)], packet, overTCP)
		r.fake.leased.Clear()
	})
}

// inline returns a function that handles one query as the UDP loop does, once
// its answer is cached and leased.
func inline(t testing.TB, name string) func() {
	r := start(t, setup{})
	query := question(name, dns.TypeA).SetEdns0(1232, false)
	r.dial("udp", picky).exchange(query)
	packet, buf := pack(t, query), make([]byte, 0, maxDatagram)
	return func() {
		var l lookup
		if !r.begin(&l, picky, packet, false) || l.waits() {
			t.Fatal("not answered inline")
		}
		r.appendReply(buf, &l)
	}
}

func TestFastPathAllocatesOnlyTheName(t *testing.T) {
	for _, name := range []string{"alias.test", "bad.test"} {
		if allocs := testing.AllocsPerRun(1000, inline(t, name)); allocs > 1 {
			t.Errorf("%s costs %v allocations", name, allocs)
		}
	}
}
