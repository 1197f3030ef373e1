package main

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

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
	ld := &load{pod: l, box: box, hello: clientHello(originName)}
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
	// Both contenders go through every port several times a run.
	for _, host := range []*lab.Host{box.Host, l.Pod} {
		host.Sysctl("net/ipv4/ip_local_port_range", "16000 65000")
		host.Sysctl("net/ipv4/tcp_tw_reuse", "1")
	}
	l.World.Sysctl("net/ipv4/tcp_max_tw_buckets", "0")
	return ld
}

func clientHello(name string) []byte {
	client, server := net.Pipe()
	defer server.Close()
	go func() { _ = tls.Client(client, &tls.Config{ServerName: name}).Handshake() }() // fails when the pipe closes
	hello := make([]byte, 16<<10)
	n, _ := server.Read(hello)
	return hello[:n]
}

// open must be called inside the sandbox.
func (ld *load) open(to netip.AddrPort) (*net.TCPConn, error) {
	conn, err := (&net.Dialer{Timeout: lab.Patience, KeepAlive: -1}).DialTCP(context.Background(), "tcp", netip.AddrPort{}, to)
	if err != nil {
		return nil, err
	}
	if err = conn.SetDeadline(time.Now().Add(ld.duration + lab.Patience)); err == nil {
		_, err = conn.Write(ld.hello)
	}
	if err != nil {
		conn.Close()
	}
	return conn, err
}

// connectionsPerSecond counts whole exchanges: connect, hello, reply, and an orderly close.
func (ld *load) connectionsPerSecond(to netip.Addr) float64 {
	var done atomic.Int64
	var clients errgroup.Group
	began := time.Now()
	for range connectionsAtOnce {
		clients.Go(func() error {
			return ld.box.Do(func() (err error) {
				for again := true; again && err == nil; again = time.Since(began) < ld.duration {
					err = ld.exchange(netip.AddrPortFrom(to, shortPort))
					done.Add(1)
				}
				return err
			})
		})
	}
	ld.must(clients.Wait())
	return float64(done.Load()) / time.Since(began).Seconds()
}

func (ld *load) exchange(to netip.AddrPort) error {
	conn, err := ld.open(to)
	if err != nil {
		return err
	}
	defer conn.Close()
	if reply, err := io.ReadAll(conn); err != nil || len(reply) != 1 {
		return fmt.Errorf("a connection got %d bytes, want 1: %w", len(reply), err)
	}
	return nil
}

// bitsPerSecond is one download.
func (ld *load) bitsPerSecond(to netip.Addr) float64 {
	var conn *net.TCPConn
	ld.must(ld.box.Do(func() (err error) {
		conn, err = ld.open(netip.AddrPortFrom(to, streamPort))
		return err
	}))
	defer conn.Close()
	total, chunk, began := 0, make([]byte, chunkSize), time.Now()
	for total == 0 || time.Since(began) < ld.duration {
		n, err := conn.Read(chunk)
		ld.must(err)
		total += n
	}
	return 8 * float64(total) / time.Since(began).Seconds()
}
