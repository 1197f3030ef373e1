package lab

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"sync"
	"syscall"

	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"
)

// ServeUDP echoes and records datagrams on more ports.
func (w *World) ServeUDP(ports ...int) {
	w.lab.t.Helper()
	const recorded = 64 // bytes of each datagram
	for _, port := range ports {
		w.udpPorts.add(port)
		w.echoUDP(port, func(from, to netip.AddrPort, data []byte) {
			if !to.Addr().IsLoopback() {
				w.datagrams.add(Arrival{From: from, To: to, Data: string(data[:min(len(data), recorded)])})
			}
		})
	}
}

// Push sends data back along the flow that a datagram arrived on, unasked.
func (w *World) Push(along Arrival, data string) {
	w.lab.t.Helper()
	dialer := &net.Dialer{LocalAddr: net.UDPAddrFromAddrPort(along.To), Control: shareAddress}
	conn, err := w.DialWith(context.Background(), dialer, "udp", along.From.String())
	w.lab.must(err)
	defer conn.Close()
	_, err = conn.Write([]byte(data))
	w.lab.must(err)
}

// ServeEcho makes a port of this host echo, over TCP and UDP.
func (h *Host) ServeEcho(port int) {
	h.lab.t.Helper()
	h.Serve(port, Echo)
	h.echoUDP(port, func(_, _ netip.AddrPort, _ []byte) {})
}

// echoUDP answers on all addresses, each time from the one that was asked.
func (h *Host) echoUDP(port int, note func(from, to netip.AddrPort, data []byte)) {
	h.lab.t.Helper()
	var packets net.PacketConn
	h.lab.must(h.Do(func() (err error) {
		config := net.ListenConfig{Control: shareAddress}
		packets, err = config.ListenPacket(context.Background(), "udp", ":"+strconv.Itoa(port))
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
			to, replyFrom := arrivedAt(unmap(from).Addr(), control[:controlSize])
			note(unmap(from), netip.AddrPortFrom(to, uint16(port)), data[:size])
			_, _, _ = conn.WriteMsgUDPAddrPort(data[:size], replyFrom, from) // a forged source has no route
		}
	})
}

// arrivedAt reads a datagram's destination, and writes it as a reply's source.
func arrivedAt(from netip.Addr, control []byte) (to netip.Addr, reply []byte) {
	if from.Is4() {
		var message ipv4.ControlMessage
		if message.Parse(control) == nil {
			to, _ = netip.AddrFromSlice(message.Dst)
		}
		return to.Unmap(), (&ipv4.ControlMessage{Src: message.Dst}).Marshal()
	}
	var message ipv6.ControlMessage
	if message.Parse(control) == nil {
		to, _ = netip.AddrFromSlice(message.Dst)
	}
	return to, (&ipv6.ControlMessage{Src: message.Dst}).Marshal()
}

func shareAddress(_, _ string, raw syscall.RawConn) error {
	var set error
	err := raw.Control(func(fd uintptr) { set = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEADDR, 1) })
	if err := errors.Join(err, set); err != nil {
		return fmt.Errorf("SO_REUSEADDR: %w", err)
	}
	return nil
}
