package lab

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// commandLimit ends a command that hangs.
const commandLimit = 2 * time.Minute

// Result is how a command ended.
type Result struct {
	Status         int
	Stdout, Stderr string
}

func (r Result) String() string {
	return fmt.Sprintf("exit status %d\n%s%s", r.Status, r.Stdout, r.Stderr)
}

// Run runs a command on this host, as Start does, whatever its exit status.
// The name "egress" stands for the binary under test.
func (h *Host) Run(name string, args ...string) Result {
	h.lab.t.Helper()
	if name == "egress" {
		name = Binary
	}
	ctx, cancel := context.WithTimeout(context.Background(), commandLimit)
	defer cancel()
	var stdout, stderr strings.Builder
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = &stdout, &stderr, Patience
	h.lab.must(h.Start(cmd))
	if err := cmd.Wait(); !errors.As(err, new(*exec.ExitError)) {
		h.lab.must(err)
	}
	return Result{cmd.ProcessState.ExitCode(), stdout.String(), stderr.String()}
}

// MustRun is Run for a command that has to succeed. It returns its output.
func (h *Host) MustRun(name string, args ...string) string {
	h.lab.t.Helper()
	result := h.Run(name, args...)
	if result.Status != 0 {
		h.lab.t.Fatalf("%s: %s %s: %v", h, name, strings.Join(args, " "), result)
	}
	return result.Stdout
}

// Start starts cmd on this host, with the host's /etc/resolv.conf and, unless
// it has an environment, with Environ. The caller waits for it.
func (h *Host) Start(cmd *exec.Cmd) error { return h.start(cmd, AllCapabilities) }

// Environ trusts the lab's CAs, and leaves out the user's proxies and dot files.
func (h *Host) Environ() []string {
	ca := h.lab.RootsFile
	return []string{
		"PATH=" + filepath.Dir(Binary) + ":" + os.Getenv("PATH"), "HOME=" + h.lab.Dir, "TMPDIR=" + h.lab.Dir,
		"SSL_CERT_FILE=" + ca, "CURL_CA_BUNDLE=" + ca, "GIT_SSL_CAINFO=" + ca,
		"GORACE=atexit_sleep_ms=0",
	}
}

// Prefix is what a script puts before a command to run it on this host, as it
// would put "kubectl exec POD --".
func (h *Host) Prefix() string {
	h.lab.t.Helper()
	pid, err := h.holder()
	h.lab.must(err)
	return "nsenter --net --mount --target " + strconv.Itoa(pid)
}

// startHolder starts a process that keeps the host's mounts for nsenter.
func (h *Host) startHolder() (int, error) {
	cmd := exec.Command("sleep", "2147483647")
	if err := h.Start(cmd); err != nil {
		return 0, err
	}
	h.lab.t.Cleanup(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait() // reports the kill
	})
	return cmd.Process.Pid, nil
}

// Capabilities says which privileges a process keeps.
type Capabilities int

// The sets that a pod template may grant.
const (
	AllCapabilities Capabilities = iota
	NetAdminOnly
	NoCapabilities
)

func (h *Host) start(cmd *exec.Cmd, keep Capabilities) error {
	if cmd.Env == nil {
		cmd.Env = h.Environ()
	}
	return onThrowawayThread(func() error {
		if err := h.mountResolvConf(); err != nil {
			return fmt.Errorf("give %s its resolv.conf: %w", h, err)
		}
		if err := limitChildren(keep); err != nil {
			return fmt.Errorf("drop capabilities: %w", err)
		}
		return h.Namespace.Start(cmd)
	})
}

// onThrowawayThread calls f on a thread that ends with it, so f may alter it for good.
func onThrowawayThread(f func() error) error {
	done := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() {
			// The main thread cannot end. Occupy it, and another is picked.
			defer runtime.UnlockOSThread()
			done <- onThrowawayThread(f)
			return
		}
		done <- f()
	}()
	return <-done
}

func (h *Host) mountResolvConf() error {
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return err
	}
	file, err := os.CreateTemp(h.lab.Dir, "resolv.conf")
	if err != nil {
		return err
	}
	_, err = fmt.Fprintln(file, "nameserver", h.nameserver)
	if err := errors.Join(err, file.Close()); err != nil {
		return err
	}
	const target = "/etc/resolv.conf"
	// systemd-resolved and its kin link to a file in /run, which isolation emptied.
	if link, err := os.Readlink(target); err == nil {
		if !filepath.IsAbs(link) {
			link = filepath.Join("/etc", link)
		}
		link = strings.TrimPrefix(link, "/var")
		if strings.HasPrefix(link, "/run/") {
			if err := errors.Join(os.MkdirAll(filepath.Dir(link), 0o755), os.WriteFile(link, nil, 0o644)); err != nil {
				return err
			}
		}
	}
	return unix.Mount(file.Name(), target, "", unix.MS_BIND, "")
}

// limitChildren shrinks the bounding set, which is all that root gets on exec.
func limitChildren(keep Capabilities) error {
	if keep == AllCapabilities {
		return nil
	}
	for capability := range uintptr(64) {
		if keep == NetAdminOnly && capability == unix.CAP_NET_ADMIN {
			continue
		}
		// EINVAL: past the last capability that this kernel knows.
		if err := unix.Prctl(unix.PR_CAPBSET_DROP, capability, 0, 0, 0); err != nil && !errors.Is(err, unix.EINVAL) {
			return err
		}
	}
	return nil
}
