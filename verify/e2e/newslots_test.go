package e2e

import (
	"strings"
	"testing"

	"fastlet-egress/verify/lab"
)

func TestWithoutTheBridgeFamilyASlotMadeWhileTheDaemonIsDownIsKeptApart(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.BrNetfilter(false))
	bridgeOptions := func() string { return l.Pod.MustRun("ip", "-d", "link", "show", lab.Bridge) }
	canFilterVLANs := strings.Contains(bridgeOptions(), "vlan_default_pvid")
	if !canFilterVLANs {
		lab.New(t, lab.BrNetfilter(true)) // skips the test if the kernel has neither mechanism
	}
	victim, early := l.Sandbox("victim"), l.Sandbox("early")
	inVictim := victim.ListenUDP(":8000")
	reachesVictim := func(from *lab.Sandbox) bool {
		sendFrames(t, from, 1, func(int) []byte {
			packet := forgedIPv4{from: from.IP, to: victim.IP, payload: udpDatagram(9, 8000)}
			return packet.frame(deviceOf(t, victim).HardwareAddr, deviceOf(t, from).HardwareAddr)
		})
		return hears(t, inVictim)
	}
	l.Eventually("with no rules, a sibling gets through", func() bool { return reachesVictim(early) })

	l.Egress.Start(lab.Settings{"DISABLE_KERNEL_FEATURES": "bridge"})
	flow := victim.Activate(lab.DefaultAllow()).Open("tcp", lab.Web, 443)
	l.Egress.Kill()
	late := l.Sandbox("late")
	if reachesVictim(late) {
		t.Error("the new slot reaches its sibling")
	}
	if canFilterVLANs {
		wantNoForgery(t, l, late, victim)
	}
	flow.Continues()

	l.Egress.Start()
	for _, box := range []*lab.Sandbox{victim, late} {
		box.Activate(lab.DefaultAllow()).Passes(lab.Web, 443)
	}

	l.Egress.Stop()
	l.Pod.MustRun("egress", "cleanup")
	wantNoText(t, bridgeOptions(), "vlan_filtering 1", "vlan_default_pvid 0", "nf_call_iptables 1")
	last := l.Sandbox("last")
	l.Eventually("after a cleanup, a new slot gets through", func() bool { return reachesVictim(last) })
}
