package isolate

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

const threadNamespace = "/proc/thread-self/ns/net"

// Namespace is a further network namespace, with lo up. It has no name, and
// lasts until it is closed and its last socket and process are gone.
type Namespace struct {
	file *os.File
}

// New returns a namespace that is closed when the test ends.
func New(t testing.TB) *Namespace {
	t.Helper()
	ns, err := NewNamespace()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { ns.Close() })
	return ns
}

// NewNamespace returns a namespace for the caller to close.
func NewNamespace() (*Namespace, error) {
	if !Inside() {
		return nil, errors.New("not isolated: call isolate.Main from TestMain, or isolate.Enter from main")
	}
	ns := new(Namespace)
	err := visit(func() error { return unix.Unshare(unix.CLONE_NEWNET) }, func() (err error) {
		if err = loopbackUp(); err == nil {
			ns.file, err = os.Open(threadNamespace)
		}
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("new network namespace: %w", err)
	}
	return ns, nil
}

// Do calls f inside the namespace, on the caller's goroutine. Sockets that f
// opens and processes that it starts stay there for life. Goroutines that it
// starts are not inside.
func (ns *Namespace) Do(f func() error) error {
	return visit(func() error { return unix.Setns(ns.Fd(), unix.CLONE_NEWNET) }, f)
}

// Start starts cmd inside the namespace.
func (ns *Namespace) Start(cmd *exec.Cmd) error { return ns.Do(cmd.Start) }

// Run runs a command inside the namespace and returns its standard output.
// The error holds its standard error.
func (ns *Namespace) Run(name string, args ...string) (string, error) {
	var stdout, stderr bytes.Buffer
	cmd := exec.Command(name, args...)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := ns.Do(cmd.Run); err != nil {
		return stdout.String(), fmt.Errorf("%s: %w: %s", strings.Join(cmd.Args, " "), err, bytes.TrimSpace(stderr.Bytes()))
	}
	return stdout.String(), nil
}

// Fd is the namespace's descriptor, for netlink libraries. Do not close it.
func (ns *Namespace) Fd() int { return int(ns.file.Fd()) }

// Path names the namespace for nsenter --net.
func (ns *Namespace) Path() string { return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), ns.Fd()) }

// Close lets go of the namespace.
func (ns *Namespace) Close() error { return ns.file.Close() }

// visit calls f on a thread that move has put in another namespace.
func visit(move, f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, err := unix.Open(threadNamespace, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("open %s: %w", threadNamespace, err)
	}
	defer unix.Close(home)
	if err := move(); err != nil {
		return fmt.Errorf("enter network namespace: %w", err)
	}
	defer func() {
		if err := unix.Setns(home, unix.CLONE_NEWNET); err != nil {
			panic(fmt.Sprintf("thread stranded in a network namespace: %v", err))
		}
	}()
	return f()
}
