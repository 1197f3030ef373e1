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
	"strconv"
	"testing"

	"fastlet-egress/verify/isolate"
	"fastlet-egress/verify/lab"
)

// TestMain runs a plain daemon even under -race: the detector would make these
// counts take minutes, and would hide the heap. EGRESS_BIN may name any other.
func TestMain(m *testing.M) {
	if isolate.Inside() || os.Getenv("EGRESS_BIN") != "" {
		lab.Main(m)
		return
	}
	binary, err := buildPlain()
	if err == nil {
		defer binary.Close()
		err = os.Setenv("EGRESS_BIN", fmt.Sprint("/proc/self/fd/", binary.Fd()))
	}
	if err == nil {
		err = lab.Enter()
	}
	isolate.RunTests(m, err)
}

// buildPlain returns a file that is already unlinked, so no kill leaves it behind.
func buildPlain() (*os.File, error) {
	dir, err := os.MkdirTemp("", "egress-plain")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	path := filepath.Join(dir, "egress")
	if out, err := exec.Command("go", "build", "-race=false", "-buildvcs=false", "-o", path, "fastlet-egress/cmd/egress").CombinedOutput(); err != nil {
		return nil, fmt.Errorf("build ./cmd/egress: %w\n%s", err, out)
	}
	return os.Open(path)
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
