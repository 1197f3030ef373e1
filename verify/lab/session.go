package lab

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// Session is an HTTP/1.1 connection to an address of the caller's choice that
// names a host of the caller's choice: by Host on ports 80 and 8080, and
// elsewhere by SNI.
type Session struct {
	// Origin is the address that served the latest request.
	Origin string

	host   *Host
	name   string
	conn   net.Conn
	reader *bufio.Reader
}

// Visit opens a session and makes one request, from any goroutine. The session
// stays open until Close, or the end of the test.
func (h *Host) Visit(name, address string, port int) (*Session, error) {
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	socket, err := h.DialContext(ctx, "tcp", HostPort(address, port))
	if err != nil {
		return nil, err
	}
	h.lab.t.Cleanup(func() { socket.Close() })
	s := &Session{host: h, name: name, conn: socket}
	if port != 80 && port != 8080 {
		s.conn = tls.Client(socket, &tls.Config{ServerName: name, RootCAs: h.lab.Roots})
	}
	s.reader = bufio.NewReader(s.conn)
	if err := s.Request(); err != nil {
		socket.Close()
		return nil, err
	}
	return s, nil
}

// Session is Visit for a request that has to succeed.
func (h *Host) Session(name, address string, port int) *Session {
	h.lab.t.Helper()
	s, err := h.Visit(name, address, port)
	if err != nil {
		h.lab.t.Fatalf("%s: %s at %s: %v", h, name, HostPort(address, port), err)
	}
	return s
}

// Steered stops the test unless a request sent to address is served by origin.
func (h *Host) Steered(name, address string, port int, origin string) {
	h.lab.t.Helper()
	s := h.Session(name, address, port)
	s.Close()
	if s.Origin != origin {
		h.lab.t.Fatalf("%s: %s at %s: served by %s, want %s", h, name, HostPort(address, port), s.Origin, origin)
	}
}

// Served stops the test unless a request is served by the address it was sent to.
func (h *Host) Served(name, address string, port int) {
	h.lab.t.Helper()
	h.Steered(name, address, port, address)
}

// Rejected stops the test unless a request is answered with a TCP reset.
func (h *Host) Rejected(name, address string, port int) {
	h.lab.t.Helper()
	if _, err := h.Visit(name, address, port); !IsReset(err) {
		h.lab.t.Fatalf("%s: %s at %s: got error %v, want a reset", h, name, HostPort(address, port), err)
	}
}

// IsReset tells a reset on an open connection from an orderly close and from silence.
func IsReset(err error) bool { return errors.Is(err, unix.ECONNRESET) || errors.Is(err, unix.EPIPE) }

// Request fetches the origin's greeting once more.
func (s *Session) Request() error {
	if err := s.conn.SetDeadline(time.Now().Add(Patience)); err != nil {
		return err
	}
	if _, err := fmt.Fprintf(s.conn, "GET / HTTP/1.1\r\nHost: %s\r\n\r\n", s.name); err != nil {
		return err
	}
	if _, err := s.reader.Peek(1); err != nil {
		return err
	}
	response, err := http.ReadResponse(s.reader, nil)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	greeting, err := io.ReadAll(response.Body)
	if err != nil {
		return err
	}
	_, where, _ := strings.Cut(string(greeting), " at ")
	where, _, _ = strings.Cut(where, " ")
	s.Origin, _, err = net.SplitHostPort(where)
	return err
}

// Continues stops the test unless the session serves another request.
func (s *Session) Continues() {
	s.host.lab.t.Helper()
	if err := s.Request(); err != nil {
		s.host.lab.t.Fatalf("%s: open session with %s: %v, want it to continue", s.host, s.name, err)
	}
}

// WasReset stops the test unless the session's next request meets a reset.
func (s *Session) WasReset() {
	s.host.lab.t.Helper()
	if err := s.Request(); !IsReset(err) {
		s.host.lab.t.Fatalf("%s: open session with %s: got error %v, want a reset", s.host, s.name, err)
	}
}

// Issuer is the common name of the CA behind the certificate that the session was shown, if it uses TLS.
func (s *Session) Issuer() string {
	if secure, ok := s.conn.(*tls.Conn); ok {
		return secure.ConnectionState().PeerCertificates[0].Issuer.CommonName
	}
	return ""
}

// Close ends the session.
func (s *Session) Close() { s.conn.Close() }
