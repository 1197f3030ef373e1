package sidecar

import (
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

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
		lab.WithoutForks(func() {
			conn, err := s.Pod.DialWith(t.Context(), dialer, "udp", to.String())
			must(t, err)
			defer conn.Close()
			_, _ = conn.Write([]byte("in")) // EPERM if it is dropped
		})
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

// Conntrack takes a SYN on the ports of a connection that the server has just
// reset for more of that connection.
func TestAReusedPortDoesNotGetPastTheProxy(t *testing.T) {
	t.Parallel()
	const port = 7000
	s := start(t, onlyGood, lab.Settings{"MODE": modeProxy})
	peers := make(chan net.Addr, 2)
	s.World.Serve(port, func(conn net.Conn) {
		peers <- conn.RemoteAddr()
		_, _ = conn.Read(make([]byte, 1))
		_ = conn.(*net.TCPConn).SetLinger(0)
	})
	s.Pod.Rejected("good.test", lab.Web, port)

	conn, err := s.Pod.DialWith(t.Context(), &net.Dialer{LocalAddr: <-peers, Timeout: lab.Patience}, "tcp", lab.HostPort(lab.Web, port))
	must(t, err)
	defer conn.Close()
	_, err = conn.Write([]byte("GET / HTTP/1.1\r\nHost: evil.test\r\n\r\n"))
	must(t, err)
	must(t, conn.SetDeadline(time.Now().Add(lab.Patience)))
	if _, err := conn.Read(make([]byte, 1)); !lab.IsReset(err) || len(peers) > 0 {
		t.Errorf("got %v, and the server has %d new connections; want a reset by the proxy", err, len(peers))
	}
}
