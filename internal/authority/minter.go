package authority

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"
	"golang.org/x/time/rate"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/policy"
)

const day = 24 * time.Hour

const (
	// backdating allows for a guest that was resumed from an old snapshot, and has not set its clock yet.
	// With leafLifetime it stays within the 398 days that some verifiers accept.
	backdating   = 360 * day
	leafLifetime = 30 * day
	leafReuse    = 7 * day

	// A signature by an RSA CA takes milliseconds, and a wildcard lets a sandbox think of new names for ever.
	newNamesPerSecond = 10
	newNamesBurst     = 200

	maxLeaves   = 1024
	maxLimiters = 1024 // the subject that minted longest ago loses its limiter, which has long been full again

	maxCommonName = 64 // RFC 5280, ub-common-name
)

// minterCost is that of full caches. A leaf that a 4096-bit key has signed for the longest name has 1.5 KiB.
var minterCost = budget.Cost{Heap: maxLeaves*2560 + maxLimiters*256}

// ErrTooFast is the cause when a subject needs certificates for too many new names.
var ErrTooFast = fmt.Errorf("the subject needs certificates for more than %d new names a second", newNamesPerSecond)

// Minter makes the certificates that the proxy shows to sandboxes. It is safe for concurrent use.
type Minter struct {
	ca  *CA
	key *ecdsa.PrivateKey // of every leaf; it lasts as long as the process

	mu       sync.Mutex // guards both caches, and is not held while a leaf is signed
	leaves   *simplelru.LRU[policy.Name, *leaf]
	limiters *simplelru.LRU[string, *rate.Limiter] // by UID
}

type leaf struct {
	mint    func() (*tls.Certificate, error) // signs at its first call; other callers wait for that
	staleAt time.Time
}

// NewMinter charges account for the minter's caches, which it keeps for the life of the process.
func NewMinter(ca *CA, account *budget.Account) (_ *Minter, err error) {
	m := &Minter{ca: ca}
	if m.key, err = ecdsa.GenerateKey(elliptic.P256(), rand.Reader); err != nil {
		return nil, err
	}
	if m.leaves, err = simplelru.NewLRU[policy.Name, *leaf](maxLeaves, nil); err != nil {
		return nil, err
	}
	if m.limiters, err = simplelru.NewLRU[string, *rate.Limiter](maxLimiters, nil); err != nil {
		return nil, err
	}
	// A key that parses can still be unfit to sign, and the operator should learn that at the start.
	if _, err := m.sign("probe.invalid", ca.certificate.NotBefore); err != nil {
		return nil, err
	}
	if err := account.Take(minterCost); err != nil {
		return nil, err
	}
	return m, nil
}

// Leaf returns a certificate for a host, on behalf of the subject with this UID. The caller must not change it.
func (m *Minter) Leaf(uid string, host policy.Name, now time.Time) (*tls.Certificate, error) {
	if host == "" {
		return nil, errors.New("a certificate needs a host name")
	}
	if err := m.ca.Check(now); err != nil {
		return nil, err
	}
	l, err := m.findOrAdd(uid, host, now)
	if err != nil {
		return nil, err
	}
	return l.mint()
}

func (m *Minter) findOrAdd(uid string, host policy.Name, now time.Time) (*leaf, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if l, found := m.leaves.Get(host); found && now.Before(l.staleAt) {
		return l, nil
	}
	limiter, found := m.limiters.Get(uid)
	if !found {
		limiter = rate.NewLimiter(newNamesPerSecond, newNamesBurst)
		m.limiters.Add(uid, limiter)
	}
	if !limiter.AllowN(now, 1) {
		return nil, ErrTooFast
	}
	// The leaves are shared, so their dates must not tell a sandbox when another one used the host.
	today := now.Truncate(day)
	l := &leaf{sync.OnceValues(func() (*tls.Certificate, error) { return m.sign(host, today) }), today.Add(leafReuse)}
	m.leaves.Add(host, l)
	return l, nil
}

func (m *Minter) sign(host policy.Name, today time.Time) (*tls.Certificate, error) {
	issuer := m.ca.certificate
	template := &x509.Certificate{
		// With the organization, the subject is never empty and never the issuer's.
		Subject:   pkix.Name{Organization: []string{"OpenSandbox egress proxy"}},
		DNSNames:  []string{string(host)},
		NotBefore: slices.MaxFunc([]time.Time{today.Add(-backdating), issuer.NotBefore}, time.Time.Compare),
		NotAfter:  slices.MinFunc([]time.Time{today.Add(leafLifetime), issuer.NotAfter}, time.Time.Compare),
		KeyUsage:  x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
		BasicConstraintsValid: true,
	}
	if len(host) <= maxCommonName {
		template.Subject.CommonName = string(host)
	}
	der, err := x509.CreateCertificate(rand.Reader, template, issuer, m.key.Public(), m.ca.key)
	if err != nil {
		return nil, fmt.Errorf("signing a certificate: %w", err)
	}
	return &tls.Certificate{Certificate: append([][]byte{der}, m.ca.intermediates...), PrivateKey: m.key}, nil
}
