package lab

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"syscall"
	"testing"

	"fastlet-egress/verify/isolate"
)

// Binary is where the egress binary lies once the process is isolated.
const Binary = "/run/lab/bin/egress"

// Main is the TestMain of a package that uses the lab.
func Main(m *testing.M) { isolate.RunTests(m, Enter()) }

// MainWithoutRace is Main for tests that the race detector would distort. Under
// -race it builds the package's tests, and with them the daemon, again without it.
func MainWithoutRace(m *testing.M) {
	if !raceEnabled || testing.CoverMode() != "" {
		Main(m)
	} else if err := runWithoutRace(); err != nil {
		fmt.Fprintln(os.Stderr, "FAIL: without the race detector:", err)
		os.Exit(1)
	}
}

func runWithoutRace() error {
	dir, err := os.MkdirTemp("", "norace")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	path := filepath.Join(dir, filepath.Base(os.Args[0]))
	// The other suites without the race detector are static too, so they share Go's build cache.
	if err := os.Setenv("CGO_ENABLED", "0"); err != nil {
		return err
	}
	if out, err := exec.Command("go", "test", "-c", "-race=false", "-vet=off", "-ldflags=-s -w", "-o", path, ".").CombinedOutput(); err != nil {
		return fmt.Errorf("%w\n%s", err, out)
	}
	runtime.LockOSThread() // the parent-death signal is tied to the thread that forks
	tests := exec.Command(path, os.Args[1:]...)
	tests.Stdout, tests.Stderr = os.Stdout, os.Stderr
	tests.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return tests.Run()
}

// Enter is isolate.Enter with the egress binary brought along: the one that
// EGRESS_BIN names, or else a new build, with the race detector if we have it.
func Enter() error {
	if !isolate.Inside() {
		binary, err := openBinary()
		if err != nil {
			return err
		}
		defer binary.Close()
		return isolate.Enter(binary)
	}
	if err := isolate.Enter(); err != nil || os.Getpid() != 1 {
		return err
	}
	carried := os.NewFile(3, "egress")
	defer carried.Close()
	if err := os.MkdirAll(filepath.Dir(Binary), 0o755); err != nil {
		return err
	}
	file, err := os.OpenFile(Binary, os.O_CREATE|os.O_WRONLY, 0o755)
	if err != nil {
		return err
	}
	_, err = io.Copy(file, carried)
	return errors.Join(err, file.Close())
}

// openBinary unlinks a new build at once, so that no kill can leave it behind.
func openBinary() (*os.File, error) {
	if path := os.Getenv("EGRESS_BIN"); path != "" {
		file, err := os.Open(path)
		if err != nil {
			return nil, fmt.Errorf("EGRESS_BIN: %w", err)
		}
		return file, nil
	}
	root, err := Root()
	if err != nil {
		return nil, err
	}
	dir, err := os.MkdirTemp("", "egress-build")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	// Unlike go build, go run keeps what it links in the build cache, so only the first package waits for the linker.
	copyOut := fmt.Sprintf("cp -t '%s'", dir)
	build := exec.Command("go", "run", fmt.Sprint("-race=", raceEnabled), "-buildvcs=false", "-exec", copyOut, "./cmd/egress")
	build.Dir = root
	if out, err := build.CombinedOutput(); err != nil {
		return nil, fmt.Errorf("build ./cmd/egress: %w\n%s", err, out)
	}
	return os.Open(filepath.Join(dir, "egress"))
}

// Root finds the top of the repository from the working directory.
func Root() (string, error) {
	dir, err := os.Getwd()
	if err != nil {
		return "", err
	}
	for ; dir != "/"; dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			return dir, nil
		}
	}
	return "", errors.New("no go.mod above the working directory: run this inside the repository")
}
