//go:build memory

package memory

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"fastlet-egress/verify/lab"
)

const (
	// downloadPort answers a request with bytes, until the client goes away. It reads nothing more.
	downloadPort = 9443
	request      = "GET / HTTP/1.1\r\nHost: files.test\r\n\r\n"
)

var zeros = make([]byte, 1<<20)

// smallBuffers keeps the test's own ends of stalled connections from filling the machine.
var smallBuffers = &net.Dialer{Timeout: lab.Patience, Control: func(_, _ string, raw syscall.RawConn) error {
	return raw.Control(func(fd uintptr) {
		_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUF, 64<<10) // any size is accepted
		_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_SNDBUF, 64<<10)
	})
}}

func serveDownloads(l *lab.Lab) {
	const longestDownload = 256 // MiB
	l.World.Serve(downloadPort, func(conn net.Conn) {
		_ = conn.(*net.TCPConn).SetWriteBuffer(64 << 10) // as for smallBuffers
		_ = conn.(*net.TCPConn).SetReadBuffer(64 << 10)
		_, err := bufio.NewReader(conn).ReadString('\n')
		for sent := 0; err == nil && sent < longestDownload; sent++ {
			_, err = conn.Write(zeros)
		}
	})
}

// sendUntilStalled writes the chunks, and gives up without an error once the peer has stopped reading.
func sendUntilStalled(conn net.Conn, chunks ...[]byte) error {
	for _, chunk := range chunks {
		_ = conn.SetWriteDeadline(time.Now().Add(time.Second)) // fails only once closed
		if _, err := conn.Write(chunk); errors.Is(err, os.ErrDeadlineExceeded) {
			return nil
		} else if err != nil {
			return err
		}
	}
	return nil
}

// stalledRelay downloads some bytes at full speed, which makes the kernel enlarge
// the buffers, and then reads no more. With upload it also sends more than the origin reads.
func stalledRelay(ctx context.Context, box *lab.Sandbox, download int64, upload bool) (net.Conn, error) {
	conn, err := box.DialWith(ctx, smallBuffers, "tcp", lab.HostPort(lab.Web, downloadPort))
	if err != nil {
		return nil, err
	}
	_ = conn.SetReadDeadline(time.Now().Add(lab.Patience)) // fails only once closed
	if err = sendUntilStalled(conn, []byte(request)); err == nil {
		_, err = io.CopyN(io.Discard, conn, download)
	}
	if err == nil && upload {
		err = sendUntilStalled(conn, zeros, zeros, zeros, zeros)
	}
	if err != nil {
		conn.Close()
		return nil, err
	}
	return conn, nil
}

// hold opens count connections at once, and keeps those that the daemon does not
// refuse until release is called or the test ends. It wants at least one.
func (p *pod) hold(count int, open func(n int) (net.Conn, error)) (release func()) {
	p.t.Helper()
	conns := make([]net.Conn, count)
	held := inParallel(count, func(n int) bool {
		conns[n], _ = open(n)
		return conns[n] != nil
	})
	release = sync.OnceFunc(func() {
		for _, conn := range conns {
			if conn != nil {
				conn.Close()
			}
		}
	})
	p.t.Cleanup(release)
	if held == 0 {
		p.t.Fatalf("none of %d connections was accepted", count)
	}
	p.t.Logf("%d of %d connections were accepted", held, count)
	return release
}

// awaitSteadyUsage waits until the container's memory has stopped growing.
func (p *pod) awaitSteadyUsage() {
	p.t.Helper()
	p.Eventually("the memory stops growing", func() bool {
		before := p.container.Usage().Total()
		time.Sleep(time.Second)
		return p.container.Usage().Total() < before+1<<20
	})
}

func TestStalledRelays(t *testing.T) {
	t.Parallel()
	for name, load := range map[string]struct {
		sandboxes, relays int
		download          int64
		upload            bool
	}{
		"downloads_of_one_sandbox": {1, 64, 4 << 20, false},
		"both_ways_in_a_full_pod":  {8, 128, 128 << 10, true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			if load.sandboxes > 1 {
				skipIfShort(t)
			}
			p := startPod(t)
			boxes := p.sandboxes(load.sandboxes, proxiedPolicy)
			p.hold(len(boxes)*load.relays, func(n int) (net.Conn, error) {
				return stalledRelay(t.Context(), boxes[n%len(boxes)], load.download, load.upload)
			})
			p.awaitSteadyUsage()
			p.activate(p.Sandbox("late"), proxiedPolicy).Served("late.test", lab.Web, 443)
			p.checkSurvives()
		})
	}
}

var longHead = []byte("GET / HTTP/1.1\r\nCookie: " + strings.Repeat("x", 63<<10))

// unfinishedPreamble sends almost as much of a request's head as the proxy reads, and names no host.
func unfinishedPreamble(ctx context.Context, box *lab.Sandbox) (net.Conn, error) {
	conn, err := box.DialWith(ctx, smallBuffers, "tcp", lab.HostPort(lab.Web, 80))
	if err != nil {
		return nil, err
	}
	if err := sendUntilStalled(conn, longHead); err != nil {
		conn.Close()
		return nil, fmt.Errorf("send the head: %w", err)
	}
	return conn, nil
}

func TestUnfinishedPreambles(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	p := startPod(t)
	boxes := p.sandboxes(16, proxiedPolicy)
	p.hold(3000, func(n int) (net.Conn, error) { return unfinishedPreamble(t.Context(), boxes[n%len(boxes)]) })
	p.awaitSteadyUsage()
	p.checkSurvives()
}
