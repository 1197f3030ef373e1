package intercept

import (
	"crypto/tls"
	"net"
	"time"
)

// idleOriginLimit is how long an unused origin connection is kept. It holds half of an
// idle connection's memory, and more once a download has enlarged its TLS buffer.
const idleOriginLimit = 30 * time.Second

// handshakeError is a failure of the TLS handshake with an origin.
type handshakeError struct{ error }

func (e handshakeError) Unwrap() error { return e.error }

// handshake starts TLS on a new origin connection, and closes the connection if that fails.
// The certificate must be valid for the client's SNI, unless the operator has turned
// verification off and no secret is to be sent.
func (s *session) handshake(origin Origin, withSecret bool, protocols ...string) (*tls.Conn, error) {
	conn := tls.Client(origin, &tls.Config{
		ServerName: string(s.serverName), RootCAs: s.cfg.Roots, NextProtos: protocols,
		InsecureSkipVerify: s.cfg.Insecure && !withSecret,
	})
	if err := s.completeHandshake(conn); err != nil {
		_ = origin.Close()
		return nil, handshakeError{err}
	}
	return conn, nil
}

// completeHandshake ignores errors of SetDeadline, which fails only on a closed connection.
func (s *session) completeHandshake(conn *tls.Conn) error {
	s.gate.Pace(handshakeWork)
	_ = conn.SetDeadline(time.Now().Add(s.timeouts.handshake))
	err := conn.Handshake()
	_ = conn.SetDeadline(time.Time{})
	return err
}

// closeWrite ends one direction of a connection: TLS first, if there is any, and then TCP.
func closeWrite(conn net.Conn) {
	if secure, ok := conn.(*tls.Conn); ok {
		_ = secure.CloseWrite() // it gives a slow reader 5 s to make room, and the FIN follows in any case
		conn = secure.NetConn()
	}
	_ = conn.(Conn).CloseWrite() // if the connection has failed, its reader finds out
}
