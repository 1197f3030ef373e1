package chain

import (
	"bufio"
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"time"

	"golang.org/x/net/http/httpguts"

	"fastlet-egress/internal/credentials"
)

const (
	// attemptTimeout is how long an address of the proxy gets to accept, unless it is the last one.
	attemptTimeout = 3 * time.Second

	maxReplyBytes = 16 << 10
)

// Config describes the chained proxy.
type Config struct {
	Endpoint      Endpoint
	Authorization credentials.Secret // the whole value of Proxy-Authorization; may be empty
	Roots         *x509.CertPool     // for an https proxy; nil for the system's

	// Addrs returns the proxy's addresses, in the order to try them. *Addresses has such a method.
	Addrs func() []netip.Addr
}

// DialFunc makes a TCP connection, with whatever mark and buffer sizes the caller needs.
type DialFunc func(ctx context.Context, to netip.AddrPort) (*net.TCPConn, error)

// Client opens tunnels. It is safe for concurrent use, and has no goroutines.
type Client struct {
	cfg Config
	tls *tls.Config // nil for an http proxy
}

// NewClient connects to nothing yet.
func NewClient(cfg Config) *Client {
	c := &Client{cfg: cfg}
	if cfg.Endpoint.TLS {
		c.tls = &tls.Config{
			ServerName: cfg.Endpoint.host(), RootCAs: cfg.Roots, MinVersion: tls.VersionTLS12,
			NextProtos: []string{"http/1.1"}, ClientSessionCache: tls.NewLRUClientSessionCache(1),
		}
	}
	return c
}

// UsesTLS reports whether Open returns a *tls.Conn.
func (c *Client) UsesTLS() bool { return c.tls != nil }

// RefusedError is a reply to CONNECT other than 2xx. It keeps none of the proxy's own words.
type RefusedError struct{ Status int }

func (e RefusedError) Error() string {
	return fmt.Sprintf("CONNECT was answered with %d %s", e.Status, http.StatusText(e.Status))
}

// Open returns a tunnel to target, which is a host and a port, with no byte of it read
// yet. The tunnel is the *net.TCPConn that dial made or, for an https proxy, a *tls.Conn
// on it. ctx bounds only the opening. After an error, every connection is closed.
func (c *Client) Open(ctx context.Context, dial DialFunc, target string) (net.Conn, error) {
	tcp, err := c.connect(ctx, dial)
	if err != nil {
		return nil, fmt.Errorf("chained proxy %s: %w", c.cfg.Endpoint, err)
	}
	var tunnel net.Conn = tcp
	if c.tls != nil {
		tunnel = tls.Client(tcp, c.tls)
	}
	keepOpen := context.AfterFunc(ctx, func() { tcp.Close() })
	err = c.request(tunnel, target)
	if !keepOpen() {
		err = ctx.Err()
	}
	if err != nil {
		tcp.Close()
		return nil, fmt.Errorf("chained proxy %s: %w", c.cfg.Endpoint, err)
	}
	return tunnel, nil
}

func (c *Client) connect(ctx context.Context, dial DialFunc) (*net.TCPConn, error) {
	addrs := c.cfg.Addrs()
	if len(addrs) == 0 {
		return nil, errors.New("it has no address")
	}
	last := len(addrs) - 1
	for _, addr := range addrs[:last] {
		attempt, cancel := context.WithTimeout(ctx, attemptTimeout)
		conn, err := dial(attempt, netip.AddrPortFrom(addr, c.cfg.Endpoint.Port))
		cancel()
		if err == nil || ctx.Err() != nil {
			return conn, err
		}
	}
	return dial(ctx, netip.AddrPortFrom(addrs[last], c.cfg.Endpoint.Port))
}

func (c *Client) request(conn net.Conn, target string) error {
	if !httpguts.ValidHostHeader(target) {
		return errors.New("the target is not a host and a port")
	}
	head := "CONNECT " + target + " HTTP/1.1\r\nHost: " + target + "\r\n"
	if authorization := c.cfg.Authorization.Reveal(); authorization != "" {
		head += "Proxy-Authorization: " + authorization + "\r\n"
	}
	if _, err := io.WriteString(conn, head+"\r\n"); err != nil {
		return err
	}
	replies := io.LimitReader(conn, maxReplyBytes)
	for {
		status, err := readStatus(replies)
		switch {
		case err != nil:
			return err
		case status/100 == 2:
			return nil
		case status/100 != 1 || status == http.StatusSwitchingProtocols:
			return RefusedError{status}
		}
	}
}

var errNoReply = errors.New("it did not answer CONNECT with a complete HTTP reply")

// readStatus reads one reply's head and not a byte more, since the origin's first bytes may follow at once.
func readStatus(from io.Reader) (int, error) {
	var head []byte
	for !bytes.HasSuffix(head, []byte("\n\r\n")) && !bytes.HasSuffix(head, []byte("\n\n")) {
		var next [1]byte
		if _, err := io.ReadFull(from, next[:]); errors.Is(err, io.EOF) {
			return 0, errNoReply
		} else if err != nil {
			return 0, err
		}
		head = append(head, next[0])
	}
	reply, err := http.ReadResponse(bufio.NewReaderSize(bytes.NewReader(head), len(head)), &http.Request{Method: http.MethodHead})
	if err != nil {
		return 0, errNoReply // the library's error would quote the reply, which could repeat the password
	}
	return reply.StatusCode, reply.Body.Close()
}
