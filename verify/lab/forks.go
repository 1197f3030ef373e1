package lab

import (
	"os"
	"syscall"
)

// WithoutForks calls f while no test starts a process. f itself must start none.
//
// A new process holds a copy of every open descriptor until its exec is complete. A socket
// that is closed meanwhile keeps its port and sends no FIN or reset yet. So a test that
// relies on a Close opens and closes the socket within f.
func WithoutForks(f func()) {
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	f()
}

// WriteExecutable writes a program that can be run at once. While a new
// process holds the file open for writing, running it fails with ETXTBSY.
func WriteExecutable(path, content string) (err error) {
	WithoutForks(func() { err = os.WriteFile(path, []byte(content), 0o755) })
	return err
}
