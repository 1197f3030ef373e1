// Package endurance holds the daemon to its promises over thousands of changes.
//
// SOAK=1 makes every run longer, and SEED picks another sequence of changes.
package endurance

import (
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"slices"
	"strconv"
	"syscall"
	"testing"

	"fastlet-egress/verify/lab"
)

// TestMain runs these tests without the race detector, which would double their
// time, slow the flood and distort the heap figures; the other packages look for
// races. So under -race the tests, and with them the daemon, are built again.
func TestMain(m *testing.M) {
	build, _ := debug.ReadBuildInfo()
	if build == nil || !slices.Contains(build.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) || testing.CoverMode() != "" {
		lab.Main(m)
	} else if err := runPlain(); err != nil {
		fmt.Fprintln(os.Stderr, "FAIL: without the race detector:", err)
		os.Exit(1)
	}
}

func runPlain() error {
	dir, err := os.MkdirTemp("", "endurance")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	path := filepath.Join(dir, "endurance.test")
	if out, err := exec.Command("go", "test", "-c", "-race=false", "-vet=off", "-o", path, ".").CombinedOutput(); err != nil {
		return fmt.Errorf("%w\n%s", err, out)
	}
	runtime.LockOSThread() // the parent-death signal is tied to the thread that forks
	plain := exec.Command(path, os.Args[1:]...)
	plain.Stdout, plain.Stderr, plain.SysProcAttr = os.Stdout, os.Stderr, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return plain.Run()
}

// scaled is count, or many times that under SOAK.
func scaled(count int) int {
	if os.Getenv("SOAK") == "1" {
		return 12 * count
	}
	return count
}

func seeded(t *testing.T) *rand.Rand {
	t.Helper()
	var seed uint64
	if text := os.Getenv("SEED"); text != "" {
		var err error
		if seed, err = strconv.ParseUint(text, 10, 64); err != nil {
			t.Fatalf("SEED: %v", err)
		}
	}
	return rand.New(rand.NewPCG(seed, 0))
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
