package e2e

import (
	"encoding/binary"
	"net"
	"net/netip"
	"slices"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"fastlet-egress/verify/lab"
)

// forgedIPv4 is a packet that a sandbox writes to a packet socket.
type forgedIPv4 struct {
	from, to          string
	id, fragmentation uint16
	payload           []byte // of UDP, with its header
}

const moreFragments = 0x2000

func (p forgedIPv4) frame(to, from net.HardwareAddr) []byte {
	header := slices.Concat([]byte{0: 0x45, 8: 64, 9: unix.IPPROTO_UDP, 11: 0}, netip.MustParseAddr(p.from).AsSlice(), netip.MustParseAddr(p.to).AsSlice())
	binary.BigEndian.PutUint16(header[2:], uint16(len(header)+len(p.payload)))
	binary.BigEndian.PutUint16(header[4:], p.id)
	binary.BigEndian.PutUint16(header[6:], p.fragmentation)
	binary.BigEndian.PutUint16(header[10:], internetChecksum(header))
	return slices.Concat(to, from, []byte{8, 0}, header, p.payload)
}

func udpDatagram(from, to int) []byte {
	return []byte{byte(from >> 8), byte(from), byte(to >> 8), byte(to), 0, 9, 0, 0, 'x'}
}

// sendFrames writes count frames from a sandbox.
func sendFrames(t *testing.T, box *lab.Sandbox, count int, frame func(n int) []byte) {
	t.Helper()
	to := &unix.SockaddrLinklayer{Ifindex: deviceOf(t, box).Index}
	noError(t, box.Do(func() error {
		fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		defer unix.Close(fd)
		for n := 0; n < count && err == nil; n++ {
			err = unix.Sendto(fd, frame(n), 0, to)
		}
		return err
	}))
}

// gatewayMAC is the bridge's, or in the routed layout that of the pod's end of the veth.
func gatewayMAC(t *testing.T, l *lab.Lab, box *lab.Sandbox) (mac net.HardwareAddr) {
	t.Helper()
	noError(t, l.Pod.Do(func() error {
		link, err := netlink.LinkByName(box.Veth)
		if err == nil && link.Attrs().MasterIndex != 0 {
			link, err = netlink.LinkByIndex(link.Attrs().MasterIndex)
		}
		if err == nil {
			mac = link.Attrs().HardwareAddr
		}
		return err
	}))
	return mac
}

func sendPackets(t *testing.T, l *lab.Lab, box *lab.Sandbox, count int, packet func(n int) forgedIPv4) {
	t.Helper()
	to, from := gatewayMAC(t, l, box), deviceOf(t, box).HardwareAddr
	sendFrames(t, box, count, func(n int) []byte { return packet(n).frame(to, from) })
}

func conntrackEntries(t *testing.T, l *lab.Lab) (count int) {
	t.Helper()
	noError(t, l.Pod.Do(func() error {
		flows, err := netlink.ConntrackTableList(netlink.ConntrackTable, netlink.FAMILY_V4)
		count = len(flows)
		return err
	}))
	return count
}

func TestASlotThatIsNotActiveHoldsFewFlows(t *testing.T) {
	lab.Needs(t, "limit")
	t.Parallel()
	const queries, allowed = 3000, 400 // the quota is 256, and without connlimit it refills meanwhile
	l := started(t)
	unbound, denying := l.Sandbox("unbound"), l.Sandbox("denying")
	denying.SetBinding(lab.DefaultAllow()).OK()
	for box, source := range map[*lab.Sandbox]func(int) string{
		unbound: func(n int) string { return netip.AddrFrom4([4]byte{172, 30, 0, byte(100 + n%20)}).String() },
		denying: func(int) string { return denying.IP },
	} {
		before := conntrackEntries(t, l)
		sendPackets(t, l, box, queries, func(n int) forgedIPv4 {
			return forgedIPv4{from: source(n), to: lab.Gateway, payload: udpDatagram(2000+n, 53)}
		})
		if held := conntrackEntries(t, l) - before; held < 100 || held > allowed {
			t.Errorf("%s holds %d conntrack entries, want 100 to %d", box.UID, held, allowed)
		}
	}
	denying.Activate(lab.DefaultAllow()).Resolves("a.test", lab.Web)
}

