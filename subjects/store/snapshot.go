package store

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"fastlet-egress/internal/regularfile"
	"fastlet-egress/subjects/state"
)

// maxSnapshotSize leaves room for a 64 KiB policy to grow as it is normalised.
const maxSnapshotSize = 256 << 10

// ErrBadPath marks a snapshot path that we refuse to touch.
var ErrBadPath = errors.New("snapshot.path")

// Snapshot is a checked path for a record to travel through.
type Snapshot struct{ path string }

// NewSnapshot checks a path that a caller chose. It must be absolute, outside
// the state folders, and either missing or a regular file.
func NewSnapshot(path string, stateDirs ...string) (Snapshot, error) {
	refuse := func(why string) (Snapshot, error) { return Snapshot{}, fmt.Errorf("%w: %s", ErrBadPath, why) }
	holdsPath := func(dir string) bool { return dir != "" && strings.HasPrefix(resolve(path)+"/", resolve(dir)+"/") }
	switch {
	case !filepath.IsAbs(path) || strings.ContainsRune(path, 0):
		return refuse("want an absolute path")
	case slices.Contains(strings.Split(path, "/"), ".."):
		return refuse(`must not contain ".."`)
	case slices.ContainsFunc(stateDirs, holdsPath):
		return refuse("must lie outside the state folder")
	}
	path = filepath.Clean(path) // a final slash would hide from Lstat what is there
	if info, err := os.Lstat(path); err == nil && !info.Mode().IsRegular() {
		return refuse("must be a regular file, not a link, folder or device")
	}
	return Snapshot{path}, nil
}

// resolve follows the symlinks in as much of a path as exists.
func resolve(path string) string {
	path, _ = filepath.Abs(path)
	if resolved, err := filepath.EvalSymlinks(path); err == nil {
		return resolved
	}
	if parent := filepath.Dir(path); parent != path {
		return filepath.Join(resolve(parent), filepath.Base(path))
	}
	return path
}

// Write replaces the file with a record.
func (s Snapshot) Write(record state.Portable) error {
	data, err := encodeRecord(record, nil)
	if err != nil {
		return err
	}
	return s.WriteBytes(data)
}

// WriteBytes replaces the file. Only its owner can read it.
func (s Snapshot) WriteBytes(data []byte) error {
	folder := filepath.Dir(s.path)
	if err := os.MkdirAll(folder, 0o750); err != nil {
		return err
	}
	return replaceFile(s.path, folder, data, PowerLoss)
}

// Clear removes the file, so that it cannot pass for what was exported now.
func (s Snapshot) Clear() error { return ignoreMissing(os.Remove(s.path)) }

// Read returns the record, fs.ErrNotExist, ErrUnreadable, or a failure of the disk.
func (s Snapshot) Read() (state.Portable, error) {
	data, err := s.ReadBytes(maxSnapshotSize)
	if err != nil {
		return state.Portable{}, err
	}
	record, err := decodeRecord(data)
	return record.Portable, err
}

// ReadBytes returns the file, or an error as Read does.
func (s Snapshot) ReadBytes(limit int64) ([]byte, error) {
	data, err := regularfile.ReadNoFollow(s.path, limit)
	if errors.As(err, new(regularfile.RefusedError)) {
		return nil, fmt.Errorf("%w: %w", ErrUnreadable, err)
	}
	return data, err
}
