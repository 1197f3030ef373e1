package main

import (
	"bufio"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"fastlet-egress/verify/lab"
)

const endlessPath = "/endless"

// serveSecureOrigin refuses a request without the secret. It speaks only
// HTTP/1.1, so that it costs the same behind every contender.
func (l *pod) serveSecureOrigin() {
	reply, chunk := []byte(strings.Repeat("x", 64)), make([]byte, chunkSize)
	server := &http.Server{ErrorLog: log.New(io.Discard, "", 0), ReadHeaderTimeout: lab.Patience}
	server.Handler = http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
		switch {
		case r.Header.Get("Authorization") != "Bearer "+secret:
			out.WriteHeader(http.StatusUnauthorized)
		case r.URL.Path == endlessPath:
			out.Header().Set("Content-Length", strconv.Itoa(1<<40))
			for err := error(nil); err == nil; { // until the client closes
				_, err = out.Write(chunk)
			}
		default:
			_, _ = out.Write(reply) // the client notices a failure
		}
	})
	listener := tls.NewListener(l.World.Listen(fmt.Sprint(":", securePort)), &tls.Config{
		GetCertificate: l.World.CA.Certificate, CurvePreferences: []tls.CurveID{tls.X25519},
	})
	go func() { _ = server.Serve(listener) }() // returns when closed
	l.t.Cleanup(func() { server.Close() })
}

// secureLoad is HTTPS from a sandbox, through the decryptor with this process ID.
type secureLoad struct {
	*pod
	box    *lab.Sandbox
	pid    int
	client *tls.Config
}

// keptAliveRequests has one request in flight on each connection. The handshakes fall into a warm-up.
func (ld *secureLoad) keptAliveRequests(options []string) sample {
	warmUp, before := ld.duration/4, ld.cpuTime(ld.pid)
	inMilliseconds := func(d time.Duration) string { return fmt.Sprintf("%dms", d.Milliseconds()) }
	length := []string{"--warm-up-time", inMilliseconds(warmUp), "--duration", inMilliseconds(ld.duration)}
	if ld.requests > 0 {
		length = []string{"--requests", strconv.Itoa(ld.requests)}
	}
	report := ld.box.MustRun("h2load", slices.Concat(options, length, []string{
		"--clients", strconv.Itoa(connectionsAtOnce), "--connect-to", lab.HostPort(origin, securePort), "https://" + lab.HostPort(originName, securePort),
	})...)
	used := ld.cpuTime(ld.pid) - before
	if !strings.Contains(report, " 0 failed, 0 errored") || !strings.Contains(report, " 0 3xx, 0 4xx, 0 5xx") {
		ld.t.Fatalf("not every request got a 200:\n%s", report)
	}
	perSecond := ld.numberAfter(report, "status codes:") / ld.duration.Seconds()
	return sample{rate: perSecond, cpuEach: microseconds(used) / (perSecond * (warmUp + ld.duration).Seconds())}
}

// get makes one request on a new connection, which the caller closes. It also returns the reply's body.
func (ld *secureLoad) get(path string) (net.Conn, io.Reader, error) {
	socket, err := ld.box.DialContext(context.Background(), "tcp", lab.HostPort(origin, securePort))
	if err != nil {
		return nil, nil, err
	}
	conn := tls.Client(socket, ld.client)
	_ = conn.SetDeadline(time.Now().Add(lab.Patience + ld.duration)) // fails only once closed
	var response *http.Response
	if _, err = fmt.Fprintf(conn, "GET %s HTTP/1.1\r\nHost: %s\r\n\r\n", path, lab.HostPort(originName, securePort)); err == nil {
		response, err = http.ReadResponse(bufio.NewReader(conn), nil) //nolint:bodyclose // closing it would read an endless body; the connection is closed
	}
	if err == nil && response.StatusCode != http.StatusOK {
		err = fmt.Errorf("a request got %s", response.Status)
	}
	if err != nil {
		conn.Close()
		return nil, nil, err
	}
	return conn, response.Body, nil
}

// open returns a connection that has carried one whole request and its reply.
func (ld *secureLoad) open() (net.Conn, error) {
	conn, body, err := ld.get("/")
	if err != nil {
		return nil, err
	}
	if _, err := io.Copy(io.Discard, body); err != nil {
		conn.Close()
		return nil, err
	}
	return conn, nil
}

// handshakesPerSecond counts new connections with a full handshake and one request each.
func (ld *secureLoad) handshakesPerSecond() float64 {
	var done atomic.Int64
	var clients errgroup.Group
	began := time.Now()
	for range connectionsAtOnce {
		clients.Go(func() error {
			for again := true; again; again = time.Since(began) < ld.duration {
				conn, err := ld.open()
				if err != nil {
					return err
				}
				conn.Close()
				done.Add(1)
			}
			return nil
		})
	}
	ld.must(clients.Wait())
	return float64(done.Load()) / time.Since(began).Seconds()
}

// gigabitsPerSecond is one download.
func (ld *secureLoad) gigabitsPerSecond() float64 {
	conn, body, err := ld.get(endlessPath)
	ld.must(err)
	defer conn.Close()
	return ld.readFor(ld.duration, body.Read)
}

// kibibytesForEachIdle is the growth of the decryptor's resident memory, which leaves out socket buffers.
func (ld *secureLoad) kibibytesForEachIdle(count int) float64 {
	hold := func(count int) float64 {
		for range count {
			conn, err := ld.open()
			ld.must(err)
			ld.t.Cleanup(func() { conn.Close() })
		}
		return ld.mebibytesOf(ld.pid, "VmRSS")
	}
	before := hold(count) // these pay the fixed costs: code, the certificate, and the room that the collector leaves for garbage
	return (hold(count) - before) * 1024 / float64(count)
}
