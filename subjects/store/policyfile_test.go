package store

import (
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"fastlet-egress/internal/policy"
)

// A named pipe stands in for /dev/null, which a fault here would destroy.
func TestAPolicyFileThatIsNotRegularIsNotReplaced(t *testing.T) {
	path := filepath.Join(t.TempDir(), "pipe")
	check(syscall.Mkfifo(path, 0o600))
	if err := writePolicyFile(path, policy.MustParse(`{"defaultAction":"deny"}`)); err == nil {
		t.Error("a pipe that nobody reads took the policy")
	}
	if mode := must(os.Stat(path)).Mode(); mode.Type() != fs.ModeNamedPipe {
		t.Errorf("the pipe is now %v", mode)
	}
}
