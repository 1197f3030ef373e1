package proxied

import (
	"encoding/binary"
	"io"
	"net"
	"os"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"fastlet-egress/verify/lab"
)

const (
	farAddress = "198.18.7.1"
	roundTrip  = 20 * time.Millisecond

	downloadPort = 7001 // sends until the client closes
	uploadPort   = 7002 // reads until the client closes
)

// longLink puts farAddress a round trip away from the pod. Not every kernel has netem, so the
// test itself carries the frames between two veth pairs.
type longLink struct {
	t testing.TB

	// mostInFlight is the most bytes that were on their way at once, in one direction.
	mostInFlight atomic.Int64
}

func newLongLink(t testing.TB, l *lab.Lab) *longLink {
	for _, command := range [][]string{
		{"link", "add", "wire0", "arp", "off", "up", "type", "veth", "peer", "name", "far0", "netns", strconv.Itoa(l.Egress.PID())},
		{"link", "add", "wire1", "arp", "off", "up", "type", "veth", "peer", "name", "far1"},
		{"address", "add", "192.0.2.130/30", "dev", "far1"},
		{"link", "set", "far1", "up"},
	} {
		l.World.MustRun("ip", command...)
	}
	l.Pod.MustRun("ip", "address", "add", "192.0.2.129/30", "dev", "far0")
	l.Pod.MustRun("ip", "link", "set", "far0", "up")
	l.Pod.MustRun("ip", "route", "add", farAddress, "via", "192.0.2.130")

	link := &longLink{t: t}
	near, far := link.tap(l, "wire0"), link.tap(l, "wire1")
	var carriers sync.WaitGroup
	link.carry(&carriers, near, far)
	link.carry(&carriers, far, near)
	t.Cleanup(func() {
		near.Close()
		far.Close()
		carriers.Wait()
	})
	return link
}

// tap opens a packet socket. Its virtio header carries segmentation and checksum offload across.
func (link *longLink) tap(l *lab.Lab, device string) (file *os.File) {
	everyProtocol := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_ALL))
	must(link.t, l.World.Do(func() error {
		wire, err := net.InterfaceByName(device)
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
		return unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: everyProtocol, Ifindex: wire.Index})
	}))
	return file
}

func (link *longLink) carry(carriers *sync.WaitGroup, from, to *os.File) {
	type frame struct {
		data []byte
		due  time.Time
	}
	frames := make(chan frame, 1<<14)
	var inFlight atomic.Int64
	carriers.Go(func() {
		defer close(frames)
		buf := make([]byte, 128<<10)
		for n, err := from.Read(buf); err == nil; n, err = from.Read(buf) {
			if now := inFlight.Add(int64(n)); now > link.mostInFlight.Load() {
				link.mostInFlight.Store(now)
			}
			frames <- frame{slices.Clone(buf[:n]), time.Now().Add(roundTrip / 2)}
		}
	})
	carriers.Go(func() {
		for f := range frames {
			time.Sleep(time.Until(f.due))
			inFlight.Add(-int64(len(f.data)))
			_, _ = to.Write(f.data) // TCP sends a lost frame again
		}
	})
}

// farTransfer opens a relay over a long link. Each call of move downloads or uploads 1 MiB.
func farTransfer(t testing.TB, port int) (link *longLink, move func()) {
	l := lab.New(t)
	l.World.Zone.Add("far.test", farAddress)
	l.Egress.Start()
	link = newLongLink(t, l)
	l.World.Serve(uploadPort, func(conn net.Conn) { _, _ = io.Copy(io.Discard, conn) })
	l.World.Serve(downloadPort, func(conn net.Conn) {
		var err error
		for chunk := make([]byte, 1<<20); err == nil; {
			_, err = conn.Write(chunk)
		}
	})
	conn, err := l.Sandbox("a").Activate(`{"allow_out":["far.test"]}`).DialContext(t.Context(), "tcp", lab.HostPort(farAddress, port))
	must(t, err)
	t.Cleanup(func() { conn.Close() })
	_, err = io.WriteString(conn, request("far.test"))
	must(t, err)
	chunk := make([]byte, 1<<20)
	return link, func() {
		must(t, conn.SetDeadline(time.Now().Add(lab.Patience)))
		if port == uploadPort {
			_, err = conn.Write(chunk)
		} else {
			_, err = io.ReadFull(conn, chunk)
		}
		must(t, err)
	}
}

var farPorts = map[string]int{"download": downloadPort, "upload": uploadPort}

// A relay starts with buffers of 16 KiB. A window that is fixed during the handshake would stop at 64 KiB.
func TestTheWindowGrowsOverALongLink(t *testing.T) {
	t.Parallel()
	const wanted, mostMiB = 192 << 10, 200
	for direction, port := range farPorts {
		t.Run(direction, func(t *testing.T) {
			link, move := farTransfer(t, port)
			for moved := 0; link.mostInFlight.Load() < wanted; moved++ {
				if moved == mostMiB {
					t.Fatalf("at most %d bytes were in flight, want %d", link.mostInFlight.Load(), wanted)
				}
				move()
			}
		})
	}
}

func BenchmarkOverALongLink(b *testing.B) {
	for direction, port := range farPorts {
		b.Run(direction, func(b *testing.B) {
			_, move := farTransfer(b, port)
			b.SetBytes(1 << 20)
			for b.Loop() {
				move()
			}
		})
	}
}
