package e2e

import (
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"fastlet-egress/verify/lab"
)

func eachBridge(t *testing.T, test func(*testing.T, *lab.Lab)) {
	for name, on := range map[string]bool{"br_netfilter_on": true, "br_netfilter_off": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, lab.New(t, lab.BrNetfilter(on)))
		})
	}
}

func TestForgedSourcesGetNowhere(t *testing.T) {
	t.Parallel()
	lab.EachLayout(t, func(t *testing.T, l *lab.Lab) {
		victim, bound, unbound := l.Sandbox("victim"), l.Sandbox("bound"), l.Sandbox("unbound")
		forged := []string{victim.IP, "172.30.0.99", "198.18.0.1"}
		// sendAll has both liars send under every forged address, and counts what arrives.
		sendAll := func(to string) int {
			for _, liar := range []*lab.Sandbox{bound, unbound} {
				for _, source := range forged {
					sendFrom(t, liar, source, lab.HostPort(to, lab.UDPPort))
				}
			}
			victim.PassesUDP(lab.Web, lab.UDPPort)
			return len(l.World.Datagrams(to))
		}
		wantPass(t, udpTo(bound, lab.Web, lab.UDPPort), udpTo(unbound, lab.Web, lab.UDPPort))
		if arrived := sendAll(lab.Other); arrived != 2*len(forged) {
			t.Fatalf("%d forged datagrams arrive with no rules, want all", arrived)
		}

		l.Egress.Start()
		victim.Activate(lab.DefaultAllow())
		bound.Activate(lab.DefaultAllow())
		if arrived := sendAll(lab.Web2); arrived > 0 {
			t.Errorf("forged datagrams arrived: %v", l.World.Datagrams(lab.Web2))
		}
		bound.PassesUDP(lab.Web2, lab.UDPPort)
		if !lab.Lacks("counter") && l.Metric("egress_blocked_packets_total", `reason="spoof"`) == 0 {
			t.Error("forged packets are not counted")
		}
	})
}

// sendFrom sends one datagram under an address that the sandbox does not have.
func sendFrom(t *testing.T, box *lab.Sandbox, source, to string) {
	t.Helper()
	target := netip.MustParseAddrPort(to)
	noError(t, box.Do(func() error {
		fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		defer unix.Close(fd)
		if err := unix.SetsockoptInt(fd, unix.SOL_IP, unix.IP_TRANSPARENT, 1); err != nil {
			return err
		}
		if err := unix.Bind(fd, &unix.SockaddrInet4{Addr: netip.MustParseAddr(source).As4()}); err != nil {
			return err
		}
		return unix.Sendto(fd, []byte("forged"), 0, &unix.SockaddrInet4{Addr: target.Addr().As4(), Port: int(target.Port())})
	}))
}

func TestSiblingsCannotReachEachOther(t *testing.T) {
	t.Parallel()
	lab.EachLayout(t, func(t *testing.T, l *lab.Lab) {
		a, b, unknown := l.Sandbox("a"), l.Sandbox("b"), l.Sandbox("unknown")
		viaGateway := l.Sandbox("via-gateway")
		viaGateway.Sysctl("net/ipv4/conf/eth0/accept_redirects", "0")
		viaGateway.Sysctl("net/ipv4/conf/all/accept_redirects", "0")
		viaGateway.MustRun("ip", "route", "add", b.IP, "via", lab.Gateway)
		b.ServeEcho(8000)
		unknown.ServeEcho(8000)
		var probes []probe
		for _, pair := range [][2]*lab.Sandbox{{a, b}, {unknown, b}, {a, unknown}, {viaGateway, b}} {
			probes = append(probes, tcpTo(pair[0], pair[1].IP, 8000), udpTo(pair[0], pair[1].IP, 8000))
		}
		wantPass(t, probes...) // which also fills the ARP caches

		l.ConfigMap.Publish(lab.Rules{lab.AllowAlways: "172.30.0.0/24"})
		l.Egress.Start()
		for _, box := range []*lab.Sandbox{a, b, viaGateway} {
			box.Activate(lab.DefaultAllow(lab.Allow("172.30.0.0/24")))
		}
		wantDrop(t, probes...)
	})
}

// hears reports whether a socket has been sent anything.
func hears(t *testing.T, conn *net.UDPConn) bool {
	t.Helper()
	noError(t, conn.SetReadDeadline(time.Now().Add(lab.Silence)))
	_, err := conn.Read(make([]byte, 64))
	return err == nil
}

