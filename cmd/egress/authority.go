package main

import (
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"fastlet-egress/internal/authority"
	"fastlet-egress/internal/budget"
	"fastlet-egress/subjects/store"
)

const (
	// exportedCAFile is where OpenSandbox's bootstrap script looks for a sidecar's CA.
	exportedCAFile = "/opt/opensandbox/mitmproxy-ca-cert.pem"

	// ownCAFile is within the state folder.
	ownCAFile = "authority/ca.json"
)

// authorityParts are what decrypting a connection takes. With no usable CA, only down is set.
type authorityParts struct {
	ca     *authority.CA
	minter *authority.Minter
	roots  *x509.CertPool
	down   error
}

func (a authorityParts) check() error {
	if a.ca == nil {
		return a.down
	}
	return a.ca.Check(time.Now())
}

func (a authorityParts) fingerprint() string {
	if a.ca == nil {
		return ""
	}
	return a.ca.Fingerprint()
}

// openInterception loads the CA, if interception is on.
func (d *daemon) openInterception() error {
	if !d.Intercept {
		return nil
	}
	d.authority = d.openAuthority()
	expiry := prometheus.NewGauge(prometheus.GaugeOpts{Name: "egress_ca_expiry_timestamp_seconds", Help: "When the CA expires, or 0 if there is no usable one."})
	if d.authority.ca != nil {
		expiry.Set(float64(d.authority.ca.NotAfter().Unix()))
	}
	return d.metrics.Register(expiry)
}

// openAuthority never stops the daemon: policies are served without a CA too.
func (d *daemon) openAuthority() authorityParts {
	parts, err := d.loadAuthority()
	if err != nil {
		d.log.Error("there is no usable CA, so no HTTPS connection can be decrypted until a restart", zap.Error(err))
		return authorityParts{down: err}
	}
	d.log.Info("the CA is ready", zap.String("fingerprint", parts.ca.Fingerprint()), zap.Time("expires", parts.ca.NotAfter()))
	return parts
}

func (d *daemon) loadAuthority() (parts authorityParts, err error) {
	switch {
	case d.Profile == sidecar:
		parts.ca, err = d.exportOwnCA()
	case d.CASeedDir == "":
		err = errors.New(envPrefix + "MITM_CA_SEED_DIR is not set")
	default:
		parts.ca, err = authority.Load(d.CASeedDir, time.Now())
	}
	if err != nil {
		return parts, err
	}
	if parts.roots, err = authority.OriginRoots(d.OriginTrustDir, d.OriginExtraCA); err != nil {
		return parts, fmt.Errorf("the roots for verifying origins: %w", err)
	}
	parts.minter, err = authority.NewMinter(parts.ca, d.memory.Account(budget.Relays))
	return parts, err
}

func (d *daemon) exportOwnCA() (*authority.CA, error) {
	var files store.Files = &store.Memory{}
	if d.StateDir != "" {
		disk, err := store.OpenDisk(d.StateDir)
		if err != nil {
			return nil, err
		}
		files = disk
	}
	ca, err := keepOwnCA(files, d.log)
	if err != nil {
		return nil, err
	}
	if err := ca.Export(exportedCAFile); err != nil {
		return nil, fmt.Errorf("exporting the CA for the workload: %w", err)
	}
	return ca, nil
}

// keepOwnCA returns the sidecar's stored CA, or makes and stores one.
func keepOwnCA(files store.Files, log *zap.Logger) (*authority.CA, error) {
	stored, err := files.Read(ownCAFile)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err // the workload may trust the CA in that file, so a passing fault must not replace it
	}
	if err == nil {
		ca, err := authority.Decode(stored, time.Now())
		if err == nil {
			return ca, nil
		}
		if errors.Is(err, authority.ErrUnknownVersion) {
			return nil, fmt.Errorf("%s: %w", ownCAFile, err)
		}
		log.Warn("the stored CA is unusable, so a new one replaces it; running programs must be restarted to trust it", zap.Error(err))
	}

	ca, err := authority.Generate(time.Now())
	if err != nil {
		return nil, err
	}
	encoded, err := ca.Encode()
	if err == nil {
		err = files.Write(ownCAFile, encoded, store.PowerLoss)
	}
	if err != nil {
		log.Warn("the CA cannot be stored, so a restart will change it", zap.Error(err))
	}
	return ca, nil
}
