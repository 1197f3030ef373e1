// Package authority holds the certificate authority with which the proxy decrypts
// connections, mints that authority's leaf certificates, and loads the roots by
// which origins are verified. It starts no goroutine.
package authority

import (
	"crypto"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/hex"
	"errors"
	"fmt"
	"path/filepath"
	"time"

	"fastlet-egress/internal/regularfile"
)

// The keys of a Kubernetes TLS Secret.
const (
	seedCertificate = "tls.crt"
	seedKey         = "tls.key"
)

// CA is a certificate authority and its private key. It is immutable.
type CA struct {
	certificate *x509.Certificate
	key         crypto.Signer

	// intermediates are sent after each leaf: the CA's own certificate and those above it, but no root.
	intermediates [][]byte
}

// Load reads the CA that an operator has put in a folder, as tls.crt and tls.key.
// If the CA is an intermediate, tls.crt may go on with the certificates above it.
func Load(folder string, now time.Time) (*CA, error) {
	certificates, err := regularfile.Read(filepath.Join(folder, seedCertificate), regularfile.MaxPEM)
	if err != nil {
		return nil, err
	}
	key, err := regularfile.Read(filepath.Join(folder, seedKey), regularfile.MaxPEM)
	if err != nil {
		return nil, err
	}
	ca, err := parse(certificates, key, now)
	if err != nil {
		return nil, fmt.Errorf("%s and %s in %s: %w", seedCertificate, seedKey, folder, err)
	}
	return ca, nil
}

func parse(certificatesPEM, keyPEM []byte, now time.Time) (*CA, error) {
	pair, err := tls.X509KeyPair(certificatesPEM, keyPEM)
	if err != nil {
		return nil, err
	}
	key, canSign := pair.PrivateKey.(crypto.Signer)
	if !canSign {
		return nil, errors.New("the key cannot sign")
	}
	ca := &CA{key: key}
	for i, der := range pair.Certificate {
		certificate, err := x509.ParseCertificate(der)
		if err != nil {
			return nil, fmt.Errorf("certificate %d: %w", i+1, err)
		}
		if i == 0 {
			ca.certificate = certificate
		}
		if certificate.CheckSignatureFrom(certificate) != nil {
			ca.intermediates = append(ca.intermediates, der)
		}
	}
	switch {
	case !ca.certificate.IsCA:
		return nil, errors.New("the certificate is not a CA: it needs basicConstraints CA:TRUE")
	case ca.certificate.KeyUsage&x509.KeyUsageCertSign == 0:
		return nil, errors.New("the certificate may not sign certificates: it needs keyUsage keyCertSign")
	}
	if err := ca.Check(now); err != nil {
		return nil, err
	}
	return ca, nil
}

// Check fails if the CA is not valid at this time.
func (ca *CA) Check(now time.Time) error {
	switch {
	case now.Before(ca.certificate.NotBefore):
		return fmt.Errorf("the CA is not valid before %s", ca.certificate.NotBefore.Format(time.RFC3339))
	case now.After(ca.NotAfter()):
		return fmt.Errorf("the CA expired at %s", ca.NotAfter().Format(time.RFC3339))
	}
	return nil
}

// NotAfter is when the CA expires.
func (ca *CA) NotAfter() time.Time { return ca.certificate.NotAfter }

// Fingerprint is the SHA-256 of the CA's certificate, in lower-case hex.
func (ca *CA) Fingerprint() string {
	sum := sha256.Sum256(ca.certificate.Raw)
	return hex.EncodeToString(sum[:])
}

// Format prints the fingerprint under every verb, so that no log line can show the key.
func (ca *CA) Format(out fmt.State, _ rune) { fmt.Fprint(out, "CA ", ca.Fingerprint()) }
