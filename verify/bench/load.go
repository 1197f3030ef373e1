package main

import (
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"fastlet-egress/verify/lab"
)

const (
	connectionsAtOnce = 16
	chunkSize         = 256 << 10
)

// load is TCP that starts with a real ClientHello, which no load tool of
// Debian's sends without also paying for the handshake.
type load struct {
	*pod
	box   *lab.Sandbox
	hello []byte
}

func (l *pod) newLoad(box *lab.Sandbox) *load {
	ld := &load{pod: l, box: box, hello: lab.ClientHello(&tls.Config{ServerName: originName})}
	serve := func(port int, reply func(net.Conn)) {
		l.World.Serve(port, func(conn net.Conn) {
			if _, err := io.ReadFull(conn, make([]byte, len(ld.hello))); err == nil {
				reply(conn)
			}
		})
	}
	serve(shortPort, func(conn net.Conn) { _, _ = conn.Write([]byte{1}) }) // the client notices a failure
	serve(streamPort, func(conn net.Conn) {
		var err error
		for chunk := make([]byte, chunkSize); err == nil; {
			_, err = conn.Write(chunk)
		}
	})
	l.reusePorts(box)
	return ld
}

// reusePorts is needed because both contenders go through every port several times a run.
func (l *pod) reusePorts(box *lab.Sandbox) {
	for _, host := range []*lab.Host{box.Host, l.Pod} {
		host.Sysctl("net/ipv4/ip_local_port_range", "16000 65000")
		host.Sysctl("net/ipv4/tcp_tw_reuse", "1")
	}
	l.World.Sysctl("net/ipv4/tcp_max_tw_buckets", "0")
}

// open must be called inside the sandbox. That ties the goroutine to its thread,
// where blocking calls cost far less than Go's poller.
func (ld *load) open(to netip.AddrPort) (fd int, err error) {
	if fd, err = unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0); err != nil {
		return 0, err
	}
	patience := unix.NsecToTimeval(int64(lab.Patience))
	err = unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, unix.SO_RCVTIMEO, &patience)
	if err == nil {
		err = unix.Connect(fd, &unix.SockaddrInet4{Addr: to.Addr().As4(), Port: int(to.Port())})
	}
	if err == nil {
		_, err = unix.Write(fd, ld.hello)
	}
	if err != nil {
		unix.Close(fd)
	}
	return fd, err
}

func read(fd int, into []byte) (n int, err error) {
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		n, err = unix.Read(fd, into)
	}
	return n, err
}

// connect counts whole exchanges with the origin: connect, hello, reply, and an orderly close.
func (ld *load) connect() (connections float64, took time.Duration) {
	var done atomic.Int64
	var clients errgroup.Group
	began := time.Now()
	for range connectionsAtOnce {
		clients.Go(func() error {
			return ld.box.Do(func() (err error) {
				for again := true; again && err == nil; again = time.Since(began) < ld.duration {
					err = ld.exchange(netip.AddrPortFrom(netip.MustParseAddr(origin), shortPort))
					done.Add(1)
				}
				return err
			})
		})
	}
	ld.must(clients.Wait())
	return float64(done.Load()), time.Since(began)
}

func (ld *load) exchange(to netip.AddrPort) error {
	fd, err := ld.open(to)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	var reply [2]byte
	for _, want := range []int{1, 0} {
		if n, err := read(fd, reply[:]); n != want {
			return errors.Join(fmt.Errorf("a connection read %d bytes, want %d", n, want), err)
		}
	}
	return nil
}

// gigabitsPerSecond is one download, without its first part.
func (ld *load) gigabitsPerSecond(leftOut time.Duration) float64 {
	var fd int
	ld.must(ld.box.Do(func() (err error) {
		fd, err = ld.open(netip.AddrPortFrom(netip.MustParseAddr(origin), streamPort))
		return err
	}))
	defer unix.Close(fd)
	download := func(chunk []byte) (int, error) { return read(fd, chunk) }
	ld.readFor(leftOut, download)
	return ld.readFor(ld.duration, download)
}

// readFor reads at least once, and returns the rate in Gbit/s.
func (l *pod) readFor(length time.Duration, read func([]byte) (int, error)) float64 {
	total, chunk, began := 0, make([]byte, chunkSize), time.Now()
	for total == 0 || time.Since(began) < length {
		n, err := read(chunk)
		if n <= 0 {
			l.t.Fatalf("the download ended: %v", err)
		}
		total += n
	}
	return 8 * float64(total) / time.Since(began).Seconds() / 1e9
}
