package authority

import (
	"crypto/x509"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"syscall"
)

// SystemTrustFolder is where the image keeps the public roots.
const SystemTrustFolder = "/etc/ssl/certs"

// maxFileSize is ten times a bundle of all public roots.
const maxFileSize = 2 << 20

// OriginRoots returns the roots by which origins are verified: those in the PEM files of a folder,
// or the system's if folder is empty, and those in extraFile unless that is empty.
func OriginRoots(folder, extraFile string) (*x509.CertPool, error) {
	roots, err := rootsIn(folder)
	if err != nil || extraFile == "" {
		return roots, err
	}
	extra, err := readFile(extraFile)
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
		if data, err := readFile(filepath.Join(folder, file.Name())); err == nil && roots.AppendCertsFromPEM(data) {
			found = true
		}
	}
	if !found {
		return nil, fmt.Errorf("%s holds no readable PEM certificate", folder)
	}
	return roots, nil
}

// readFile refuses what would hang the start or fill the memory.
func readFile(path string) ([]byte, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	if !info.Mode().IsRegular() || info.Size() > maxFileSize {
		return nil, fmt.Errorf("%s: want a regular file of at most %d MiB", path, maxFileSize>>20)
	}
	return io.ReadAll(io.LimitReader(file, maxFileSize))
}
