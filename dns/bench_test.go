package dns

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/miekg/dns"
)

func BenchmarkInline(b *testing.B) {
	for kind, name := range map[string]string{"cached": "a.test", "denied": "bad.test"} {
		b.Run(kind, func(b *testing.B) {
			handle := inline(b, name)
			b.ReportAllocs()
			for b.Loop() {
				handle()
			}
		})
	}
}

// BenchmarkUDP keeps 64 queries in flight over loopback. Its figures include
// the client's work and, for new names, the upstream's.
func BenchmarkUDP(b *testing.B) {
	fixed := func(name string) func(int) []byte {
		packet := pack(b, question(name, dns.TypeA))
		return func(int) []byte { return packet }
	}
	for kind, query := range map[string]func(int) []byte{
		"cached": fixed("a.test"),
		"denied": fixed("bad.test"),
		"new":    func(i int) []byte { return pack(b, question(fmt.Sprintf("n%d.test", i), dns.TypeA)) },
	} {
		b.Run(kind, func(b *testing.B) {
			const window = 64
			conn := start(b, setup{Config: Config{Addrs: []netip.AddrPort{wildcard}}}).dial("udp", picky)
			conn.UDPSize = dns.MinMsgSize
			conn.exchange(question("a.test", dns.TypeA))
			for i := range window {
				conn.send(query(i))
			}
			for i := window; b.Loop(); i++ {
				conn.receive()
				conn.send(query(i))
			}
			b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "queries/s")
		})
	}
}
