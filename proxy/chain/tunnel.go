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

const maxReplyBytes = 16 << 10

// Config describes the chained proxy.
type Config struct {
	Endpoint      Endpoint
	Authorization credentials.Secret // the whole value of Proxy-Authorization; may be empty
	Roots         *x509.CertPool     // for an https proxy; nil for the system's

	// Addrs returns the proxy's addresses, in the order to try them. *Addresses has such a method.
	Addrs func() []netip.Addr
}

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

// Addrs returns where to connect, in the order to try.
func (c *Client) Addrs() (addrs []netip.AddrPort) {
	for _, addr := range c.cfg.Addrs() {
		addrs = append(addrs, netip.AddrPortFrom(addr, c.cfg.Endpoint.Port))
	}
	return addrs
}

// RefusedError is a reply to CONNECT other than 2xx. It keeps none of the proxy's own words.
type RefusedError struct{ Status int }

func (e RefusedError) Error() string {
	return fmt.Sprintf("CONNECT was answered with %d %s", e.Status, http.StatusText(e.Status))
}

// Tunnel asks for a tunnel to target, which is a host and a port, on a new connection to one
// of Addrs. It returns conn itself or, for an https proxy, TLS over conn, with no byte of
// the tunnel read yet. ctx bounds only this call. After an error, the caller must close conn.
func (c *Client) Tunnel(ctx context.Context, conn net.Conn, target string) (net.Conn, error) {
	tunnel := conn
	if c.tls != nil {
		tunnel = tls.Client(conn, c.tls)
	}
	stop := context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Now()) }) // fails only if conn is closed already
	err := c.request(tunnel, target)
	if !stop() {
		err = ctx.Err()
	}
	if err != nil {
		return nil, err
	}
	return tunnel, nil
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

var errNoReply = errors.New("CONNECT was not answered with a complete HTTP reply")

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
