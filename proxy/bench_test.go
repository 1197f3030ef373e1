package proxy

import (
	"context"
	"io"
	"net"
	"net/netip"
	"testing"

	"fastlet-egress/internal/events"
	"fastlet-egress/internal/policy"
)

// The clients and origins share the process, so their cost is in these figures.

func BenchmarkIdleRelays(b *testing.B) {
	if b.N > 1 {
		b.Skip("run with -benchtime 1x")
	}
	b.ReportMetric(float64(idleRelays(b, DefaultMaxRelays))/(1<<20), "MiB")
}

func BenchmarkThroughput(b *testing.B) {
	_, client, origin := openRelay(b)
	chunk, into := make([]byte, 1<<20), make([]byte, 1<<20)
	b.SetBytes(int64(len(chunk)))
	b.ReportAllocs()
	go func() {
		for err := error(nil); err == nil; {
			_, err = origin.Write(chunk)
		}
	}()
	for b.Loop() {
		_, err := io.ReadFull(client, into)
		must(b, err)
	}
}

func BenchmarkRoundTrip(b *testing.B) {
	_, client, origin := openRelay(b)
	b.ReportAllocs()
	go echo(origin.TCPConn)
	message := make([]byte, 64)
	for b.Loop() {
		_, _ = client.Write(message)
		_, err := io.ReadFull(client, message)
		must(b, err)
	}
}

// constant stands in for DNS, the recorder and the dialer without keeping notes.
type constant struct {
	answer policy.Resolution
	origin netip.AddrPort
}

func (c constant) Addresses(context.Context, policy.Name, bool) (policy.Resolution, error) {
	return c.answer, nil
}

func (c constant) CachedAddresses(policy.Name, bool) (policy.Resolution, bool) { return c.answer, true }

func (constant) IsNXDomain(context.Context, policy.Name) bool { return false }

func (constant) Record(events.Event) {}

func (constant) Meter(string, events.Target) *events.Meter { return nil }

func (c constant) Dial(ctx context.Context, _ netip.AddrPort, writesFirst bool) (*net.TCPConn, error) {
	return directDialer{}.connect(ctx, c.origin, writesFirst)
}

func BenchmarkConnection(b *testing.B) {
	to := netip.MustParseAddrPort("192.0.2.1:443")
	var origin netip.AddrPort
	w := newWorld(b, configured(Config{Sidecar: true}), func(s *Server) {
		origin = addrPortOf(s.subjects.(*world).origin.Addr())
		stub := constant{policy.Resolution{Addrs: []policy.TimedAddr{{Addr: to.Addr()}}}, origin}
		s.resolver, s.recorder, s.dialer, s.timeouts = stub, stub, stub, defaultTimeouts()
		s.destination = func(*socket) (netip.AddrPort, error) { return to, nil }
	})
	w.bind(loopback.Addr(), "deny", "allow a.test")
	go func() {
		for conn, err := w.origin.AcceptTCP(); err == nil; conn, err = w.origin.AcceptTCP() {
			go echo(conn)
		}
	}()
	first := []byte(hello("a.test"))
	for path, addr := range map[string]netip.AddrPort{"direct": origin, "proxied": w.server.Addrs()[0]} {
		b.Run(path, func(b *testing.B) {
			b.ReportAllocs()
			reply := make([]byte, len(first))
			for b.Loop() {
				conn, err := net.DialTCP("tcp", nil, net.TCPAddrFromAddrPort(addr))
				must(b, err)
				_, _ = conn.Write(first)
				_, err = io.ReadFull(conn, reply)
				must(b, err)
				conn.Close()
			}
		})
	}
}

func echo(conn *net.TCPConn) {
	defer conn.Close()
	buf := make([]byte, 2048)
	for n, err := conn.Read(buf); err == nil; n, err = conn.Read(buf) {
		_, _ = conn.Write(buf[:n])
	}
}
