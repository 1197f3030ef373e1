package e2e

import (
	"bytes"
	"crypto/rand"
	"io"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"fastlet-egress/verify/lab"
)

// flowPair is a TCP and a UDP flow to one address, and the way back along the latter.
type flowPair struct {
	tcp, udp *lab.Flow
	back     lab.Arrival
}

func openFlows(l *lab.Lab, box *lab.Sandbox, address string) flowPair {
	pair := flowPair{tcp: box.Open("tcp", address, 443), udp: box.Open("udp", address, lab.UDPPort)}
	arrived := l.World.Datagrams(address)
	pair.back = arrived[len(arrived)-1]
	return pair
}

// wantOpen and wantEnded let the World speak first, as a download does.
func wantOpen(t *testing.T, l *lab.Lab, pairs ...flowPair) {
	t.Helper()
	for _, pair := range pairs {
		l.Eventually("a datagram comes back from "+pair.back.To.String(), func() bool {
			l.World.Push(pair.back, "while open")
			return pair.udp.Receives("while open")
		})
		pair.tcp.Continues()
		pair.udp.Continues()
	}
}

func wantEnded(t *testing.T, l *lab.Lab, pairs ...flowPair) {
	t.Helper()
	for _, pair := range pairs {
		address := pair.back.To.Addr().String()
		before := len(l.World.Datagrams(address))
		l.World.Push(pair.back, "pushed")
		var heard [2]bool
		var wg sync.WaitGroup
		for i, flow := range []*lab.Flow{pair.tcp, pair.udp} {
			wg.Go(func() {
				_, _ = flow.Write([]byte("\x00late")) // fails if the flow was reset
				_ = flow.SetReadDeadline(time.Now().Add(lab.Silence))
				size, _ := flow.Read(make([]byte, 64))
				heard[i] = size > 0
			})
		}
		wg.Wait()
		if leaked := len(l.World.Datagrams(address)) - before; heard != [2]bool{} || leaked > 0 {
			t.Errorf("flows to %s go on: heard over TCP and UDP %v, %d datagrams got out", address, heard, leaked)
		}
	}
}

func sendUDP(t *testing.T, from *lab.Host, to, data string) {
	t.Helper()
	conn, err := from.DialContext(t.Context(), "udp", to)
	noError(t, err)
	defer conn.Close()
	_, err = conn.Write([]byte(data))
	noError(t, err)
}

// trackedTo lists the pod's conntrack entries for the flows that a sandbox opened to an address.
func trackedTo(t *testing.T, l *lab.Lab, box *lab.Sandbox, address string) (flows []*netlink.ConntrackFlow) {
	t.Helper()
	noError(t, l.Pod.Do(func() (err error) {
		flows, err = netlink.ConntrackTableList(netlink.ConntrackTable, netlink.FAMILY_V4)
		return err
	}))
	return slices.DeleteFunc(flows, func(f *netlink.ConntrackFlow) bool {
		return f.Forward.SrcIP.String() != box.IP || f.Forward.DstIP.String() != address
	})
}

func TestPolicyChangeAndOpenFlows(t *testing.T) {
	t.Parallel()
	lab.EachLayout(t, func(t *testing.T, l *lab.Lab) {
		addNames(l)
		l.Egress.Start()
		l.Nft("add table ip marks; add chain ip marks theirs { type filter hook prerouting priority -150; };" +
			"add rule ip marks theirs ct state new ct mark set ct mark or 0x1234")
		box := l.Sandbox("a").Activate(lab.DefaultAllow())
		box.Resolves("a.test", lab.Web)
		box.Resolves("b.test", lab.Web2)
		kept, byName, byAddress := openFlows(l, box, lab.Web), openFlows(l, box, lab.Web2), openFlows(l, box, lab.Other)

		lockedDown := lab.DefaultDeny(lab.Allow("a.test"))
		box.PutPolicy(lockedDown).OK()
		wantOpen(t, l, kept, byName, byAddress)
		wantPass(t, bothTo(box, lab.Web)...) // the lookup under default allow counts
		wantDrop(t, append(bothTo(box, lab.Web2), bothTo(box, lab.Other)...)...)

		box.PutPolicyDropping(lockedDown).OK()
		if left := append(trackedTo(t, l, box, lab.Web2), trackedTo(t, l, box, lab.Other)...); len(left) > 0 {
			t.Errorf("forbidden flows are still tracked: %v", left)
		}
		wantOpen(t, l, kept)
		wantEnded(t, l, byName, byAddress)
		for _, flow := range trackedTo(t, l, box, lab.Web) {
			if flow.Mark&0xffff != 0x1234 {
				t.Errorf("the low bits of the mark are not ours, yet it is %#x", flow.Mark)
			}
		}

		box.PutPolicy(lab.DefaultAllow()).OK()
		byAddress.tcp.Ended() // and does not revive
	})
}

