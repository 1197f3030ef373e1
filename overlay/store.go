package overlay

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/regularfile"
)

const (
	acceptedFile = "overlay.accepted"
	pendingFile  = "overlay.pending"
	scratchFile  = "overlay.tmp"

	// lostFile is an empty marker file: there were rules, but they could not be stored.
	lostFile = "overlay.lost"
)

// store keeps the last accepted revision for a start that finds a bad one.
//
// A revision is staged as pendingFile before it is applied, then committed by a
// rename to acceptedFile, or aborted. load prefers the pending one. So what load
// returns is never older than what the kernel holds, and is newer only if the
// process died while applying a good revision, which the next start completes.
//
// A store without a folder keeps nothing, and only its load fails.
type store struct {
	dir string
	// uncommitted is set while the pending file is in force, and so must not be overwritten.
	uncommitted bool
}

var (
	errNothingStored = errors.New("no earlier revision is stored")
	errNotStored     = errors.New("the last accepted revision could not be stored")
)

func (s *store) path(name string) string { return filepath.Join(s.dir, name) }

func (s *store) load(reserve Reserve) (Files, error) {
	if s.dir == "" {
		return nil, errNothingStored
	}
	// There is no falling back from a damaged pending file: the accepted file may be older than the kernel's rules.
	for _, name := range []string{pendingFile, acceptedFile} {
		info, err := os.Stat(s.path(name))
		if isAbsent(err) {
			continue
		}
		if err == nil {
			err = reserve(budget.Bytes(info.Size()))
		}
		if err != nil {
			return nil, err
		}
		record, err := regularfile.Read(s.path(name), maxRecordSize)
		if err != nil {
			return nil, err
		}
		files, err := parseRecord(record)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", s.path(name), err)
		}
		return files, nil
	}
	if _, err := os.Lstat(s.path(lostFile)); err == nil {
		return nil, errNotStored
	}
	return nil, errNothingStored
}

// inMemory reports whether the folder, or the nearest one above it that exists, is on a tmpfs.
func (s *store) inMemory() bool {
	for dir := s.dir; dir != ""; dir = filepath.Dir(dir) {
		var stat unix.Statfs_t
		if err := unix.Statfs(dir, &stat); err == nil || dir == filepath.Dir(dir) {
			return stat.Type == unix.TMPFS_MAGIC
		}
	}
	return false
}

func (s *store) stage(files Files) error {
	if s.dir == "" {
		return nil
	}
	if s.uncommitted {
		if err := s.commit(); err != nil {
			return err
		}
	}
	if err := os.MkdirAll(s.dir, 0o700); err != nil {
		return err
	}
	defer os.Remove(s.path(scratchFile))
	file, err := os.OpenFile(s.path(scratchFile), os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	err = writeRecord(file, files)
	if err == nil {
		err = file.Sync()
	}
	if err := errors.Join(err, file.Close()); err != nil {
		return err
	}
	if err := os.Rename(s.path(scratchFile), s.path(pendingFile)); err != nil {
		return err
	}
	_ = os.Remove(s.path(lostFile)) // load prefers a stored copy to it anyway
	return s.sync()
}

// commit needs no sync: load finds the same revision under either name.
func (s *store) commit() error {
	if s.dir == "" {
		return nil
	}
	err := os.Rename(s.path(pendingFile), s.path(acceptedFile))
	if isAbsent(err) {
		err = nil
	}
	s.uncommitted = err != nil
	return err
}

func (s *store) abort() error { return s.remove(pendingFile) }

// clear forgets everything, the older file first. It works on a full disk.
func (s *store) clear() error {
	if err := s.remove(acceptedFile); err != nil {
		return err
	}
	if err := s.remove(pendingFile); err != nil {
		return err
	}
	// Without the marker file, a start would take an emptied volume for a pod that never had rules.
	_ = os.WriteFile(s.path(lostFile), nil, 0o600)
	return nil
}

func (s *store) remove(name string) error {
	// Look first: a read-only file system refuses to remove even what is not there.
	if _, err := os.Lstat(s.path(name)); s.dir == "" || isAbsent(err) {
		return nil
	}
	if err := os.Remove(s.path(name)); err != nil {
		return err
	}
	return s.sync()
}

func (s *store) sync() error {
	dir, err := os.Open(s.dir)
	if err != nil {
		return err
	}
	defer dir.Close()
	return dir.Sync()
}

func isAbsent(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR)
}
