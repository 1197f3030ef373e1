package lab

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"os"
	"sync"
	"time"
)

// CA is a certificate authority. The World's vouches for its origins under whatever name they are asked for.
type CA struct {
	File    string // the certificate, as PEM
	KeyFile string // only of the CA from Intercept
	Pool    *x509.CertPool

	key    *ecdsa.PrivateKey
	root   *x509.Certificate
	leaves sync.Map // by name
}

func newCA(l *Lab, name, file string) *CA {
	l.t.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	l.must(err)
	template := certificateFor(name)
	template.IsCA, template.BasicConstraintsValid, template.KeyUsage = true, true, x509.KeyUsageCertSign
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	l.must(err)
	ca := &CA{File: file, Pool: x509.NewCertPool(), key: key}
	ca.root, err = x509.ParseCertificate(der)
	l.must(err)
	ca.Pool.AddCert(ca.root)
	l.must(os.WriteFile(ca.File, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}), 0o644))
	return ca
}

// ServerConfig is for a TLS server of the test's own, which gets a certificate for whatever name it is asked for.
func (ca *CA) ServerConfig() *tls.Config { return &tls.Config{GetCertificate: ca.Certificate} }

// Certificate is a leaf for the name in the hello, or else for the address dialled.
func (ca *CA) Certificate(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
	name, template := hello.ServerName, certificateFor("egress lab origin")
	if name == "" {
		ip := hello.Conn.LocalAddr().(*net.TCPAddr).IP
		name, template.IPAddresses = ip.String(), []net.IP{ip}
	} else {
		template.DNSNames = []string{name}
	}
	if leaf, ok := ca.leaves.Load(name); ok {
		return leaf.(*tls.Certificate), nil
	}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	der, err := x509.CreateCertificate(rand.Reader, template, ca.root, key.Public(), ca.key)
	if err != nil {
		return nil, err
	}
	leaf := &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key}
	ca.leaves.Store(name, leaf)
	return leaf, nil
}

func certificateFor(subject string) *x509.Certificate {
	now := time.Now()
	return &x509.Certificate{Subject: pkix.Name{CommonName: subject}, NotBefore: now.Add(-time.Hour), NotAfter: now.AddDate(0, 1, 0)}
}