func TestReloadAndOpenFlows(t *testing.T) {
	t.Parallel()
	l := started(t)
	box := l.Sandbox("a").Activate(lab.DefaultDeny(lab.Allow("*.test"), lab.Allow(lab.Other)))
	box.Resolves("a.test", lab.Web)
	box.Resolves("b.test", lab.Web2)
	kept, byName, byAddress := openFlows(l, box, lab.Web), openFlows(l, box, lab.Web2), openFlows(l, box, lab.Other)
	capped := box.Open("tcp", lab.Web, 25)

	rules := lab.Rules{lab.DenyAlways: "b.test\n" + lab.Other, lab.PortCap: "443"}
	l.ConfigMap.Apply(rules)
	wantOpen(t, l, kept, byName, byAddress)
	capped.Continues()
	wantDrop(t, slices.Concat(bothTo(box, lab.Web), bothTo(box, lab.Web2), bothTo(box, lab.Other))...)

	// The lease behind kept is gone, and only its name speaks for it now.
	rules["drop.established"] = "true"
	l.ConfigMap.Apply(rules)
	wantOpen(t, l, kept)
	wantEnded(t, l, byName, byAddress)
	capped.Ended()

	box.Resolves("a.test", lab.Web)
	rules[lab.PortCap] = "80\n443"
	l.ConfigMap.Apply(rules)
	wantPass(t, bothTo(box, lab.Web)...) // granted anew

	l.API.Call(http.MethodDelete, box.PolicyPath(), nil).Want(http.StatusNoContent)
	wantEnded(t, l, kept) // the key covers changes of policy too
}

func TestClosingEndsEveryFlowOfTheSandboxAlone(t *testing.T) {
	t.Parallel()
	l := started(t)
	bystander := openFlows(l, l.Sandbox("bystander").Activate(lab.DefaultAllow()), lab.Web2)
	policy := lab.DefaultDeny(lab.Allow("a.test"), lab.Allow(lab.Other))
	for name, closeIt := range map[string]func(*lab.Sandbox) (successor *lab.Sandbox){
		"removal":  func(box *lab.Sandbox) *lab.Sandbox { box.RemoveBinding().OK(); return box.Reset("after-removal") },
		"rebind":   func(box *lab.Sandbox) *lab.Sandbox { return box.Reset(box.UID) },
		"takeover": func(box *lab.Sandbox) *lab.Sandbox { return box.Reset("usurper") },
		"null":     func(box *lab.Sandbox) *lab.Sandbox { box.SetNullBinding().OK(); return box },
	} {
		t.Log(name)
		box := l.Sandbox(name).Activate(policy)
		box.ServeEcho(8000)
		box.Resolves("a.test", lab.Web)
		flows, ingress := openFlows(l, box, lab.Other), l.Pod.Open("tcp", box.IP, 8000)

		// The successor's policy allows the peer, and it must still not hear from it.
		next := closeIt(box).Activate(policy)
		l.World.Push(flows.back, "for the last tenant")
		if flows.udp.Receives("for the last tenant") {
			t.Error("the successor got a datagram of the last tenant's")
		}
		flows.tcp.Ended()
		l.Eventually("the last tenant's flows are purged", func() bool { return len(trackedTo(t, l, box, lab.Other)) == 0 })
		wantDrop(t, bothTo(next, lab.Web)...)
		wantPass(t, bothTo(next, lab.Other)...)
		ingress.Continues()
	}
	wantOpen(t, l, bystander)
}

func TestAllowedStreamLosesNothingWhileAForbiddenOneStops(t *testing.T) {
	t.Parallel()
	l := started(t)
	l.World.Serve(9000, func(conn net.Conn) {
		for until := time.Now().Add(lab.Patience); time.Now().Before(until); time.Sleep(time.Millisecond) {
			if _, err := conn.Write([]byte("download")); err != nil {
				return
			}
		}
	})
	box := l.Sandbox("a").Activate(lab.DefaultAllow())
	box.Resolves("a.test", lab.Web)
	downloads := map[string]net.Conn{}
	for _, address := range []string{lab.Web, lab.Other} {
		conn, err := box.DialContext(t.Context(), "tcp", netip.AddrPortFrom(netip.MustParseAddr(address), 9000).String())
		noError(t, err)
		defer conn.Close()
		downloads[address] = conn
	}
	echo := box.Open("tcp", lab.Web, 443)
	chunk, back := []byte("\x00"+strings.Repeat(rand.Text(), 1000)), new(bytes.Buffer)
	for range 10 {
		_, err := echo.Write(chunk)
		noError(t, err)
		box.PutPolicyDropping(lab.DefaultDeny(lab.Allow("a.test"))).OK()
		noError(t, echo.SetReadDeadline(time.Now().Add(lab.Patience)))
		_, err = io.CopyN(back, echo, int64(len(chunk)))
		noError(t, err)
	}
	if !bytes.Equal(back.Bytes(), bytes.Repeat(chunk, 10)) {
		t.Error("the allowed stream came back changed")
	}

	// flowing reports whether more comes once what is buffered has been read.
	flowing := func(conn net.Conn, patience time.Duration) bool {
		noError(t, conn.SetReadDeadline(time.Now().Add(lab.Silence)))
		_, _ = io.Copy(io.Discard, conn) // until the deadline or a reset
		noError(t, conn.SetReadDeadline(time.Now().Add(patience)))
		size, _ := conn.Read(make([]byte, 1))
		return size > 0
	}
	if allowed, forbidden := flowing(downloads[lab.Web], lab.Patience), flowing(downloads[lab.Other], lab.Silence); !allowed || forbidden {
		t.Errorf("the allowed download flows: %t; the forbidden one: %t", allowed, forbidden)
	}
}