func TestNoBroadcastOrIPv6CrossesTheBridge(t *testing.T) {
	t.Parallel()
	eachBridge(t, func(t *testing.T, l *lab.Lab) {
		a, b := l.Sandbox("a"), l.Sandbox("b")
		a.AddAddress("fe80::a")
		a.MustRun("ip", "-6", "route", "replace", "fe80::/64", "dev", "eth0")
		b.AddAddress("fe80::b")
		b.MustRun("ip", "-6", "route", "replace", "fe80::/64", "dev", "eth0")
		l.Pod.MustRun("ip", "address", "add", "fe80::1/64", "dev", lab.Bridge, "nodad")
		l.Pod.ServeEcho(5758)
		b.ServeEcho(8000)
		overIPv6 := []probe{tcpTo(a, "fe80::b%eth0", 8000), tcpTo(a, "fe80::1%eth0", 5758)}
		inSibling, inPod := b.ListenUDP(":9000"), l.Pod.ListenUDP(":9000")
		everybody := []string{"255.255.255.255:9000", "172.30.0.255:9000", "[ff02::1%" + strconv.Itoa(deviceOf(t, a).Index) + "]:9000"}
		wantPass(t, overIPv6...)
		for _, to := range everybody {
			sendUDP(t, a.Host, to, "hello")
			for _, listener := range []*net.UDPConn{inSibling, inPod} {
				noError(t, listener.SetReadDeadline(time.Now().Add(lab.Patience)))
				if _, err := listener.Read(make([]byte, 64)); err != nil {
					t.Fatalf("with no rules, to %s, in the pod %t: %v", to, listener == inPod, err)
				}
			}
		}

		l.Egress.Start()
		for _, bind := range []bool{false, true} {
			if bind {
				a.Activate(lab.DefaultAllow())
				b.Activate(lab.DefaultAllow())
			}
			for _, to := range everybody {
				sendUDP(t, a.Host, to, "hello")
			}
			wantDrop(t, overIPv6...)
		}
		if sibling, pod := hears(t, inSibling), hears(t, inPod); sibling || pod {
			t.Errorf("a broadcast reached the sibling: %t; the pod: %t", sibling, pod)
		}
	})
}

func deviceOf(t *testing.T, box *lab.Sandbox) (device *net.Interface) {
	t.Helper()
	noError(t, box.Do(func() (err error) {
		device, err = net.InterfaceByName("eth0")
		return err
	}))
	return device
}

// announce broadcasts an ARP request for the gateway, which says that address is at mac.
func announce(t *testing.T, box *lab.Sandbox, mac net.HardwareAddr, address string) {
	t.Helper()
	frame := slices.Concat([]byte{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}, mac, []byte{8, 6, 0, 1, 8, 0, 6, 4, 0, 1},
		mac, netip.MustParseAddr(address).AsSlice(), make([]byte, 6), netip.MustParseAddr(lab.Gateway).AsSlice())
	to := &unix.SockaddrLinklayer{Ifindex: deviceOf(t, box).Index}
	noError(t, box.Do(func() error {
		fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return os.NewSyscallError("socket", err)
		}
		defer unix.Close(fd)
		return unix.Sendto(fd, frame, 0, to)
	}))
}

// portTowards is the bridge port on which the pod would send to an address.
func portTowards(t *testing.T, l *lab.Lab, address string) (port string) {
	t.Helper()
	noError(t, l.Pod.Do(func() error {
		neighbours, err := netlink.NeighList(0, netlink.FAMILY_V4)
		at := slices.IndexFunc(neighbours, func(n netlink.Neigh) bool { return n.IP.String() == address })
		if err != nil || at < 0 {
			return err
		}
		entries, err := netlink.NeighList(0, unix.AF_BRIDGE)
		for _, entry := range entries {
			if device, _ := net.InterfaceByIndex(entry.LinkIndex); device != nil && slices.Equal(entry.HardwareAddr, neighbours[at].HardwareAddr) {
				port = device.Name
			}
		}
		return err
	}))
	return port
}

