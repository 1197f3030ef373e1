package store

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"syscall"

	"fastlet-egress/internal/policy"
)

// maxPolicyFileSize is above policy.MaxRules rules with the longest names.
const maxPolicyFileSize = 8 << 20

// KeepPolicyIn makes Save also write the bare policy to a file, in OpenSandbox's
// format for POLICY_FILE. It is for a store of one subject, before its first use.
func (s *Store) KeepPolicyIn(path string) { s.policyFile = path }

// ReadPolicyFile returns no policy and no error for a file that is missing or empty.
func ReadPolicyFile(path string) (*policy.Policy, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK|syscall.O_NOCTTY, 0)
	if err != nil {
		return nil, ignoreMissing(err)
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxPolicyFileSize+1))
	switch {
	case err != nil || len(bytes.TrimSpace(data)) == 0:
		return nil, err
	case len(data) > maxPolicyFileSize:
		return nil, fmt.Errorf("too large: over %d bytes", maxPolicyFileSize)
	}
	return policy.ParseLenient(data)
}

func writePolicyFile(path string, p *policy.Policy) error {
	path = resolve(path) // a symlink stays one
	data := []byte(p.String() + "\n")
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return writeInPlace(path, data) // a device, such as /dev/null, must stay one
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o750); err != nil {
		return err
	}
	err := replaceFile(path, filepath.Dir(path), data, PowerLoss)
	if errors.Is(err, syscall.EBUSY) || errors.Is(err, syscall.EROFS) || errors.Is(err, os.ErrPermission) {
		return writeInPlace(path, data) // a file that is mounted by itself, or in another's folder, cannot be replaced
	}
	return err
}

// writeInPlace is os.WriteFile, except that it does not wait for a named pipe to get a reader.
func writeInPlace(path string, data []byte) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC|syscall.O_NONBLOCK|syscall.O_NOCTTY, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(data)
	return errors.Join(err, file.Close())
}
