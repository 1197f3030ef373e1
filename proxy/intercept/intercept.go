// Package intercept reads the requests on a connection, so that each can be judged by
// HTTP rules and given credentials. It terminates TLS for that, and starts TLS anew
// towards the origin.
//
// Package proxy hands it only the connections that need it, and stays in charge of
// where they may go: every origin connection comes from a Gate.
//
//	accept.go  TLS towards the client
//	call.go    what is decided about one request, whatever its HTTP version
//	http1.go   HTTP/1, parsed by net/http and forwarded as it came (reply.go, watch.go, head.go, message.go, body.go)
//	http2.go   HTTP/2, through net/http
//	origin.go  TLS towards the origin
//	spare.go   origin connections that outlive their client
//	gather.go  fewer and larger writes towards the client
package intercept

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"net"
	"net/http"
	"sync/atomic"
	"time"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/credentials"
	"fastlet-egress/internal/events"
	"fastlet-egress/internal/policy"
)

// Config holds the settings of interception.
type Config struct {
	// Leaves signs certificates for clients. It is nil without a CA, and then only plain HTTP is read.
	Leaves Leaves

	// Roots verify origins. Nil means the system's.
	Roots *x509.CertPool

	// Insecure accepts any certificate of an origin, except for a request that carries a secret.
	Insecure bool

	// RedactBodies hides secrets in the bodies of replies too.
	RedactBodies bool

	// MaxRequests, unless zero, caps the requests in flight.
	MaxRequests int

	// DownloadWindow is how much an HTTP/2 origin may send ahead on one stream. Zero means 256 KiB.
	DownloadWindow budget.Bytes
}

// Leaves makes the certificates that clients see.
type Leaves interface {
	Leaf(uid string, host policy.Name, now time.Time) (*tls.Certificate, error)
}

// Conn is a connection that can be half-closed.
type Conn interface {
	net.Conn
	CloseWrite() error
}

// Gate is the proxy's side of one client connection. It is safe for concurrent use.
// Each of its errors is a *Refusal, unless the connection has ended.
type Gate interface {
	// Judge judges a request's host by the rules of this moment. The port in authority counts only for a proxy request.
	Judge(authority string, proxyRequest bool) (Target, error)

	// Dial connects to an address that the rules allow for the target. If the subject has a spare
	// connection of this kind to that address, Dial returns that connection and its Spare.
	Dial(Target, SpareKind) (Origin, *Spare, error)

	// NoteUpgrade remembers a request after which the connection may pass unread, so that a new HTTP rule can end it.
	NoteUpgrade(policy.Request)

	// Vault returns the subject's vault as it is now, or nil.
	Vault() *credentials.Vault

	// Charge takes memory from the subject's quota, and Release gives it back.
	Charge(budget.Bytes) error
	Release(budget.Bytes)

	// ChargeIfSpare is Charge for memory that only makes things faster, so a lack of it is no event.
	ChargeIfSpare(budget.Bytes) bool

	// Pace waits, if the subject is using more than its part of the CPU, before work that takes about this long.
	Pace(work time.Duration)

	// Record adds what the proxy knows of the connection to an event, and records it.
	Record(events.Event)
}

// Target is a request's host, and what the rules say about it.
type Target struct {
	Host    policy.Name  // as the client wrote it; empty for an IP address or no host
	Relay   policy.Relay // its Name is Host, or the full name that Host stands for
	Verdict policy.Verdict
	Rules   policy.Evaluator
}

// Origin is a connection towards an origin. Closing it sends a reset.
type Origin interface {
	Conn

	// Idle reports whether the origin has neither sent anything nor closed the connection.
	Idle() bool

	// BelongsToName reports whether the peer is the target's host as far as DNS and the policy can tell.
	BelongsToName() bool

	// Leave is Close, except that the gate may keep the connection for a later Dial.
	Leave(*Spare)
}

// Low estimates of CPU time, for Gate.Pace. The gate itself counts the bytes that are read.
const (
	handshakeWork = 350 * time.Microsecond // on either side
	requestWork   = 60 * time.Microsecond
	streamWork    = 100 * time.Microsecond // what HTTP/2 adds to a request
	searchWork    = 4 * time.Nanosecond    // for each byte of a body that is searched for secrets or placeholders
)

type timeouts struct {
	handshake time.Duration // on either side
	head      time.Duration // from the first byte of a request to the end of its head
	body      time.Duration // for a body that a substitution needs whole
	idle      time.Duration // between requests
}

// Interceptor serves connections. It is safe for concurrent use.
type Interceptor struct {
	cfg      Config
	timeouts timeouts
	requests atomic.Int64 // in flight

	largeOrigins *budget.Quota // see originConn
}

// New returns an interceptor.
func New(cfg Config) *Interceptor {
	cfg.DownloadWindow = cmp.Or(cfg.DownloadWindow, 256*budget.KiB)
	return &Interceptor{
		cfg: cfg, largeOrigins: budget.NewQuota(budget.Limits{Max: keptLargeOrigins}),
		timeouts: timeouts{handshake: 10 * time.Second, head: 10 * time.Second, body: time.Minute, idle: 10 * time.Minute},
	}
}

// Client is a connection to be served.
type Client struct {
	Conn Conn
	Gate Gate
	UID  string

	// ServerName is the SNI if the connection starts with TLS, and otherwise empty.
	ServerName policy.Name
}

// session is what all requests of one client connection share.
type session struct {
	*Interceptor
	ctx        context.Context
	gate       Gate
	toClient   *gatherer
	uid        string
	secure     bool
	serverName policy.Name
}

// Serve serves a client's requests until the connection ends. After an error the caller must reset the
// connection, so that the client does not take part of a reply for all of it. In any case the caller
// then closes the client and every origin, which ends the goroutines that net/http may still run.
// A *HandshakeError or a *Refusal is about the connection as a whole, and is for the caller to record.
func (i *Interceptor) Serve(ctx context.Context, client Client) error {
	s := &session{Interceptor: i, ctx: ctx, gate: client.Gate, uid: client.UID, secure: client.ServerName != "", serverName: client.ServerName}
	s.toClient = &gatherer{Conn: client.Conn, gate: client.Gate}
	var conn net.Conn = s.toClient
	if s.secure {
		secure, err := s.acceptTLS(s.toClient)
		if err != nil {
			return err
		}
		if secure.ConnectionState().NegotiatedProtocol == "h2" {
			h := &http2{session: s, transports: map[bool]*http.Transport{}}
			return h.serve(secure)
		}
		conn = secure
	}
	h := &http1{session: s, client: conn, in: newInput(conn)}
	if err := h.serve(); err != nil {
		return err
	}
	closeWrite(conn)
	return nil
}