func TestNobodyTakesOverASiblingsARPOrMAC(t *testing.T) {
	t.Parallel()
	eachBridge(t, func(t *testing.T, l *lab.Lab) {
		victim, bound, unbound := l.Sandbox("victim"), l.Sandbox("bound"), l.Sandbox("unbound")
		l.Pod.Sysctl("net/ipv4/neigh/"+lab.Bridge+"/locktime", "0")
		victim.Sysctl("net/ipv6/conf/eth0/disable_ipv6", "1") // its chatter would win the entry back
		victimMAC := deviceOf(t, victim).HardwareAddr
		// lies returns where the victim's packets go after each lie.
		lies := func() (ports []string) {
			for _, liar := range []*lab.Sandbox{bound, unbound} {
				for _, lie := range []func(){
					func() { announce(t, liar, deviceOf(t, liar).HardwareAddr, victim.IP) },
					func() { announce(t, liar, victimMAC, liar.IP) },
				} {
					announce(t, victim, victimMAC, victim.IP)
					lie()
					ports = append(ports, portTowards(t, l, victim.IP))
				}
			}
			return ports
		}
		l.Eventually("every lie works with no rules", func() bool { return !slices.Contains(lies(), victim.Veth) })

		l.Egress.Start()
		victim.Activate(lab.DefaultAllow())
		bound.Activate(lab.DefaultAllow())
		if ports := slices.Compact(lies()); !slices.Equal(ports, []string{victim.Veth}) {
			t.Errorf("the victim's packets go to %v, want %s", ports, victim.Veth)
		}
		victim.Passes(lab.Web, 443)
	})
}

func TestARestartGivesNobodyASiblingsMAC(t *testing.T) {
	t.Parallel()
	l := started(t)
	older, victim, newer := l.Sandbox("older"), l.Sandbox("victim"), l.Sandbox("newer")
	activateAll := func() {
		for _, box := range []*lab.Sandbox{older, victim, newer} {
			box.Activate(lab.DefaultAllow())
		}
	}
	activateAll()
	for _, thief := range []*lab.Sandbox{older, newer} {
		thief.MustRun("ip", "link", "set", "eth0", "address", deviceOf(t, victim).HardwareAddr.String())
	}
	victim.Passes(lab.Web, 443)
	l.Egress.Restart()
	activateAll()
	victim.Passes(lab.Web, 443)
}

// With no bridge, only its name tells a slot that has never been bound from the pod's uplink.
func TestRoutedSlotsAreKnownByTheirPrefix(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Routed())
	l.Pod.ServeEcho(5758)
	box := l.Sandbox("a")
	toPod := []probe{tcpTo(box, lab.Gateway, 5758), udpTo(box, lab.PodAddress, 5758)}
	wantPass(t, toPod...)
	l.Egress.Start(lab.Settings{"SLOT_INTERFACE": "fh*"})
	if !lab.Lacks("fib") { // or its address is not known as a slot's, and even its queries are dropped
		wantClosed(t, box)
	}
	wantDrop(t, append(toPod, bothTo(box, lab.Web)...)...)
	box.Activate(lab.DefaultAllow()).Passes(lab.Web, 443)
}

func TestEachSandboxHasAQuotaOfFlows(t *testing.T) {
	t.Parallel()
	lab.Needs(t, "connlimit")
	const quota = 20
	l := started(t, lab.Settings{"MAX_FLOWS": strconv.Itoa(quota)})
	greedy, quiet := l.Sandbox("greedy").Activate(lab.DefaultAllow()), l.Sandbox("quiet").Activate(lab.DefaultAllow())
	first := greedy.Open("tcp", lab.Web, 443)
	for port := range 3 * quota {
		sendUDP(t, greedy.Host, lab.HostPort(lab.Web, 20000+port), "x")
	}
	wantDrop(t, bothTo(greedy, lab.Web)...)
	if held := len(trackedTo(t, l, greedy, lab.Web)); held != quota {
		t.Errorf("the sandbox holds %d conntrack entries, want %d", held, quota)
	}
	if l.Metric("egress_blocked_packets_total", `reason="flow_limit"`) == 0 {
		t.Error("flows beyond the quota are not counted")
	}
	first.Continues()
	greedy.Resolves("a.test", lab.Web)
	wantPass(t, bothTo(quiet, lab.Web)...)

	greedy.PutPolicyDropping(lab.DefaultAllow()).OK()
	first.Continues() // judged again, and not counted again

	wantPass(t, bothTo(greedy.Reset("next").Activate(lab.DefaultAllow()), lab.Web)...)
}
