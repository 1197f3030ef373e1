package vault

import (
	"bufio"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"fastlet-egress/internal/authority"
	"fastlet-egress/internal/policy"
	"fastlet-egress/verify/lab"
)

// arrival is a request as an origin saw it.
type arrival struct {
	address, host string
	header        http.Header

	tls        bool
	serverName string
	provedName bool // its certificate was trusted, and for serverName
}

// origins are the World's own servers on the usual ports, which can prove any
// name, and a server on extraPort, which at two addresses cannot.
type origins struct {
	world             *lab.World
	trusted, stranger *authority.Minter
	worldSeen         int

	mu      sync.Mutex
	arrived []arrival
}

func newOrigins(t *testing.T, l *lab.Lab) *origins {
	t.Helper()
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	newCA := func(file string) *authority.Minter {
		ca, err := authority.Generate(time.Now())
		check(err)
		check(ca.Export(filepath.Join(l.Dir, file)))
		minter, err := authority.NewMinter(ca, nil)
		check(err)
		return minter
	}
	o := &origins{world: l.World, trusted: newCA("roots/extra-port.pem"), stranger: newCA("stranger.pem")}
	check(os.Symlink(l.World.CA.File, filepath.Join(l.Dir, "roots", "world.pem")))
	l.Egress.Settings["MITMPROXY_UPSTREAM_TRUST_DIR"] = filepath.Join(l.Dir, "roots")
	l.Egress.Settings["MITMPROXY_EXTRA_PORTS"] = fmt.Sprint(extraPort)

	for name, address := range zone {
		l.World.Zone.AddTTL(name, 300, address)
	}
	for _, pattern := range []string{"/v1/", "/v2/"} {
		l.World.Mux.HandleFunc(pattern, func(out http.ResponseWriter, r *http.Request) {
			out.Header().Set("Trailer", "X-Echo-Trailer")
			out.Header().Set("X-Echo", echoOf(r))
			out.WriteHeader(http.StatusOK)
			out.Header().Set("X-Echo-Trailer", echoOf(r))
		})
	}
	l.World.Serve(extraPort, o.serve)
	return o
}

// echoOf is what a careless server puts in a header of its reply.
func echoOf(r *http.Request) string { return "got " + strings.Join(secretsIn(r.Header), " and ") }

func secretsIn(header http.Header) (secrets []string) {
	for _, values := range header {
		for _, value := range values {
			if strings.Contains(value, secretPrefix) {
				secrets = append(secrets, value)
			}
		}
	}
	return secrets
}

func (o *origins) serve(conn net.Conn) {
	address, _, _ := net.SplitHostPort(conn.LocalAddr().String())
	seen, reader := arrival{address: address}, bufio.NewReader(conn)
	const tlsHandshake = 0x16
	if first, err := reader.Peek(1); err == nil && first[0] == tlsHandshake {
		conn = tls.Server(peeked{conn, reader}, &tls.Config{GetCertificate: func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
			seen.tls, seen.serverName = true, hello.ServerName
			switch address {
			case untrusted:
				return o.stranger.Leaf("", policy.Name(hello.ServerName), time.Now())
			case wrongName:
				return o.trusted.Leaf("", "somebody-else.test", time.Now())
			}
			seen.provedName = true
			return o.trusted.Leaf("", policy.Name(hello.ServerName), time.Now())
		}})
		reader = bufio.NewReader(conn)
	}
	for {
		r, err := http.ReadRequest(reader)
		if err != nil {
			return
		}
		seen.host, seen.header = r.Host, r.Header
		o.mu.Lock()
		o.arrived = append(o.arrived, seen)
		o.mu.Unlock()
		_, _ = io.Copy(io.Discard, r.Body) // after an error, the next read fails too
		fmt.Fprintf(conn, "HTTP/1.1 200 OK\r\nX-Echo: %s\r\nContent-Length: 0\r\n\r\n", echoOf(r))
	}
}

type peeked struct {
	net.Conn
	reader *bufio.Reader
}

func (c peeked) Read(p []byte) (int, error) { return c.reader.Read(p) }

// take returns what has arrived since its last call. Requests must be sent one at a time.
func (o *origins) take() []arrival {
	o.mu.Lock()
	defer o.mu.Unlock()
	arrived, requests := o.arrived, o.world.Requests()
	for _, r := range requests[o.worldSeen:] {
		address, _, _ := net.SplitHostPort(r.Address)
		overTLS := r.ServerName != ""
		arrived = append(arrived, arrival{address, r.Host, o.world.LastHeader(r.Host), overTLS, r.ServerName, overTLS})
	}
	o.arrived, o.worldSeen = nil, len(requests)
	return arrived
}
