package e2e

import (
	"net"
	"slices"
	"strings"
	"testing"

	"fastlet-egress/verify/lab"
)

const everyFeature = "arp,bridge,connlimit,counter,fib,limit,log,mangle,numgen,objref,reject,socket,zones"

func TestAPlainKernelIsEnough(t *testing.T) {
	t.Parallel()
	lab.EachLayout(t, func(t *testing.T, l *lab.Lab) {
		addNames(l)
		l.Pod.ServeEcho(5758)
		l.ConfigMap.Publish(lab.Rules{lab.DenyAlways: lab.Other})
		l.Egress.Start(lab.Settings{"DISABLE_KERNEL_FEATURES": everyFeature})
		wantNoText(t, l.Nft("list", "ruleset"), "table bridge", "table arp", "ct count", "fib ", " log ", "numgen", "counter ", "limit rate", "reject")

		box, keen := l.Sandbox("a").Activate(lab.DefaultDeny(lab.Allow("a.test"))), l.Sandbox("b").Activate(lab.DefaultAllow())
		proxied := l.Sandbox("c").Activate(`{"allow_out":["a.test"]}`)
		box.ServeEcho(8000)
		box.Dropped(lab.Web, 443)
		box.Resolves("a.test", lab.Web)
		box.Passes(lab.Web, 443)
		proxied.Served("a.test", lab.Web, 443)
		l.Pod.Passes(box.IP, 8000)
		wantDrop(t, tcpTo(keen, lab.Other, 443), tcpTo(keen, lab.Gateway, 5758), tcpTo(keen, lab.PodAddress, 5758),
			tcpTo(proxied, lab.PodAddress, 5758), tcpTo(keen, box.IP, 8000))

		for feature := range strings.SplitSeq(everyFeature, ",") {
			wantText(t, l.Metrics.Get("/metrics").Body, `egress_kernel_feature{feature="`+feature+`"} 0`)
		}
		if lines := l.Egress.LogLines("kernel feature bridge", "CONFIG_NF_TABLES_BRIDGE"); len(lines) != 1 {
			t.Errorf("want one line on what is lost, got %q", lines)
		}
	})
}

func TestCountersWithoutObjrefSurviveARestart(t *testing.T) {
	t.Parallel()
	l := started(t, lab.Settings{"DISABLE_KERNEL_FEATURES": "objref"})
	box := l.Sandbox("a")
	for round := 1.0; round <= 2; round++ {
		box.Activate(lab.DefaultDeny()).DroppedUDP(lab.Web, lab.UDPPort)
		l.Egress.Restart()
		if got := l.Metric("egress_blocked_packets_total", `reason="default_deny"`); got != round {
			t.Errorf("%v drops are counted, want %v", got, round)
		}
	}
}

func TestARequiredFeatureIsFatalAndLeavesThePodClosed(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	box := l.Sandbox("a")
	box.Passes(lab.Web, 443)
	wantFatal(t, l, lab.Settings{"DISABLE_KERNEL_FEATURES": "fib", "REQUIRE_KERNEL_FEATURES": "fib"}, "REQUIRE_KERNEL_FEATURES", "nft_fib_inet", "CONFIG_NFT_FIB_INET")
	box.Dropped(lab.Web, 443)
}

func TestDoctor(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	before := l.Nft("--handle", "list", "ruleset")
	report := l.Pod.MustRun("egress", "doctor", "--disable-kernel-features=bridge")
	wantText(t, report, "bridge     disabled", "limit      ok", "Without bridge, ", "egress can run here.")
	wantNoText(t, report, "IPVS")
	if after := l.Nft("--handle", "list", "ruleset"); after != before {
		t.Errorf("the doctor changed the ruleset to\n%s", after)
	}

	l.Pod.MustRun("ip", "link", "add", "kube-ipvs0", "type", "bridge")
	result := l.Pod.Run("egress", "doctor", "--scope=node", "--disable-kernel-features=log", "--require-kernel-features=log")
	wantText(t, result.Stdout, "IPVS", "cannot run here", "CONFIG_NFT_LOG")
	if result.Status != 1 {
		t.Errorf("got %v, want the status 1", result)
	}
}

// wantNoForgery has a sandbox send under a sibling's address and MAC, to the gateway's MAC and to a bridge management one.
func wantNoForgery(t *testing.T, l *lab.Lab, liar, victim *lab.Sandbox) {
	t.Helper()
	inPod := l.Pod.ListenUDP(":0")
	port := inPod.LocalAddr().(*net.UDPAddr).Port
	for _, from := range []net.HardwareAddr{deviceOf(t, liar).HardwareAddr, deviceOf(t, victim).HardwareAddr} {
		sendFrames(t, liar, 1, func(int) []byte {
			return forgedIPv4{from: victim.IP, to: lab.Web2, payload: udpDatagram(9, lab.UDPPort)}.frame(gatewayMAC(t, l, liar), from)
		})
		sendFrames(t, liar, 1, func(int) []byte {
			return forgedIPv4{from: victim.IP, to: lab.Gateway, payload: udpDatagram(9, port)}.frame(net.HardwareAddr{1, 0x80, 0xc2, 0, 0, 0x0e}, from)
		})
	}
	victim.PassesUDP(lab.Web, lab.UDPPort)
	if arrived, heard := l.World.Datagrams(lab.Web2), hears(t, inPod); len(arrived) > 0 || heard {
		t.Errorf("forged by %s: %v arrived outside; in the pod: %t", liar.UID, arrived, heard)
	}
}

