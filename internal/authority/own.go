package authority

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"
)

const (
	ownLifetime = 10 * 365 * day
	fileVersion = 1
)

// ErrUnknownVersion is the cause when a later release has written a CA's file.
var ErrUnknownVersion = errors.New("the format is not known to this release")

// Generate makes a sidecar's own CA.
func Generate(now time.Time) (*CA, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		// A trust store may still hold an earlier CA of this pod, and some verifiers try only the first with a matching name.
		Subject:   pkix.Name{CommonName: "OpenSandbox egress CA " + rand.Text()[:8]},
		NotBefore: now.Add(-backdating), NotAfter: now.Add(ownLifetime),
		KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageCRLSign,
		IsCA:     true, BasicConstraintsValid: true, MaxPathLenZero: true,
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return nil, err
	}
	certificate, err := x509.ParseCertificate(der)
	if err != nil {
		return nil, err
	}
	return &CA{certificate: certificate, key: key}, nil
}

type caFile struct {
	Version     int    `json:"v"`
	Certificate string `json:"certificate"`
	Key         string `json:"key"`
}

// Encode returns the file in which a generated CA is kept. It holds the private key.
func (ca *CA) Encode() ([]byte, error) {
	key, err := x509.MarshalPKCS8PrivateKey(ca.key)
	if err != nil {
		return nil, err
	}
	return json.Marshal(caFile{fileVersion, string(ca.certificatePEM()), string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}))})
}

// Decode reads what Encode wrote.
func Decode(data []byte, now time.Time) (*CA, error) {
	var file caFile
	err := json.Unmarshal(data, &file)
	switch {
	case file.Version > fileVersion:
		return nil, fmt.Errorf("version %d: %w", file.Version, ErrUnknownVersion)
	case err != nil || file.Version != fileVersion:
		return nil, errors.New("the file is damaged") // the JSON error could quote a piece of the key
	}
	return parse([]byte(file.Certificate), []byte(file.Key), now)
}

func (ca *CA) certificatePEM() []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: ca.certificate.Raw})
}

// Export puts the CA's certificate, without the key, at path for the workload to trust.
//
// The workload can write to that folder, so whatever it has left at path is replaced
// and never opened: a symbolic link must not lead the write to one of our own files.
func (ca *CA) Export(path string) error {
	folder := filepath.Dir(path)
	if err := os.MkdirAll(folder, 0o755); err != nil {
		return err
	}
	file, err := os.CreateTemp(folder, ".ca-*")
	if err != nil {
		return err
	}
	defer os.Remove(file.Name()) // it is gone after a rename
	_, writeErr := file.Write(ca.certificatePEM())
	modeErr := file.Chmod(0o644)
	if err := errors.Join(writeErr, modeErr, file.Close()); err != nil {
		return err
	}
	if found, err := os.Lstat(path); err == nil && found.IsDir() {
		if err := os.RemoveAll(path); err != nil {
			return err
		}
	}
	return os.Rename(file.Name(), path)
}
