// Package regularfile reads the files that settings and volumes point at, which may be anything.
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

// Read reads a regular file of at most limit bytes, which its errors give in MiB. It follows
// symlinks. It never waits for a FIFO or a device, and never makes a terminal the process's own.
func Read(path string, limit int64) ([]byte, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK|syscall.O_NOCTTY, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	if !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s: not a regular file", path)
	}
	if info.Size() <= limit { // the file may still grow
		content := bytes.NewBuffer(make([]byte, 0, info.Size()+bytes.MinRead))
		if size, err := content.ReadFrom(io.LimitReader(file, limit+1)); err != nil || size <= limit {
			return content.Bytes(), err
		}
	}
	return nil, fmt.Errorf("%s: the file is larger than %d MiB", path, limit>>20)
}
