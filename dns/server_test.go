package dns

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/miekg/dns"
	"go.uber.org/zap"

	"fastlet-egress/internal/resolver/resolvertest"
)

var wildcard = netip.MustParseAddrPort("0.0.0.0:0")

// A connected socket takes replies only from the address that it sent to.
func TestRepliesLeaveFromTheAddressAsked(t *testing.T) {
	r := start(t, setup{Config: Config{Addrs: []netip.AddrPort{wildcard}}})
	for _, gateway := range []string{"127.0.7.1", "127.0.8.1"} {
		conn := dial(t, "udp", picky, netip.AddrPortFrom(netip.MustParseAddr(gateway), r.Addrs()[0].Port()))
		conn.expect("a.test", dns.TypeA, addrOfA)
		conn.expect("bad.test", dns.TypeA, denied)
	}
}

func TestIPv6Listeners(t *testing.T) {
	probe, err := net.ListenPacket("udp6", "[::1]:0")
	if err != nil {
		t.Skip("no IPv6 loopback:", err)
	}
	probe.Close()
	overBothTransports(t, func(t *testing.T, network string) {
		loopback := netip.IPv6Loopback()
		r := start(t, setup{Config: Config{Addrs: []netip.AddrPort{netip.AddrPortFrom(loopback, 0), netip.MustParseAddrPort("[::]:0")}}})
		for _, addr := range r.Addrs() {
			dial(t, network, loopback, netip.AddrPortFrom(loopback, addr.Port())).expect("a.test", dns.TypeA, addrOfA)
		}
	})
}

func TestAPortInUseIsAnError(t *testing.T) {
	r := start(t, setup{Config: Config{Addrs: []netip.AddrPort{wildcard}}})
	_, err := Listen(Config{Addrs: r.Addrs()}, r.fake, new(instantResolver), &r.events, nil, zap.NewNop())
	if !errors.Is(err, syscall.EADDRINUSE) || !strings.Contains(err.Error(), r.Addrs()[0].String()) {
		t.Errorf("got %v", err)
	}
	r.dial("udp", picky).expect("a.test", dns.TypeA, addrOfA)
}

func TestStoppingEndsLookupsAndFreesSockets(t *testing.T) {
	descriptors := func() int {
		entries, err := os.ReadDir("/proc/self/fd")
		if err != nil {
			t.Fatal(err)
		}
		return len(entries)
	}
	r := start(t, setup{Config: Config{Addrs: []netip.AddrPort{wildcard}}})
	r.dial("udp", picky).post("slow1.test")
	r.dial("tcp", picky).post("slow2.test")
	idle := r.dial("tcp", picky)
	idle.expect("bad.test", dns.TypeA, denied)
	resolvertest.Eventually(t, "both wait", func() bool { return len(r.upstream.Queries()) == 2 })
	before := descriptors()
	r.stop()
	idle.expectClosed()
	if freed := before - descriptors(); freed < queuesPerWildcard || r.resolving.InUse()+r.connections.InUse() != 0 {
		t.Errorf("%d descriptors freed, %d lookups and %d connections left", freed, r.resolving.InUse(), r.connections.InUse())
	}
}

func TestTCPPipelining(t *testing.T) {
	conn := start(t, setup{}).dial("tcp", picky)
	conn.post("slow.test")
	waiting := map[string]bool{}
	for i := range 50 {
		name := fmt.Sprintf("n%d.test.", i)
		waiting[name] = true
		conn.post(name)
	}
	if err := conn.Conn.Conn.(*net.TCPConn).CloseWrite(); err != nil {
		t.Fatal(err)
	}
	for range 50 {
		delete(waiting, unpack(t, conn.receive()).Answer[0].Header().Name)
	}
	if len(waiting) > 0 {
		t.Errorf("no reply for %v", waiting)
	}
}

func TestTCPTimeLimits(t *testing.T) {
	const short = 500 * time.Millisecond
	t.Run("idle", func(t *testing.T) {
		start(t, setup{Config: Config{IdleTimeout: short}}).dial("tcp", picky).expectClosed()
	})
	t.Run("half a query", func(t *testing.T) {
		conn := start(t, setup{Config: Config{TransferTimeout: short}}).dial("tcp", picky)
		if _, err := conn.Conn.Conn.Write([]byte{0, 30, 1}); err != nil {
			t.Fatal(err)
		}
		conn.expectClosed()
	})
	t.Run("replies never read", func(t *testing.T) {
		r := start(t, setup{Config: Config{TransferTimeout: short}})
		r.dial("udp", picky).exchange(question("many500.test", dns.TypeA))
		conn, packet := r.dial("tcp", picky), pack(t, question("many500.test", dns.TypeA))
		resolvertest.Eventually(t, "the server gives up", func() bool {
			_, err := conn.Write(packet)
			return err != nil
		})
		if r.metric("egress_dns_reply_failed_total", "answer") == 0 {
			t.Error("the lost reply was not counted")
		}
	})
}
