package intercept

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"fastlet-egress/internal/policy"
)

// HandshakeError is a failure of the TLS handshake with the client.
type HandshakeError struct{ cause error }

func (e *HandshakeError) Error() string {
	return fmt.Sprintf("TLS with the sandbox failed; does it trust the CA? %v", e.cause)
}

var errOtherName = errors.New("the ClientHello names another host than the one that was judged")

func (s *session) acceptTLS(client net.Conn) (*tls.Conn, error) {
	config := s.configForClient("h2", "http/1.1")
	config.GetConfigForClient = func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		if hangsInHTTP2Uploads(hello) {
			return s.configForClient("http/1.1", "h2"), nil
		}
		return config, nil
	}
	conn := tls.Server(client, config)
	if err := s.completeHandshake(conn); err != nil {
		return nil, &HandshakeError{err}
	}
	return conn, nil
}

// configForClient takes the protocols in the order of preference.
func (s *session) configForClient(protocols ...string) *tls.Config {
	return &tls.Config{
		NextProtos: protocols,
		// Small first records help on a path that loses packets. Towards a sandbox, each only costs a write.
		DynamicRecordSizingDisabled: true,
		// A ticket would outlive the subject, and be good for the next tenant of its address.
		SessionTicketsDisabled: true,
		GetCertificate: func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
			if name, _ := policy.ParseName(hello.ServerName); name != s.serverName {
				return nil, errOtherName
			}
			return s.cfg.Leaves.Leaf(s.uid, s.serverName, time.Now())
		},
	}
}

// TLS extensions, as IANA numbers them.
const (
	encryptThenMAC      = 22
	recordSizeLimit     = 28
	pskKeyExchangeModes = 45
)

// hangsInHTTP2Uploads recognises Debian 12's git. If a flow-control window ends within the last 2 KiB
// of an upload, its libcurl 7.88 forgets that the input has ended and reads again, which blocks for good.
// Our small uploadWindow makes that likely. The first two extensions together mark GnuTLS, and an
// old libcurl turns off the session tickets that would bring the third.
func hangsInHTTP2Uploads(hello *tls.ClientHelloInfo) bool {
	offers := func(extension uint16) bool { return slices.Contains(hello.Extensions, extension) }
	return offers(encryptThenMAC) && offers(recordSizeLimit) && !offers(pskKeyExchangeModes)
}
