package proxied

import (
	"io"
	"net"
	"strconv"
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

// longLink puts farAddress a round trip away from the pod, behind two veth pairs with a delay between them.
type longLink struct{ out, back lab.Delay }

func (link *longLink) mostInFlight() int64 {
	return max(link.out.MostInFlight(), link.back.MostInFlight())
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

	link := &longLink{
		out:  lab.Delay{From: "wire0", To: "wire1", Time: roundTrip / 2, Protocol: unix.ETH_P_ALL},
		back: lab.Delay{From: "wire1", To: "wire0", Time: roundTrip / 2, Protocol: unix.ETH_P_ALL},
	}
	l.World.StartDelay(t, &link.out)
	l.World.StartDelay(t, &link.back)
	return link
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
			for moved := 0; link.mostInFlight() < wanted; moved++ {
				if moved == mostMiB {
					t.Fatalf("at most %d bytes were in flight, want %d", link.mostInFlight(), wanted)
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
