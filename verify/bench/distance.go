package main

import (
	"encoding/binary"
	"fmt"
	"net"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

const farRoundTrip = 20 * time.Millisecond

// Where things are in a frame that has no IP options, and in what a packet socket reads.
const (
	protocolOffset = 14 + 9
	tcpFlagsOffset = 14 + 20 + 13
	synFlag        = 0x02

	virtioHeaderSize = 10
	macSize          = 6
)

// distanceOrigins makes the World answer a SYN only after connect has returned, as a real origin does.
// Over a bare veth the whole handshake happens inside that system call, which spares a proxy a wait.
// With a round trip, every TCP segment to the World is held for that long.
//
// Not every kernel has netem. So the World drops those segments, and we read them from the
// device and deliver them again through loopback. What the World sends takes no detour.
func (l *pod) distanceOrigins(roundTrip time.Duration) {
	const wholeFrame = 1 << 18
	match := "meta l4proto tcp"
	filter := []bpf.Instruction{
		bpf.LoadAbsolute{Off: protocolOffset, Size: 1}, bpf.JumpIf{Cond: bpf.JumpEqual, Val: unix.IPPROTO_TCP, SkipTrue: 1}, bpf.RetConstant{},
	}
	if roundTrip == 0 {
		match = "tcp flags & syn == syn"
		filter = append(filter, bpf.LoadAbsolute{Off: tcpFlagsOffset, Size: 1}, bpf.JumpIf{Cond: bpf.JumpBitsSet, Val: synFlag, SkipTrue: 1}, bpf.RetConstant{})
	}
	from := l.packetSocket("eth0", append(filter, bpf.RetConstant{Val: wholeFrame}))
	to := l.packetSocket("lo", []bpf.Instruction{bpf.RetConstant{}})
	l.World.MustRun("nft", fmt.Sprintf(`table ip distance { chain prerouting { type filter hook prerouting priority 0; iifname "eth0" %s drop; }; }`, match))

	type frame struct {
		data []byte
		due  time.Time
	}
	frames := make(chan frame, 1<<14)
	var carriers sync.WaitGroup
	carriers.Go(func() {
		defer close(frames)
		buf := make([]byte, wholeFrame)
		for n, err := from.Read(buf); err == nil; n, err = from.Read(buf) {
			clear(buf[virtioHeaderSize:][:macSize]) // loopback's address is all zeros
			frames <- frame{slices.Clone(buf[:n]), time.Now().Add(roundTrip)}
		}
	})
	carriers.Go(func() {
		for f := range frames {
			time.Sleep(time.Until(f.due))
			_, _ = to.Write(f.data) // TCP sends a lost frame again
		}
	})
	l.t.Cleanup(func() {
		from.Close()
		to.Close()
		carriers.Wait()
	})
}

// packetSocket reads the IPv4 frames that arrive at a device of the World and pass the filter.
// Its virtio header carries checksum offload across.
func (l *pod) packetSocket(device string, filter []bpf.Instruction) (file *os.File) {
	raw, err := bpf.Assemble(filter)
	l.must(err)
	program := make([]unix.SockFilter, len(raw))
	for i, step := range raw {
		program[i] = unix.SockFilter{Code: step.Op, Jt: step.Jt, Jf: step.Jf, K: step.K}
	}
	l.must(l.World.Do(func() error {
		link, err := net.InterfaceByName(device)
		if err != nil {
			return err
		}
		fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		file = os.NewFile(uintptr(fd), device)
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, 4<<20) // a smaller one only loses frames
		if err := unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_VNET_HDR, 1); err != nil {
			return err
		}
		if err := unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: uint16(len(program)), Filter: &program[0]}); err != nil {
			return err
		}
		ipv4 := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_IP))
		return unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: ipv4, Ifindex: link.Index})
	}))
	return file
}