func isGuarded(l *lab.Lab, box *lab.Sandbox) bool {
	return strings.Contains(l.Pod.MustRun("bridge", "-d", "link", "show", "dev", box.Veth), "isolated on")
}

func TestBridgePortFlagsStandInForTheBridgeTable(t *testing.T) {
	t.Parallel()
	for _, scope := range []string{"pod", "node"} {
		t.Run(scope, func(t *testing.T) {
			t.Parallel()
			eachBridge(t, func(t *testing.T, l *lab.Lab) {
				victim := l.Sandbox("victim")
				victim.ServeEcho(8000)
				l.Egress.Start(lab.Settings{"DISABLE_KERNEL_FEATURES": "bridge", "SCOPE": scope})
				victim.Activate(lab.DefaultAllow())
				bound, unbound := l.Sandbox("bound").Activate(lab.DefaultDeny()), l.Sandbox("unbound")
				unbound.ServeEcho(8000)
				wantApart := func() {
					t.Helper()
					l.Eventually("every bridge port is guarded", func() bool { return isGuarded(l, bound) && isGuarded(l, unbound) })
					l.Pod.Passes(unbound.IP, 8000)
					for _, liar := range []*lab.Sandbox{bound, unbound} {
						wantNoForgery(t, l, liar, victim)
						announce(t, liar, deviceOf(t, liar).HardwareAddr, victim.IP)
						if port := portTowards(t, l, victim.IP); port != victim.Veth {
							t.Errorf("the victim's packets go to %q", port)
						}
					}
					wantDrop(t, udpTo(bound, victim.IP, 8000), udpTo(unbound, victim.IP, 8000))
				}
				wantApart()

				// Attaching a device again resets its flags, and a new MAC of the bridge erases its neighbours.
				l.Pod.MustRun("sh", "-c", "ip link set "+bound.Veth+" nomaster; ip link set "+bound.Veth+" master fsb0;"+
					"ip link set fsb0 address 02:00:00:00:00:02; ip link set fsb0 address 02:00:00:00:00:01")
				l.Eventually("the neighbour entry is back", func() bool {
					return strings.Contains(l.Pod.MustRun("ip", "neigh", "show", victim.IP), "PERMANENT")
				})
				wantApart()

				victim.Rebuild("next").Activate(lab.DefaultAllow()).Passes(lab.Web, 443)
			})
		})
	}
}

func TestASandboxCannotPinTheGatewaysMAC(t *testing.T) {
	t.Parallel()
	l := started(t, lab.Settings{"DISABLE_KERNEL_FEATURES": "bridge"})
	thief, other := l.Sandbox("thief"), l.Sandbox("other")
	thief.MustRun("ip", "link", "set", "eth0", "address", net.HardwareAddr(lab.GatewayMAC).String())
	thief.Activate(lab.DefaultAllow())
	other.Activate(lab.DefaultAllow()).Passes(lab.Web, 443)
}

func TestAStartUndoesTheOtherMechanism(t *testing.T) {
	t.Parallel()
	lab.Needs(t, "bridge")
	l := started(t)
	box := l.Sandbox("a")
	wantMechanism := func(flags, table bool) {
		t.Helper()
		got := []bool{
			isGuarded(l, box), strings.Contains(l.Pod.MustRun("bridge", "fdb"), "sticky"), strings.Contains(l.Pod.MustRun("ip", "neigh"), "PERMANENT"),
			strings.Contains(l.Nft("list", "tables"), "bridge"),
		}
		if want := []bool{flags, flags, flags, table}; !slices.Equal(got, want) {
			t.Errorf("flags, forwarding entry, neighbour entry, table: got %v, want %v", got, want)
		}
		box.Passes(lab.Web, 443)
	}
	for _, disabled := range []string{"bridge", "", "bridge"} {
		l.Egress.Restart(lab.Settings{"DISABLE_KERNEL_FEATURES": disabled})
		box.Activate(lab.DefaultAllow())
		wantMechanism(disabled != "", disabled == "")
	}
	l.Egress.Stop()
	wantText(t, l.Pod.MustRun("egress", "cleanup"), "unlocked bridge port "+box.Veth)
	wantMechanism(false, false)
}

func TestOnlyThePodsOwnDevicesReachIt(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Routed())
	l.Pod.ServeEcho(5758)
	box := l.Sandbox("never bound")
	box.ServeEcho(8000)
	toPod := []probe{tcpTo(box, lab.Gateway, 5758), udpTo(box, lab.Gateway, 5758)}
	fromOutside := probe{l.World.Host, false, lab.PodAddress, 5758}
	wantPass(t, toPod...)

	l.Egress.Start(lab.Settings{"POD_INTERFACES": "none"})
	wantDrop(t, toPod...)
	l.Pod.Passes(box.IP, 8000)
	wantPass(t, fromOutside) // eth0 carries the default route

	l.Pod.MustRun("ip", "route", "del", "default")
	l.Eventually("eth0 is no uplink", func() bool { return l.World.TCP(lab.PodAddress, 5758) == lab.Dropped })
	l.Egress.Restart(lab.Settings{"POD_INTERFACES": "eth0,fh*"})
	wantPass(t, append(toPod, fromOutside)...)
}
