package credentials

import (
	"bytes"
	"cmp"
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/golang-jwt/jwt/v5"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/policy"
)

// The values that an ExchangerConfig's zero fields take.
const (
	DefaultExchangeTimeout     = 2 * time.Second
	DefaultExchangeConcurrency = 32
)

// ExchangerConfig holds the settings for exchange credentials. Only Pod is required.
type ExchangerConfig struct {
	Timeout        time.Duration // of one call, its wait for a turn included
	MaxConcurrency int           // calls of all subjects
	SoleSubject    bool          // there is one subject, so it may make all those calls

	// Unusable, unless nil, is a fault in the settings. Vaults with an exchange credential are refused with it.
	Unusable error

	// Allow lists the endpoint prefixes that vaults may name. If it is empty, they may name any.
	Allow []string

	// An https resolver gets a JWT that SigningKey signs, and the bearer token of its origin if Tokens has one.
	SigningKey ed25519.PrivateKey
	KeyID      string
	Tokens     map[string]Secret

	Pod      func() *policy.Pod // the pod as it is now
	OwnPorts []uint16           // where the daemon listens
	Dialer   net.Dialer         // for https resolvers. Its Control runs only for a permitted address.
	Roots    *x509.CertPool     // nil for the system's
	Memory   *budget.Account
}

// callCost is a TLS connection with its goroutines, a question and a reply.
var callCost = budget.Cost{Heap: 256 * budget.KiB, Kernel: 128 * budget.KiB}

// Exchanger asks resolvers for the headers of exchange credentials. It is safe for
// concurrent use, and leaves no connection open between calls.
type Exchanger struct {
	cfg      ExchangerConfig
	allowed  []*endpoint
	tokens   map[string]Secret // by endpoint.origin
	log      *zap.Logger
	warnOnce sync.Once
	outcomes *prometheus.CounterVec
	quota    *budget.Quota

	mu       sync.Mutex    // guards released
	released chan struct{} // closed and replaced when a call ends
}

// NewExchanger returns an error for a bad entry of Allow or Tokens.
func NewExchanger(cfg ExchangerConfig, reg prometheus.Registerer, log *zap.Logger) (*Exchanger, error) {
	cfg.Timeout = cmp.Or(cfg.Timeout, DefaultExchangeTimeout)
	x := &Exchanger{cfg: cfg, log: log, tokens: map[string]Secret{}, released: make(chan struct{})}
	for i, text := range cfg.Allow {
		prefix, err := parseEndpoint(text)
		if err != nil {
			return nil, fmt.Errorf("CREDENTIAL_RESOLVER_ALLOW: entry %d: %w", i+1, err)
		}
		x.allowed = append(x.allowed, prefix)
	}
	for origin, token := range cfg.Tokens {
		e, err := parseEndpoint(origin)
		if err != nil || e.origin == "" || e.path != "" || hasControl(token.Reveal()) {
			return nil, errors.New("CREDENTIAL_RESOLVER_AUTH: want https://host[:port]=token")
		}
		x.tokens[e.origin] = token
	}
	limits := budget.Limits{Total: cmp.Or(cfg.MaxConcurrency, DefaultExchangeConcurrency), Guaranteed: 2, Minimum: 1, Account: cfg.Memory, UnitCost: callCost}
	if cfg.SoleSubject {
		limits.Minimum = limits.Total
	}
	x.quota = budget.NewQuota(limits)
	x.outcomes = promauto.With(reg).NewCounterVec(prometheus.CounterOpts{
		Name: "egress_credential_resolutions_total", Help: "Calls to the resolvers of exchange credentials, by how they ended.",
	}, []string{"outcome"})
	for _, outcome := range []string{outcomeResolved, outcomeDenied, outcomeTimeout} {
		x.outcomes.WithLabelValues(outcome)
	}
	return x, nil
}

// How a call ended, in OpenSandbox's words. Every failure but a timeout is "denied".
const (
	outcomeResolved = "resolved"
	outcomeDenied   = "denied"
	outcomeTimeout  = "timeout"
)

// caller is the subject whose request needs a credential.
type caller struct {
	uid  string // for its quota
	name string // see Options.SubjectName
}

// The errors of a call never quote the resolver, whose bytes may be secret.
var (
	errCallTimeout = errors.New("no reply in time")
	errNotHTTP     = errors.New("the connection failed, or the reply is not HTTP")
)

