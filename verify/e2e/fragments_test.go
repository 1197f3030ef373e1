package e2e

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"fastlet-egress/verify/lab"
)

// Every sandbox is sure of room for a datagram of guaranteedSize. One of largeSize has to borrow.
const guaranteedSize, largeSize = 4096, 9000

// echoes reports whether a datagram of that size comes back.
func echoes(t *testing.T, flow *lab.Flow, size int, wait time.Duration) bool {
	t.Helper()
	large := make([]byte, size)
	_, err := flow.Write(large)
	noError(t, err)
	noError(t, flow.SetReadDeadline(time.Now().Add(wait)))
	got, _ := flow.Read(large)
	return got == size
}

func openForLarge(t *testing.T, l *lab.Lab, box *lab.Sandbox) *lab.Flow {
	t.Helper()
	flow := box.Open("udp", lab.Web, lab.UDPPort)
	l.Eventually("the world has learned the path's MTU", func() bool { return echoes(t, flow, guaranteedSize, lab.Silence) })
	return flow
}

// floodFragments sends more than the pod has memory for, and completes nothing.
func floodFragments(t *testing.T, l *lab.Lab, box *lab.Sandbox, source string) {
	t.Helper()
	const size, perDatagram = 1400, 40
	sendPackets(t, l, box, 4000, func(n int) forgedIPv4 {
		id, offset := uint16(1+n/perDatagram), uint16(n%perDatagram*size/8)
		if n%perDatagram == perDatagram-1 { // a whole packet that poses as the completed datagram
			return forgedIPv4{source, lab.Web2, id, 0, udpDatagram(9, 9)}
		}
		return forgedIPv4{source, lab.Web2, id, moreFragments | offset, make([]byte, size)}
	})
	sendPackets(t, l, box, 4000, func(n int) forgedIPv4 { // small ones fill what room is left
		return forgedIPv4{source, lab.Web2, uint16(1000 + n), moreFragments, make([]byte, 8)}
	})
}

// keepsEchoing sends more fragments than the limits on rates alone would allow.
func keepsEchoing(t *testing.T, flow *lab.Flow, size int) {
	t.Helper()
	for n := range 60 {
		time.Sleep(2 * time.Millisecond) // the quota is 500 datagrams a second
		if !echoes(t, flow, size, lab.Patience) {
			t.Fatalf("datagram %d of %d bytes was lost", n, size)
		}
	}
}

func TestAFloodOfFragmentsStarvesSiblingsWithNoRules(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	noisy, flow := l.Sandbox("noisy"), openForLarge(t, l, l.Sandbox("quiet"))
	floodFragments(t, l, noisy, noisy.IP)
	if echoes(t, flow, guaranteedSize, lab.Silence) {
		t.Error("the flood of the next test does no harm")
	}
}

func TestNoSandboxStarvesAnotherOfFragments(t *testing.T) {
	lab.Needs(t, "limit")
	t.Parallel()
	lab.EachLayout(t, func(t *testing.T, l *lab.Lab) {
		l.Egress.Start()
		quiet := l.Sandbox("quiet").Activate(lab.DefaultAllow())
		flow := openForLarge(t, l, quiet)
		l.Nft("add table ip marks; add counter ip marks seen; add chain ip marks c { type filter hook prerouting priority -300; };" +
			"add rule ip marks c meta mark != 0 counter name seen")

		quarantined := l.Sandbox("quarantined").Activate(lab.DefaultAllow())
		l.API.Call("PUT", "/_egress/v1/subjects/quarantined/quarantine", nil).OK()
		for _, noisy := range []*lab.Sandbox{quarantined, l.Sandbox("unbound"), l.Sandbox("a").Activate(lab.DefaultAllow()), l.Sandbox("b").Activate(lab.DefaultDeny())} {
			floodFragments(t, l, noisy, noisy.IP)
			floodFragments(t, l, noisy, quiet.IP)
		}
		keepsEchoing(t, flow, largeSize)
		if l.Metric("egress_blocked_packets_total", `reason="fragment_limit"`) == 0 {
			t.Error("the dropped fragments are not counted")
		}
		wantText(t, l.Nft("list", "counter", "ip", "marks", "seen"), "packets 0 ")
	})
}

// hoardFragments makes the pod hold as much as it will: long datagrams of the smallest
// fragments that fit a place, each without its last fragment but one.
func hoardFragments(t *testing.T, l *lab.Lab, box *lab.Sandbox) {
	t.Helper()
	const size, perDatagram = 984, 65
	sendPackets(t, l, box, 4*perDatagram, func(n int) forgedIPv4 {
		id, position := uint16(1+n/perDatagram), uint16(n%perDatagram)
		if position == perDatagram-1 {
			return forgedIPv4{box.IP, lab.Web2, id, perDatagram * size / 8, make([]byte, size)}
		}
		return forgedIPv4{box.IP, lab.Web2, id, moreFragments | position*size/8, make([]byte, size)}
	})
}

func reassemblyMemory(t *testing.T, l *lab.Lab) (bytes int) {
	t.Helper()
	_, line, _ := strings.Cut(l.Pod.Run("cat", "/proc/net/sockstat").Stdout, "FRAG:")
	_, err := fmt.Sscanf(line, " inuse %d memory %d", new(int), &bytes)
	noError(t, err)
	return bytes
}

func TestManySandboxesTogetherStarveNoneOfFragments(t *testing.T) {
	lab.Needs(t, "limit")
	t.Parallel()
	const hoarders, shared, own = 20, 1800e3, 9500 // in bytes; 250 own parts fit beside the shared one
	l := started(t)
	quiet := l.Sandbox("quiet").Activate(lab.DefaultAllow())
	flow := openForLarge(t, l, quiet)
	for n := range hoarders {
		hoardFragments(t, l, l.Sandbox(fmt.Sprint("noisy-", n)).Activate(lab.DefaultDeny()))
	}
	held := reassemblyMemory(t, l)
	t.Logf("%d sandboxes hold %d bytes", hoarders, held)
	if held == 0 || held > shared+hoarders*own {
		t.Errorf("want some, and at most %d", int(shared+hoarders*own))
	}
	echoes(t, flow, largeSize, lab.Silence) // it may be lost, but must not take up the sandbox's own place
	flow.Close()
	keepsEchoing(t, quiet.Open("udp", lab.Web, lab.UDPPort), guaranteedSize)

	late := l.Sandbox("late").Activate(lab.DefaultAllow())
	keepsEchoing(t, openForLarge(t, l, late), guaranteedSize)
}
