package lab

import (
	"net"
	"net/netip"
	"slices"
	"strconv"
	"sync"

	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
)

// udpServer is one of the World's echo servers.
type udpServer struct {
	port int
	conn *net.UDPConn
}

// ServeUDP echoes and records datagrams on more ports.
func (w *World) ServeUDP(ports ...int) {
	w.lab.t.Helper()
	const recorded = 64 // bytes of each datagram
	for _, port := range ports {
		conn := w.echoUDP(port, func(from, to netip.AddrPort, data []byte) {
			if !to.Addr().IsLoopback() {
				w.datagrams.add(Arrival{From: from, To: to, Data: string(data[:min(len(data), recorded)])})
			}
		})
		w.udpServers.add(udpServer{port, conn})
	}
}

// Push sends data back along the flow that a datagram arrived on, unasked.
// It uses the echo server's socket. A second socket on those ports would swallow the flow's
// next datagram, even after Close, while a child that another test has forked holds a copy.
func (w *World) Push(along Arrival, data string) {
	w.lab.t.Helper()
	servers := w.udpServers.all()
	i := slices.IndexFunc(servers, func(server udpServer) bool { return server.port == int(along.To.Port()) })
	if i < 0 {
		w.lab.t.Fatalf("the World has no echo server at %v", along.To)
	}
	_, _, err := servers[i].conn.WriteMsgUDPAddrPort([]byte(data), sentFrom(along.To.Addr()), along.From)
	w.lab.must(err)
}

// ServeEcho makes a port of this host echo, over TCP and UDP.
func (h *Host) ServeEcho(port int) {
	h.lab.t.Helper()
	h.Serve(port, Echo)
	h.echoUDP(port, func(_, _ netip.AddrPort, _ []byte) {})
}

// echoUDP answers on all addresses, each time from the one that was asked.
func (h *Host) echoUDP(port int, note func(from, to netip.AddrPort, data []byte)) *net.UDPConn {
	h.lab.t.Helper()
	var packets net.PacketConn
	h.lab.must(h.Do(func() (err error) {
		packets, err = net.ListenPacket("udp", ":"+strconv.Itoa(port))
		return err
	}))
	conn := packets.(*net.UDPConn)
	var wg sync.WaitGroup
	h.lab.t.Cleanup(func() {
		conn.Close()
		wg.Wait()
	})
	h.lab.must(ipv4.NewPacketConn(conn).SetControlMessage(ipv4.FlagDst, true))
	// This fails on a kernel without IPv6, where it is not needed.
	_ = ipv6.NewPacketConn(conn).SetControlMessage(ipv6.FlagDst, true)
	h.lab.must(conn.SetReadBuffer(4 << 20))
	wg.Go(func() {
		data, control := make([]byte, 1<<16), make([]byte, 256)
		for {
			size, controlSize, _, from, err := conn.ReadMsgUDPAddrPort(data, control)
			if err != nil {
				return
			}
			to := arrivedAt(unmap(from).Addr(), control[:controlSize])
			note(unmap(from), netip.AddrPortFrom(to, uint16(port)), data[:size])
			_, _, _ = conn.WriteMsgUDPAddrPort(data[:size], sentFrom(to), from) // a forged source has no route
		}
	})
	return conn
}

// arrivedAt reads a datagram's destination from its control message.
func arrivedAt(from netip.Addr, control []byte) (to netip.Addr) {
	if from.Is4() {
		var message ipv4.ControlMessage
		if message.Parse(control) == nil {
			to, _ = netip.AddrFromSlice(message.Dst)
		}
		return to.Unmap()
	}
	var message ipv6.ControlMessage
	if message.Parse(control) == nil {
		to, _ = netip.AddrFromSlice(message.Dst)
	}
	return to
}

// sentFrom is the control message that sets a datagram's source.
func sentFrom(source netip.Addr) []byte {
	if source.Is4() {
		return (&ipv4.ControlMessage{Src: source.AsSlice()}).Marshal()
	}
	return (&ipv6.ControlMessage{Src: source.AsSlice()}).Marshal()
}
