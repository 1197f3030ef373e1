// Package isolate moves a test binary or a program into throwaway namespaces.
//
// The process runs itself again as the first process of fresh network, mount
// and PID namespaces (and a user namespace, unless it is root). In there only
// loopback exists, and /run and the temporary folder are a private tmpfs. When
// either process ends, even by SIGKILL, the kernel takes all of it away.
//
// There is no network inside, so run go build and the like before entering.
package isolate

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// outerVar names the network namespace that was left. It is not a plain flag,
// so that a stray value cannot make the machine's own namespace pass for ours.
const outerVar = "EGRESS_ISOLATED_FROM"

// ErrForbidden means that this user may not create the namespaces.
var ErrForbidden = errors.New("this machine does not let you create namespaces")

// Main is a TestMain that runs the tests in isolation. Where that is forbidden
// it says so and skips them all, or fails if CI is true.
func Main(m *testing.M) {
	RunTests(m, Enter())
}

// RunTests finishes a TestMain that called Enter itself. The error is what Enter returned.
func RunTests(m *testing.M, entered error) {
	switch {
	case entered == nil:
		os.Exit(m.Run())
	case errors.Is(entered, ErrForbidden) && os.Getenv("CI") != "true":
		reportSkipped(entered)
		os.Exit(0)
	default:
		fmt.Fprintln(os.Stderr, "FAIL:", Explain(entered, "make test"))
		os.Exit(1)
	}
}

// Explain turns an error from Enter into advice for the person who ran command.
func Explain(err error, command string) string {
	if !errors.Is(err, ErrForbidden) {
		return err.Error()
	}
	return fmt.Sprintf("%v\nRun it as root instead (a container also needs --privileged):\n\n\tsudo env \"PATH=$PATH\" %s\n", err, command)
}

// Inside reports whether this process is already isolated.
func Inside() bool {
	outer := os.Getenv(outerVar)
	here, err := os.Readlink("/proc/thread-self/ns/net")
	return err == nil && strings.HasPrefix(outer, "net:[") && outer != here
}

// Enter is for the top of main. It returns nil only in the isolated process;
// the original one waits for that and exits with its status. The carried files
// are open in the isolated process as descriptors 3 and up.
func Enter(carried ...*os.File) error {
	if !Inside() {
		status, err := reexec(carried)
		if err != nil {
			return err
		}
		os.Exit(status)
	}
	if os.Getpid() != 1 {
		return nil // a fuzz worker or another descendant: its ancestor has prepared the namespaces
	}
	return forbidden(prepare())
}

func reexec(carried []*os.File) (status int, err error) {
	self, err := os.Executable()
	if err != nil {
		return 0, err
	}
	outer, err := os.Readlink("/proc/thread-self/ns/net")
	if err != nil {
		return 0, err
	}
	// The parent-death signal is tied to the thread that forks.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	signals := make(chan os.Signal, 4)
	signal.Notify(signals, unix.SIGINT, unix.SIGTERM, unix.SIGQUIT, unix.SIGHUP)
	defer signal.Stop(signals)

	var child *exec.Cmd
	for _, attr := range attempts() {
		child = exec.Command(self, os.Args[1:]...)
		child.Env = append(os.Environ(), outerVar+"="+outer)
		child.Stdin, child.Stdout, child.Stderr = os.Stdin, os.Stdout, os.Stderr
		child.ExtraFiles, child.SysProcAttr = carried, attr
		if err = child.Start(); err == nil {
			break
		}
	}
	if err != nil {
		return 0, forbidden(err)
	}
	done := make(chan error, 1)
	go func() { done <- child.Wait() }()
	for {
		select {
		case sig := <-signals:
			_ = child.Process.Signal(sig) // it may have just exited
		case err := <-done:
			if child.ProcessState == nil {
				return 0, err
			}
			if wait := child.ProcessState.Sys().(syscall.WaitStatus); wait.Signaled() {
				return 128 + int(wait.Signal()), nil
			}
			return child.ProcessState.ExitCode(), nil
		}
	}
}

// attempts lists the ways to create the namespaces. The one without a user
// namespace comes first, because a user namespace caps netlink buffers.
func attempts() []*syscall.SysProcAttr {
	direct := syscall.SysProcAttr{
		Cloneflags: unix.CLONE_NEWNET | unix.CLONE_NEWNS | unix.CLONE_NEWPID,
		Pdeathsig:  unix.SIGKILL,
	}
	asUser := direct
	asUser.Cloneflags |= unix.CLONE_NEWUSER
	asUser.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
	asUser.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	if os.Geteuid() == 0 {
		return []*syscall.SysProcAttr{&direct, &asUser}
	}
	return []*syscall.SysProcAttr{&asUser}
}

// forbidden recognises the ways in which sysctls, seccomp and AppArmor say no.
func forbidden(err error) error {
	for _, errno := range []error{unix.EPERM, unix.EACCES, unix.ENOSPC, unix.EUSERS, unix.ENOSYS} {
		if errors.Is(err, errno) {
			return fmt.Errorf("%w (%w)", ErrForbidden, err)
		}
	}
	return err
}

// prepare gives the new namespaces their own /proc, /run and temporary folder, and sets lo up.
func prepare() error {
	for _, m := range []struct {
		kind, target string
		flags        uintptr
	}{
		{"", "/", unix.MS_REC | unix.MS_PRIVATE},
		{"proc", "/proc", unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC},
		// Covering /run also hides the sockets of the machine's name services.
		{"tmpfs", "/run", unix.MS_NOSUID | unix.MS_NODEV},
	} {
		if err := unix.Mount(m.kind, m.target, m.kind, m.flags, ""); err != nil {
			return fmt.Errorf("mount %s: %w", m.target, err)
		}
	}
	const tmp = "/run/tmp"
	if err := os.Mkdir(tmp, 0o755); err != nil {
		return err
	}
	if err := os.Setenv("TMPDIR", tmp); err != nil {
		return err
	}
	// nft and ip live in sbin, which an ordinary user's PATH often lacks.
	if err := os.Setenv("PATH", os.Getenv("PATH")+":/usr/sbin:/sbin"); err != nil {
		return err
	}
	return loopbackUp()
}

func loopbackUp() error {
	const index = 1 // of lo, in every namespace
	if err := netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: index}}); err != nil {
		return fmt.Errorf("set lo up: %w", err)
	}
	return nil
}
