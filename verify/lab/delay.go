package lab

import (
	"encoding/binary"
	"net"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

const (
	// WholeFrame is what a filter returns to pass a frame, however large.
	WholeFrame = 1 << 18

	// A packet socket puts a virtio header before each frame, which carries segmentation and checksum offload across.
	virtioHeaderSize = 10
	macSize          = 6
)

// Delay carries frames from one device of a host to another, and holds each for a while. Not
// every kernel has netem. Its goroutines run from StartDelay until the test ends.
type Delay struct {
	From, To string // devices
	Time     time.Duration
	Protocol uint16            // an EtherType, or unix.ETH_P_ALL
	Filter   []bpf.Instruction // picks among those frames; nil picks all

	inFlight, mostInFlight atomic.Int64
}

// MostInFlight is the most bytes that were on their way at once.
func (d *Delay) MostInFlight() int64 { return d.mostInFlight.Load() }

// StartDelay copies the frames, so the caller sees to it that the originals go nowhere.
func (h *Host) StartDelay(t T, d *Delay) {
	t.Helper()
	from, to := h.packetSocket(t, d.From, d.Protocol, d.Filter), h.packetSocket(t, d.To, 0, nil)
	type frame struct {
		data []byte
		due  time.Time
	}
	frames := make(chan frame, 1<<14)
	var carriers sync.WaitGroup
	carriers.Go(func() {
		defer close(frames)
		buf := make([]byte, WholeFrame)
		for n, err := from.Read(buf); err == nil; n, err = from.Read(buf) {
			if d.To == "lo" {
				clear(buf[virtioHeaderSize:][:macSize]) // loopback's address is all zeros
			}
			d.mostInFlight.Store(max(d.mostInFlight.Load(), d.inFlight.Add(int64(n))))
			frames <- frame{slices.Clone(buf[:n]), time.Now().Add(d.Time)}
		}
	})
	carriers.Go(func() {
		for f := range frames {
			time.Sleep(time.Until(f.due))
			d.inFlight.Add(-int64(len(f.data)))
			_, _ = to.Write(f.data) // TCP sends a lost frame again
		}
	})
	t.Cleanup(func() {
		from.Close()
		to.Close()
		carriers.Wait()
	})
}

// packetSocket writes frames to a device, and reads those that arrive there and match. Protocol zero matches none.
func (h *Host) packetSocket(t T, device string, protocol uint16, filter []bpf.Instruction) (file *os.File) {
	t.Helper()
	err := h.Do(func() error {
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
		// Otherwise a delay in the other direction would have its frames sent back.
		if err := unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_IGNORE_OUTGOING, 1); err != nil {
			return err
		}
		if err := attachFilter(fd, filter); err != nil {
			return err
		}
		network := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, protocol))
		return unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: network, Ifindex: link.Index})
	})
	if err != nil {
		t.Fatalf("a packet socket on %s: %v", device, err)
	}
	return file
}

func attachFilter(fd int, filter []bpf.Instruction) error {
	raw, err := bpf.Assemble(filter)
	if err != nil || len(raw) == 0 {
		return err
	}
	program := make([]unix.SockFilter, len(raw))
	for i, step := range raw {
		program[i] = unix.SockFilter{Code: step.Op, Jt: step.Jt, Jf: step.Jf, K: step.K}
	}
	return unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: uint16(len(program)), Filter: &program[0]})
}
