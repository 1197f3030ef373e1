package lab

import (
	"net"
	"net/http"
	"net/netip"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"
)

const (
	// UDPPort echoes datagrams on every address of the World.
	UDPPort = 4000
	// BannerPort sends Banner before the client has said anything, and then echoes.
	BannerPort = 22
	// Banner is what BannerPort says.
	Banner = "SSH-2.0-lab\r\n"
)

// World is everything beyond the pod. It answers on every address of the
// documentation, benchmark and most private ranges, and keeps a record of what
// arrives. TCP ports 25, 80, 443, 853, 8080 and 8443 are origins: see ServeOrigin.
type World struct {
	*Host

	Zone      *Zone     // what Resolver and Resolver2 answer from
	Resolver  *Resolver // at Resolver1
	Resolver2 *Resolver
	CA        *CA
	Mux       *http.ServeMux // of the HTTP and TLS origins

	connections, datagrams journal[Arrival]
	requests               journal[Request]
	lastHeaders            sync.Map // http.Header by the request's host
	udpServers             journal[udpServer]
}

// Arrival is a connection or datagram that reached the World. Its source is
// the pod's address if it was masqueraded.
type Arrival struct {
	From, To netip.AddrPort
	Data     string // the first bytes of a datagram
}

func newWorld(host *Host) *World {
	host.lab.t.Helper()
	ca := newCA(host.lab, "egress lab CA", filepath.Join(host.lab.Dir, "ca.pem"))
	w := &World{Host: host, Zone: new(Zone), CA: ca, Mux: http.NewServeMux()}
	w.Own("203.0.113.0/24", "198.51.100.0/24", "198.18.0.0/15",
		"10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/16", "192.168.0.0/16", "169.254.10.0/24")
	// A forged source that is one of those has to arrive, if the pod lets it out.
	w.Sysctl("net/ipv4/conf/all/accept_local", "1")
	if host.lab.layout.ipv6 {
		w.Own("2001:db8:1::/48", "fd00:1::/32")
		w.Sysctl("net/ipv6/ip_nonlocal_bind", "1")
	}
	w.Resolver, w.Resolver2 = w.AddResolver(Resolver1, w.Zone), w.AddResolver(Resolver2, w.Zone)
	w.Mux.HandleFunc("/", greet)
	w.Mux.HandleFunc("/bytes/{count}", sendBytes)
	w.ServeOrigin(25, 80, 443, 853, 8080, 8443)
	w.Serve(BannerPort, func(conn net.Conn) {
		w.noteConnection(conn)
		if _, err := conn.Write([]byte(Banner)); err == nil {
			Echo(conn)
		}
	})
	w.ServeUDP(UDPPort, 443, 853)
	return w
}

// Own makes the World answer on every address of more ranges.
func (w *World) Own(cidrs ...string) {
	w.lab.t.Helper()
	for _, cidr := range cidrs {
		prefix, err := netip.ParsePrefix(cidr)
		w.lab.must(err)
		w.lab.must(w.onLink("lo", func(lo netlink.Link) error {
			return netlink.RouteReplace(&netlink.Route{
				LinkIndex: lo.Attrs().Index, Dst: netipx.PrefixIPNet(prefix),
				Table: unix.RT_TABLE_LOCAL, Type: unix.RTN_LOCAL, Scope: netlink.SCOPE_HOST,
			})
		}))
	}
}

// Connections lists the TCP connections that origins accepted, oldest first.
func (w *World) Connections() []Arrival { return w.connections.all() }

// Requests lists the HTTP requests that origins served.
func (w *World) Requests() []Request { return w.requests.all() }

// Datagrams lists all that has arrived for an address at the UDP echo ports.
func (w *World) Datagrams(to string) []Arrival {
	w.drainUDP()
	return slices.DeleteFunc(w.datagrams.all(), func(a Arrival) bool { return a.To.Addr().String() != to })
}

// Dialled reports whether an origin accepted a connection to this address.
func (w *World) Dialled(address string) bool {
	return slices.ContainsFunc(w.Connections(), func(a Arrival) bool { return a.To.Addr().String() == address })
}

func (w *World) noteConnection(conn net.Conn) {
	w.connections.add(Arrival{
		From: unmap(conn.RemoteAddr().(*net.TCPAddr).AddrPort()),
		To:   unmap(conn.LocalAddr().(*net.TCPAddr).AddrPort()),
	})
}

// drainUDP returns once the echo servers have dealt with all that had arrived.
// Each reads its socket in order, so it asks them from inside the World.
func (w *World) drainUDP() {
	for _, server := range w.udpServers.all() {
		if flow, outcome := w.open("udp", "", "127.0.0.1", server.port, Patience); outcome == Passes {
			// A flood may have filled the socket, so ask until there is room.
			poll(func() bool { return flow.exchange(probeData(), time.Second) == Passes })
			flow.Close()
		}
	}
}

func unmap(a netip.AddrPort) netip.AddrPort { return netip.AddrPortFrom(a.Addr().Unmap(), a.Port()) }

// journalLimit keeps floods and benchmarks from filling memory.
const journalLimit = 1 << 18

// journal is a list that servers add to while a test reads it. Once full, it
// forgets its older half.
type journal[E any] struct {
	mu      sync.Mutex
	entries []E
}

func (j *journal[E]) add(entry E) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if len(j.entries) == journalLimit {
		j.entries = slices.Delete(j.entries, 0, journalLimit/2)
	}
	j.entries = append(j.entries, entry)
}

func (j *journal[E]) all() []E {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.Clone(j.entries)
}