func TestARebuildGivesNoSecondQuotaOfFlows(t *testing.T) {
	t.Parallel()
	lab.Needs(t, "connlimit")
	l := started(t, lab.Settings{"MAX_FLOWS": "20"})
	l.Pod.Sysctl("net/netfilter/nf_conntrack_udp_timeout", "300") // longer than the slowest restarts
	box, firstPort := l.Sandbox("a").Activate(lab.DefaultAllow()), 20000
	wantHeld := func(want int) {
		t.Helper()
		box.Activate(lab.DefaultAllow())
		sendPackets(t, l, box, 100, func(n int) forgedIPv4 {
			return forgedIPv4{from: box.IP, to: lab.Web, payload: udpDatagram(firstPort+n, 9)}
		})
		firstPort += 100
		if held := len(trackedTo(t, l, box, lab.Web)); held != want {
			t.Errorf("the sandbox holds %d conntrack entries, want %d", held, want)
		}
	}
	wantHeld(20)
	l.Egress.Restart()
	wantHeld(20)
	l.Egress.Restart(lab.Settings{"MAX_FLOWS": "30"}) // a new limit has to take effect, so it counts afresh
	wantHeld(20 + 30)
}

func TestWithoutConnlimitNewFlowsAreLimitedByRate(t *testing.T) {
	t.Parallel()
	l := started(t, lab.Settings{"MAX_FLOWS": "20", "DISABLE_KERNEL_FEATURES": "connlimit"})
	greedy, quiet := l.Sandbox("greedy").Activate(lab.DefaultAllow()), l.Sandbox("quiet").Activate(lab.DefaultAllow())
	sendPackets(t, l, greedy, 500, func(n int) forgedIPv4 {
		return forgedIPv4{from: greedy.IP, to: lab.Web, payload: udpDatagram(20000+n, 9)}
	})
	if held := len(trackedTo(t, l, greedy, lab.Web)); held < 20 || held > 40 {
		t.Errorf("the sandbox holds %d conntrack entries, want 20 to 40", held)
	}
	wantPass(t, bothTo(quiet, lab.Web)...)
}

// tableEntries counts the pod's neighbour entries (AF_INET) or forwarding entries (AF_BRIDGE).
func tableEntries(t *testing.T, l *lab.Lab, family int) (count int) {
	t.Helper()
	noError(t, l.Pod.Do(func() error {
		entries, err := netlink.NeighList(0, family)
		count = len(entries)
		return err
	}))
	return count
}

func TestASlotAddsFewForwardingEntries(t *testing.T) {
	t.Parallel()
	eachBridge(t, func(t *testing.T, l *lab.Lab) {
		bound, unbound := l.Sandbox("bound"), l.Sandbox("unbound")
		added := func(box *lab.Sandbox, round byte) int {
			before := tableEntries(t, l, unix.AF_BRIDGE)
			sendFrames(t, box, 500, func(n int) []byte {
				packet := forgedIPv4{from: box.IP, to: lab.Web, payload: udpDatagram(9, 9)}
				return packet.frame(net.HardwareAddr(lab.GatewayMAC), net.HardwareAddr{2, 0xff, 0, round, byte(n >> 8), byte(n)})
			})
			return tableEntries(t, l, unix.AF_BRIDGE) - before
		}
		if got := added(bound, 0); got < 400 {
			t.Fatalf("with no rules, a slot adds only %d entries", got)
		}
		l.Egress.Start()
		bound.Activate(lab.DefaultAllow())
		if got := []int{added(bound, 1), added(unbound, 2)}; slices.Max(got) > 50 {
			t.Errorf("a bound and an unbound slot add %v entries", got)
		}
		bound.Passes(lab.Web, 443)
	})
}

// The neighbour table belongs to the whole machine, so this test keeps its numbers small.
func TestASlotAddsFewNeighbourEntries(t *testing.T) {
	t.Parallel()
	const senders, allowed = 80, 45
	for name, layout := range map[string]lab.Option{"bridge": lab.BrNetfilter(false), "routed": lab.Routed()} {
		t.Run(name, func(t *testing.T) {
			lab.Needs(t, "arp")
			l := lab.New(t, layout)
			box := l.Sandbox("unbound")
			added := func() int {
				l.Pod.MustRun("ip", "neigh", "flush", "all")
				for n := range senders {
					announce(t, box, deviceOf(t, box).HardwareAddr, netip.AddrFrom4([4]byte{172, 30, 0, byte(100 + n)}).String())
				}
				return tableEntries(t, l, unix.AF_INET)
			}
			l.Pod.Sysctl("net/ipv4/conf/all/rp_filter", "2")
			if got := added(); got < senders {
				t.Fatalf("with no rules, a slot adds only %d entries", got)
			}
			l.Egress.Start()
			if got := added(); got > allowed {
				t.Errorf("a slot adds %d entries", got)
			}
		})
	}
}
