package e2e

import (
	"bytes"
	"crypto/rand"
	"encoding/binary"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"fastlet-egress/verify/lab"
)

// rawPacket is an IP packet's payload, up to the data.
type rawPacket struct {
	protocol byte
	header   []byte
}

func tcpSegment(flags byte) rawPacket {
	header := []byte{0, 0, 0x01, 0xbb, 0, 0, 0, 1, 0, 0, 0, 1, 5 << 4, flags, 0xff, 0xff, 0, 0, 0, 0}
	_, _ = rand.Read(header[:2]) // the source port; it never fails
	header[0] |= 0x80
	return rawPacket{unix.IPPROTO_TCP, header}
}

func internetChecksum(data []byte) uint16 {
	var sum uint32
	for pair := range slices.Chunk(data, 2) {
		sum += uint32(binary.BigEndian.Uint16(append(pair, 0)))
	}
	sum = sum>>16 + sum&0xffff
	return ^uint16(sum + sum>>16)
}

// arrives reports whether a packet from a sandbox gets to a host within the wait.
func (p rawPacket) arrives(t *testing.T, from *lab.Sandbox, at *lab.Host, to string, wait time.Duration) bool {
	t.Helper()
	open := func(host *lab.Host) (conn *net.IPConn) {
		noError(t, host.Do(func() (err error) {
			conn, err = net.ListenIP("ip4:"+strconv.Itoa(int(p.protocol)), nil)
			return err
		}))
		return conn
	}
	sender, receiver := open(from.Host), open(at)
	defer sender.Close()
	defer receiver.Close()

	data := []byte(rand.Text())
	packet := slices.Concat(p.header, data)
	switch p.protocol {
	case unix.IPPROTO_ICMP:
		binary.BigEndian.PutUint16(packet[2:], internetChecksum(packet))
	case unix.IPPROTO_TCP:
		pseudo := slices.Concat(netip.MustParseAddr(from.IP).AsSlice(), netip.MustParseAddr(to).AsSlice(), []byte{0, p.protocol, 0, byte(len(packet))})
		binary.BigEndian.PutUint16(packet[16:], internetChecksum(append(pseudo, packet...)))
	}
	_, err := sender.WriteToIP(packet, &net.IPAddr{IP: net.ParseIP(to)})
	noError(t, err)
	noError(t, receiver.SetReadDeadline(time.Now().Add(wait)))
	for buffer := make([]byte, 1500); ; {
		size, err := receiver.Read(buffer)
		if err != nil || bytes.Contains(buffer[:size], data) {
			return err == nil
		}
	}
}

func TestOtherProtocolsAndStrayPackets(t *testing.T) {
	t.Parallel()
	const syn, ack, fin = 0x02, 0x10, 0x01
	ping := func(id byte) rawPacket { return rawPacket{unix.IPPROTO_ICMP, []byte{8, 0, 0, 0, 0, id, 0, 1}} }
	gre, experimental := rawPacket{unix.IPPROTO_GRE, []byte{0, 0, 8, 0}}, rawPacket{253, nil}
	l := lab.New(t)
	addNames(l)
	box, denying := l.Sandbox("a"), l.Sandbox("denying")
	world := l.World.Host
	want := func(arrives bool, p rawPacket, from *lab.Sandbox, at *lab.Host, to string) {
		t.Helper()
		if wait := map[bool]time.Duration{true: lab.Patience, false: lab.Silence}[arrives]; p.arrives(t, from, at, to, wait) != arrives {
			t.Errorf("protocol %d % x to %s: arrives is %t", p.protocol, p.header, to, !arrives)
		}
	}
	strays := func() []rawPacket {
		return []rawPacket{tcpSegment(ack), tcpSegment(fin), {unix.IPPROTO_ICMP, []byte{0, 0, 0, 0, 0, 9, 0, 1}}}
	}
	for _, p := range strays() {
		want(true, p, box, world, lab.Web)
	}
	want(true, ping(1), box, l.Pod, lab.PodAddress)
	want(true, ping(1), denying, l.Pod, lab.Gateway)

	l.ConfigMap.Publish(lab.Rules{lab.PortCap: "443"})
	l.Egress.Start()
	box.Activate(lab.DefaultDeny(lab.Allow("a.test"), lab.Allow(lab.Other, 443))).Resolves("a.test", lab.Web)
	denying.SetBinding(lab.DefaultAllow()).OK()
	for _, p := range []rawPacket{ping(2), gre, experimental} {
		want(true, p, box, world, lab.Web)
		want(false, p, box, world, lab.Other)
	}
	want(true, tcpSegment(syn), box, world, lab.Web)
	for _, p := range strays() {
		want(false, p, box, world, lab.Web)
	}
	want(false, ping(3), box, l.Pod, lab.PodAddress)
	want(false, ping(3), denying, l.Pod, lab.Gateway)
}
