package lab

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

// Flow is an open TCP connection or UDP flow to an echoing port.
type Flow struct {
	net.Conn
	host *Host
}

// Open starts a "tcp" or "udp" flow that has to carry data, until the test ends.
func (h *Host) Open(network, address string, port int) *Flow {
	h.lab.t.Helper()
	flow, outcome := h.open(network, "", address, port, Patience)
	if outcome != Passes {
		h.lab.t.Fatalf("%s: %s to %s: %s", h, network, HostPort(address, port), outcome)
	}
	h.lab.t.Cleanup(func() { flow.Close() })
	if flow.isUDP() {
		h.lab.must(h.lab.keepIdleUDPFlows())
	}
	flow.Continues()
	return flow
}

// keepIdleUDPFlows lengthens the pod's conntrack timeouts, unless the test has set its own.
// On a busy machine, the kernel's 30 s can pass between two steps of a test.
func (l *Lab) keepIdleUDPFlows() error {
	longer := strconv.Itoa(int(30 * Patience / time.Second))
	return l.Pod.Do(func() error {
		for name, standard := range map[string]string{"udp_timeout": "30\n", "udp_timeout_stream": "120\n"} {
			path := "/proc/sys/net/netfilter/nf_conntrack_" + name
			seconds, err := os.ReadFile(path)
			if string(seconds) == standard {
				err = os.WriteFile(path, []byte(longer), 0)
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
}

// Continues stops the test unless the flow still carries data both ways.
func (f *Flow) Continues() {
	f.host.lab.t.Helper()
	if got := f.probe(Patience); got != Passes {
		f.host.lab.t.Fatalf("%s: open flow to %v: %s, want it to continue", f.host, f.RemoteAddr(), got)
	}
}

// Ended stops the test unless the flow is now dropped or reset.
func (f *Flow) Ended() {
	f.host.lab.t.Helper()
	if got := f.probe(Silence); got != Dropped && got != Reset {
		f.host.lab.t.Fatalf("%s: open flow to %v: %s, want it ended", f.host, f.RemoteAddr(), got)
	}
}

// Receives reports whether data arrives unasked, as from World.Push.
func (f *Flow) Receives(data string) bool { return f.await([]byte(data), Silence) == Passes }

// probeData is unique, and starts as neither TLS nor HTTP does.
func probeData() []byte { return []byte("\x00" + rand.Text()) }

func (f *Flow) probe(wait time.Duration) Outcome {
	data := probeData()
	outcome := f.exchange(data, wait)
	if outcome == Dropped && f.isUDP() {
		// On a busy machine the silence may be the echo server's own.
		f.host.lab.World.drainUDP()
		outcome = f.await(data, Silence/5)
	}
	return outcome
}

func (f *Flow) isUDP() bool { return f.LocalAddr().Network() == "udp" }

func (f *Flow) exchange(data []byte, wait time.Duration) Outcome {
	if _, err := f.Write(data); err != nil {
		return outcomeOf(err)
	}
	return f.await(data, wait)
}

// await skips what came before data: a banner, or the late echo of another probe.
func (f *Flow) await(data []byte, wait time.Duration) Outcome {
	if err := f.SetReadDeadline(time.Now().Add(wait)); err != nil {
		return outcomeOf(err)
	}
	defer func() { _ = f.SetReadDeadline(time.Time{}) }() // fails only once closed
	var got []byte
	extended := false
	for buffer := make([]byte, 2048); !bytes.Contains(got, data); {
		size, err := f.Read(buffer)
		// On a busy machine the deadline can pass before Go has looked at the socket.
		if errors.Is(err, os.ErrDeadlineExceeded) && !extended {
			switch (Attempt{Conn: f.Conn}).Heard() {
			case Passes:
				extended, err = true, f.SetReadDeadline(time.Now().Add(4*Silence))
			case Reset:
				err = io.EOF
			}
		}
		got = append(got, buffer[:size]...)
		if err != nil && len(got) > 0 && string(got) != Banner {
			return Garbled
		} else if err != nil {
			return outcomeOf(err)
		}
	}
	return Passes
}

func outcomeOf(err error) Outcome {
	// A drop in the sender's own output hook shows as EPERM.
	if errors.Is(err, os.ErrDeadlineExceeded) || errors.Is(err, unix.EPERM) {
		return Dropped
	}
	for _, refusal := range []error{io.EOF, unix.ECONNREFUSED, unix.ECONNRESET, unix.EPIPE, unix.EHOSTUNREACH, unix.ENETUNREACH} {
		if errors.Is(err, refusal) {
			return Reset
		}
	}
	return Outcome(err.Error())
}

func (h *Host) open(network, source, address string, port int, wait time.Duration) (*Flow, Outcome) {
	to, err := destination(HostPort(address, port))
	if err != nil {
		return nil, outcomeOf(err)
	}
	var conn net.Conn
	if network == "tcp" {
		conn, err = h.connect(to, wait)
	} else {
		conn, err = h.DialWith(context.Background(), &net.Dialer{LocalAddr: &net.UDPAddr{IP: net.ParseIP(source)}}, network, to.String())
	}
	if err != nil {
		return nil, outcomeOf(err)
	}
	return &Flow{conn, h}, Passes
}

// connect leaves the timeout to the kernel. Go's own can expire on a busy
// machine although the handshake has long been completed.
func (h *Host) connect(to netip.AddrPort, wait time.Duration) (net.Conn, error) {
	fd := -1
	var peer unix.Sockaddr
	err := h.Do(func() (err error) {
		family := unix.AF_INET
		if to.Addr().Is4() {
			peer = &unix.SockaddrInet4{Addr: to.Addr().As4(), Port: int(to.Port())}
		} else {
			family, peer = unix.AF_INET6, &unix.SockaddrInet6{Addr: to.Addr().As16(), Port: int(to.Port()), ZoneId: zoneIndex(to.Addr().Zone())}
		}
		fd, err = unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		return err
	})
	if err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(fd), "tcp")
	defer file.Close()
	if err := unix.Connect(fd, peer); err != nil && !errors.Is(err, unix.EINPROGRESS) {
		return nil, err
	}
	deadline, ready := time.Now().Add(wait), 0
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		ready, err = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLOUT}}, int(max(0, time.Until(deadline).Milliseconds())))
	}
	if err != nil {
		return nil, err
	}
	if ready == 0 {
		return nil, os.ErrDeadlineExceeded
	}
	errno, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_ERROR)
	if err != nil {
		return nil, err
	}
	if errno != 0 {
		return nil, unix.Errno(errno)
	}
	return net.FileConn(file)
}

// zoneIndex finds the device of a link-local address in the current namespace.
func zoneIndex(zone string) uint32 {
	if device, err := net.InterfaceByName(zone); err == nil {
		return uint32(device.Index)
	}
	index, _ := strconv.Atoi(zone)
	return uint32(index)
}
