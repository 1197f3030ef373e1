package store

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"syscall"
	"time"

	"fastlet-egress/internal/regularfile"
)

// maxFileSize is for what is read at once. It is above the record of the largest policy.
const maxFileSize = 16 << 20

// Files is where state is kept, by slash-separated name.
type Files interface {
	// Read fails with fs.ErrNotExist for a missing file.
	Read(name string) ([]byte, error)
	// Open is Read for a file of any size.
	Open(name string) (io.ReadCloser, error)
	// Write replaces a file wholly or not at all.
	Write(name string, data []byte, durability Durability) error
	// Remove succeeds for a missing file.
	Remove(name string) error
	// List returns the files directly in a folder, and when each was written.
	List(folder string) (map[string]time.Time, error)
}

// Durability is what a write has to survive.
type Durability bool

// Sandboxes do not outlive their machine, so their records need not either,
// and a bind does not pay for a sync.
const (
	ProcessCrash Durability = false
	PowerLoss    Durability = true
)

// Disk keeps files in a folder.
type Disk struct{ dir string }

const scratchFolder = "tmp"

// OpenDisk makes dir and the folders in it if need be, and fails unless it can be written to.
// A disk that is merely full is no failure: what is stored must still be adopted.
func OpenDisk(dir string, folders ...string) (*Disk, error) {
	const writable = 2 // W_OK
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	if err := syscall.Access(dir, writable); err != nil {
		return nil, &fs.PathError{Op: "write to", Path: dir, Err: err}
	}
	d := &Disk{dir}
	// A folder takes a block, so these could not be made once the disk is full.
	for _, folder := range append(folders, scratchFolder) {
		_ = os.Mkdir(filepath.Join(dir, folder), 0o700) // Write tries again
	}
	leftovers, err := d.List(scratchFolder)
	for name := range leftovers {
		err = errors.Join(err, d.Remove(path.Join(scratchFolder, name)))
	}
	return d, err
}

func (d *Disk) Read(name string) ([]byte, error) {
	return regularfile.ReadNoFollow(filepath.Join(d.dir, name), maxFileSize)
}

// Open implements Files.
func (d *Disk) Open(name string) (io.ReadCloser, error) {
	return regularfile.OpenNoFollow(filepath.Join(d.dir, name))
}

func (d *Disk) Write(name string, data []byte, durability Durability) error {
	target, scratch := filepath.Join(d.dir, name), filepath.Join(d.dir, scratchFolder)
	err := replaceFile(target, scratch, data, durability)
	if errors.Is(err, fs.ErrNotExist) {
		if err = errors.Join(os.MkdirAll(scratch, 0o700), os.MkdirAll(filepath.Dir(target), 0o700)); err == nil {
			err = replaceFile(target, scratch, data, durability)
		}
	}
	return err
}

// Remove implements Files.
func (d *Disk) Remove(name string) error { return ignoreMissing(os.Remove(filepath.Join(d.dir, name))) }

// List implements Files.
func (d *Disk) List(folder string) (map[string]time.Time, error) {
	entries, err := os.ReadDir(filepath.Join(d.dir, folder))
	files := map[string]time.Time{}
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && !info.IsDir() {
			files[entry.Name()] = info.ModTime()
		}
	}
	return files, ignoreMissing(err)
}

func ignoreMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// replaceFile writes in scratch, which is on the same file system, and renames.
func replaceFile(target, scratch string, data []byte, durability Durability) (err error) {
	file, err := os.CreateTemp(scratch, ".new-*")
	if err != nil {
		return err
	}
	defer func() {
		if err != nil {
			os.Remove(file.Name())
		}
	}()
	if _, err = file.Write(data); err == nil && durability == PowerLoss {
		err = file.Sync()
	}
	if err = errors.Join(err, file.Close()); err != nil {
		return err
	}
	if err = os.Rename(file.Name(), target); err != nil || durability == ProcessCrash {
		return err
	}
	folder, err := os.Open(filepath.Dir(target))
	if err != nil {
		return err
	}
	defer folder.Close()
	return folder.Sync()
}
