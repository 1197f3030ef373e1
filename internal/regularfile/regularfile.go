// Package regularfile reads the files that settings and volumes point at, which may be anything.
// It never waits for a FIFO or a device, and never makes a terminal the process's own.
package regularfile

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"syscall"
)

// MaxPEM is the limit for keys and certificates: ten times a bundle of all public roots.
const MaxPEM = 2 << 20

// RefusedError says that a file is not regular, or is too large. Trying again will not help.
type RefusedError struct{ Path, Reason string }

func (e RefusedError) Error() string { return e.Path + ": " + e.Reason }

// Read reads a regular file of at most limit bytes. It follows symlinks.
func Read(path string, limit int64) ([]byte, error) { return read(path, 0, limit) }

// ReadNoFollow is like Read, but fails if path itself is a symlink.
func ReadNoFollow(path string, limit int64) ([]byte, error) {
	return read(path, syscall.O_NOFOLLOW, limit)
}

// OpenNoFollow opens a regular file of any size. It fails if path itself is a symlink.
func OpenNoFollow(path string) (io.ReadCloser, error) {
	file, _, err := open(path, syscall.O_NOFOLLOW)
	if err != nil {
		return nil, err
	}
	return file, nil
}

func open(path string, flags int) (file *os.File, size int64, err error) {
	file, err = os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK|syscall.O_NOCTTY|flags, 0)
	if err != nil {
		return nil, 0, err
	}
	info, err := file.Stat()
	if err == nil && !info.Mode().IsRegular() {
		err = RefusedError{path, "not a regular file"}
	}
	if err != nil {
		file.Close()
		return nil, 0, err
	}
	return file, info.Size(), nil
}

func read(path string, flags int, limit int64) ([]byte, error) {
	file, size, err := open(path, flags)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if size > limit {
		return nil, tooLarge(path, limit)
	}
	content := bytes.NewBuffer(make([]byte, 0, size+bytes.MinRead))
	size, err = content.ReadFrom(io.LimitReader(file, limit+1))
	if size > limit { // the file has grown meanwhile
		return nil, tooLarge(path, limit)
	}
	return content.Bytes(), err
}

func tooLarge(path string, limit int64) error {
	const mib = 1 << 20
	if limit%mib != 0 {
		return RefusedError{path, fmt.Sprintf("the file is larger than %d bytes", limit)}
	}
	return RefusedError{path, fmt.Sprintf("the file is larger than %d MiB", limit/mib)}
}