// call posts a question and returns the reply's body.
func (x *Exchanger) call(ctx context.Context, from caller, to *endpoint, question []byte) (body []byte, err error) {
	ctx, cancel := context.WithTimeout(ctx, x.cfg.Timeout)
	defer cancel()
	if !x.awaitTurn(ctx, from.uid) {
		return nil, errCallTimeout
	}
	defer x.endTurn(from.uid)
	body, err = x.post(ctx, from, to, question)
	if deadline, _ := ctx.Deadline(); err != nil && !time.Now().Before(deadline) {
		return nil, errCallTimeout
	}
	return body, err
}

func (x *Exchanger) awaitTurn(ctx context.Context, uid string) bool {
	for {
		x.mu.Lock()
		released := x.released
		x.mu.Unlock()
		if x.quota.Take(uid, 1) == nil {
			return true
		}
		select {
		case <-released:
		case <-ctx.Done():
			return false
		}
	}
}

func (x *Exchanger) endTurn(uid string) {
	x.quota.Release(uid, 1)
	x.mu.Lock()
	defer x.mu.Unlock()
	close(x.released)
	x.released = make(chan struct{})
}

func (x *Exchanger) post(ctx context.Context, from caller, to *endpoint, question []byte) ([]byte, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, to.resolveURL(), bytes.NewReader(question))
	if err != nil {
		return nil, errEndpointForm
	}
	request.Header.Set("Content-Type", "application/json")
	if err := x.authenticate(request.Header, from, to); err != nil {
		return nil, err
	}
	// Dialling here keeps the connection within ctx and its turn. A Transport would dial on after a timeout.
	conn, err := x.dial(ctx, to)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	useConn := func(context.Context, string, string) (net.Conn, error) { return conn, nil }
	transport := &http.Transport{
		DialContext: useConn, DialTLSContext: useConn, DisableKeepAlives: true, DisableCompression: true, MaxResponseHeaderBytes: 16 << 10,
	}
	reply, err := transport.RoundTrip(request) // which follows no redirect
	if err != nil {
		return nil, errNotHTTP
	}
	defer reply.Body.Close()
	if reply.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("status %d", reply.StatusCode)
	}
	if mediaType(reply.Header) != "application/json" {
		return nil, errors.New("the reply is not application/json")
	}
	body, err := io.ReadAll(io.LimitReader(reply.Body, maxExchangeBytes+1))
	if err != nil {
		return nil, errNotHTTP
	}
	return body, nil
}

func (x *Exchanger) dial(ctx context.Context, to *endpoint) (net.Conn, error) {
	if to.origin == "" {
		return new(net.Dialer).DialContext(ctx, "unix", to.path)
	}
	dialer := x.cfg.Dialer
	dialer.Control = func(network, address string, socket syscall.RawConn) error {
		addr, err := netip.ParseAddrPort(address)
		if err == nil {
			err = x.checkAddress(addr)
		}
		if err == nil && x.cfg.Dialer.Control != nil {
			err = x.cfg.Dialer.Control(network, address, socket)
		}
		return err
	}
	secure := tls.Dialer{NetDialer: &dialer, Config: &tls.Config{RootCAs: x.cfg.Roots}}
	return secure.DialContext(ctx, "tcp", to.hostPort())
}

// authenticate proves to an https resolver who is calling. Signing takes far less
// time than the TLS handshake, so each call gets a new JWT.
func (x *Exchanger) authenticate(header http.Header, from caller, to *endpoint) error {
	if token := x.tokens[to.origin].Reveal(); token != "" {
		header.Set("Authorization", "Bearer "+token)
	}
	if to.origin == "" || x.cfg.SigningKey == nil {
		return nil
	}
	var id [16]byte
	rand.Read(id[:])
	now := time.Now()
	proof := jwt.NewWithClaims(jwt.SigningMethodEdDSA, jwt.MapClaims{
		"iss": "opensandbox", "aud": to.origin, "sub": from.name,
		"iat": now.Unix(), "exp": now.Add(time.Hour).Unix(), "jti": base64.RawURLEncoding.EncodeToString(id[:]),
	})
	proof.Header["kid"] = x.cfg.KeyID
	signed, err := proof.SignedString(x.cfg.SigningKey)
	header.Set("OpenSandbox-Egress-Credential", signed)
	return err
}
