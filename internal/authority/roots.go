package authority

import (
	"crypto/x509"
	"fmt"
	"os"
	"path/filepath"

	"fastlet-egress/internal/regularfile"
)

// SystemTrustFolder is where the image keeps the public roots.
const SystemTrustFolder = "/etc/ssl/certs"

// OriginRoots returns the roots by which origins are verified: those in the PEM files of a folder,
// or the system's if folder is empty, and those in extraFile unless that is empty.
func OriginRoots(folder, extraFile string) (*x509.CertPool, error) {
	roots, err := rootsIn(folder)
	if err != nil || extraFile == "" {
		return roots, err
	}
	extra, err := regularfile.Read(extraFile, regularfile.MaxPEM)
	if err != nil {
		return nil, err
	}
	if !roots.AppendCertsFromPEM(extra) {
		return nil, fmt.Errorf("%s holds no PEM certificate", extraFile)
	}
	return roots, nil
}

func rootsIn(folder string) (*x509.CertPool, error) {
	if folder == "" || folder == SystemTrustFolder {
		return x509.SystemCertPool()
	}
	files, err := os.ReadDir(folder)
	if err != nil {
		return nil, err
	}
	roots, found := x509.NewCertPool(), false
	for _, file := range files {
		// Such a folder also has subfolders, and files of other kinds.
		if data, err := regularfile.Read(filepath.Join(folder, file.Name()), regularfile.MaxPEM); err == nil && roots.AppendCertsFromPEM(data) {
			found = true
		}
	}
	if !found {
		return nil, fmt.Errorf("%s holds no readable PEM certificate", folder)
	}
	return roots, nil
}
