package sidecar

import (
	"net"
	"net/netip"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"fastlet-egress/verify/lab"
)

// With IPV6_FREEBIND, which takes no capability, a socket sends from any address.
// What it sends to the pod must not pass for an inbound flow, as those may be answered.
func TestThePodSendsOnlyFromItsOwnAddresses(t *testing.T) {
	t.Parallel()
	s := newSidecar(t)
	sendAs := func(from, to netip.AddrPort) {
		dialer := &net.Dialer{LocalAddr: net.UDPAddrFromAddrPort(from), Control: func(_, _ string, socket syscall.RawConn) (err error) {
			_ = socket.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_IPV6, unix.IPV6_FREEBIND, 1) })
			return err
		}}
		conn, err := s.Pod.DialWith(t.Context(), dialer, "udp", to.String())
		must(t, err)
		defer conn.Close()
		_, _ = conn.Write([]byte("in")) // EPERM if it is dropped
	}
	outside := netip.AddrPortFrom(netip.MustParseAddr(lab.Other6), lab.UDPPort)
	answerArrives := func() bool {
		socket, before := s.Pod.ListenUDP(lab.HostPort(lab.PodAddress6, 0)), len(s.World.Datagrams(lab.Other6))
		sendAs(outside, socket.LocalAddr().(*net.UDPAddr).AddrPort())
		_, _ = socket.WriteToUDPAddrPort([]byte("out"), outside) // likewise
		return len(s.World.Datagrams(lab.Other6)) > before
	}
	s.Pod.PassesUDP(lab.Other6, lab.UDPPort)
	s.Eventually("the answer arrives with no rules", answerArrives)

	s.Egress.Start(lab.Settings{"RULES": lab.DefaultDeny(lab.Allow("fe80::/10"))})
	if answerArrives() {
		t.Error("a datagram reached a denied address as the answer to the pod's own")
	}

	s.Pod.MustRun("ip", "address", "add", "fe80::2/64", "dev", "eth0", "nodad")
	s.World.MustRun("ip", "address", "add", "fe80::1/64", "dev", "eth0", "nodad")
	s.Eventually("a link-local source counts as the pod's", func() bool { return s.Pod.Pings("fe80::1%eth0") && s.Pod.Pings("fe80::2%eth0") })
}
