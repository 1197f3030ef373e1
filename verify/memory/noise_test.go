//go:build memory

package memory

import (
	"context"
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/sys/unix"

	"fastlet-egress/verify/lab"
)

// A noise is what one kind of noisy sandbox does, round after round. A round
// reports whether it got anything done, as the daemon may refuse it or be down.
type noise struct {
	name   string
	policy string // empty for a slot that is never bound
	round  func(ctx context.Context, box *lab.Sandbox, number int) bool
}

var noises = []noise{
	{"large_answers", everyName, func(ctx context.Context, box *lab.Sandbox, number int) bool {
		return burst(ctx, box, number*256, 256) > 0
	}},
	{"long_chains", everyName, func(_ context.Context, box *lab.Sandbox, number int) bool {
		return lookUp(box, longName(number, chainDomain))
	}},
	{"new_names", everyName, floodLookups},
	{"denied_names", lab.DefaultDeny(), floodLookups},
	{"unbound_lookups", "", floodLookups},
	{"unread_answers", everyName, holding(32, askWithoutReading)},
	{"stalled_relays", proxiedPolicy, holding(256, func(ctx context.Context, box *lab.Sandbox) (net.Conn, error) {
		return stalledRelay(ctx, box, 128<<10, true)
	})},
	{"unfinished_preambles", proxiedPolicy, holding(256, unfinishedPreamble)},
	{"short_relays", proxiedPolicy, func(ctx context.Context, box *lab.Sandbox, _ int) bool {
		return inParallel(32, func(int) bool {
			conn, err := stalledRelay(ctx, box, 1, false)
			return err == nil && conn.Close() == nil
		}) > 0
	}},
	{"new_flows", lab.DefaultAllow(), floodFlows(func(_, n int) netip.AddrPort {
		return netip.AddrPortFrom(netip.MustParseAddr(lab.Web2), uint16(10_000+n))
	})},
	{"new_destinations", lab.DefaultAllow(), floodFlows(func(round, n int) netip.AddrPort { // each asks for a flow record too
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte{198, 19, byte(round), byte(n)}), uint16(10_000+n))
	})},
	{"fragments", lab.DefaultDeny(), floodFragments},
	{"unbound_fragments", "", floodFragments},
	{"forged_macs", lab.DefaultDeny(), floodMACs},
	{"policy_changes", lab.DefaultDeny(), func(_ context.Context, box *lab.Sandbox, number int) bool {
		return box.PutPolicyDropping(manyPortRules(number)).Status/100 == 2
	}},
}

// decryptedPrefix starts the names of the noises whose sandboxes need a vault.
const decryptedPrefix = "decrypted_"

func (p *pod) decryptedNoises() (kinds []noise) {
	for _, name := range []string{"unread_downloads", "unfinished_bodies"} {
		kinds = append(kinds, noise{decryptedPrefix + name, vaultPolicy, holding(64, func(ctx context.Context, box *lab.Sandbox) (net.Conn, error) {
			return p.decrypted(ctx, box, boundName, stalledRequests[name]...)
		})})
	}
	return kinds
}

// holding makes a round that opens count connections, and keeps them for a while.
func holding(count int, open func(context.Context, *lab.Sandbox) (net.Conn, error)) func(context.Context, *lab.Sandbox, int) bool {
	return func(ctx context.Context, box *lab.Sandbox, _ int) bool {
		return inParallel(count, func(int) bool {
			conn, err := open(ctx, box)
			if err != nil {
				return false
			}
			defer conn.Close()
			pause(ctx, 3*time.Second)
			return true
		}) > 0
	}
}

// packetsARound is the size of each round of a flood.
const packetsARound = 500

// floodLookups asks for new names, and waits for no reply.
func floodLookups(ctx context.Context, box *lab.Sandbox, number int) bool {
	socket, err := box.DialContext(ctx, "udp", lab.HostPort(lab.Gateway, 53))
	if err != nil {
		return false
	}
	defer socket.Close()
	conn := &dns.Conn{Conn: socket}
	for n := range packetsARound {
		if conn.WriteMsg(lab.Query(fmt.Sprintf("n%d.r%d.%s.test", n, number, box.UID), dns.TypeA)) != nil {
			return false
		}
	}
	return true
}

// floodFlows makes a round that sends each datagram to another address or port, so that each asks for a conntrack entry.
func floodFlows(to func(round, n int) netip.AddrPort) func(context.Context, *lab.Sandbox, int) bool {
	return func(ctx context.Context, box *lab.Sandbox, round int) bool {
		return box.Do(func() error {
			conn, err := net.ListenUDP("udp4", nil)
			if err != nil {
				return err
			}
			defer conn.Close()
			for n := 0; n < packetsARound && err == nil && ctx.Err() == nil; n++ {
				_, err = conn.WriteToUDPAddrPort([]byte{0}, to(round, n))
			}
			return err
		}) == nil
	}
}

// floodFragments sends first fragments whose datagrams are never completed.
func floodFragments(_ context.Context, box *lab.Sandbox, number int) bool {
	return sendFrames(box, func(n int, own net.HardwareAddr) []byte {
		const moreFragments = 0x2000
		return frame(own, box.IP, uint16(number*packetsARound+n), moreFragments, 1400)
	})
}

// floodMACs sends each frame from a new MAC, which a bridge would learn.
func floodMACs(_ context.Context, box *lab.Sandbox, number int) bool {
	return sendFrames(box, func(n int, _ net.HardwareAddr) []byte {
		forged := binary.BigEndian.AppendUint32([]byte{0x02, 0xff}, uint32(number*packetsARound+n))
		return frame(forged, box.IP, 0, 0, 8)
	})
}

// frame is an Ethernet frame for the gateway, with a UDP packet of zeros for lab.Web2.
func frame(from net.HardwareAddr, source string, id, fragment uint16, size int) []byte {
	header := []byte{0: 0x45, 8: 64, 9: unix.IPPROTO_UDP, 11: 0}
	binary.BigEndian.PutUint16(header[2:], uint16(20+size))
	binary.BigEndian.PutUint16(header[4:], id)
	binary.BigEndian.PutUint16(header[6:], fragment)
	header = append(header, netip.MustParseAddr(source).AsSlice()...)
	header = append(header, netip.MustParseAddr(lab.Web2).AsSlice()...)
	sum := 0
	for at := 0; at < len(header); at += 2 {
		sum += int(binary.BigEndian.Uint16(header[at:]))
	}
	binary.BigEndian.PutUint16(header[10:], ^uint16(sum%0xffff))

	wire := append([]byte(lab.GatewayMAC), from...)
	wire = binary.BigEndian.AppendUint16(wire, unix.ETH_P_IP)
	return append(append(wire, header...), zeros[:size]...)
}

func sendFrames(box *lab.Sandbox, build func(n int, own net.HardwareAddr) []byte) bool {
	return box.Do(func() error {
		device, err := net.InterfaceByName("eth0")
		if err != nil {
			return err
		}
		socket, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		defer unix.Close(socket)
		for n := 0; n < packetsARound && err == nil; n++ {
			err = unix.Sendto(socket, build(n, device.HardwareAddr), 0, &unix.SockaddrLinklayer{Ifindex: device.Index})
		}
		return err
	}) == nil
}
