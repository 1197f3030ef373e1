package regularfile

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

func TestOnlyRegularFilesWithinTheLimitAreRead(t *testing.T) {
	const limit = 1 << 20
	dir := t.TempDir()
	in := func(name string) string { return filepath.Join(dir, name) }
	err := errors.Join(os.WriteFile(in("full"), make([]byte, limit), 0o600), os.WriteFile(in("large"), make([]byte, limit+1), 0o600),
		os.Symlink("full", in("link")), syscall.Mkfifo(in("fifo"), 0o600))
	if err != nil {
		t.Fatal(err)
	}
	if data, err := Read(in("link"), limit); err != nil || len(data) != limit {
		t.Errorf("got %d bytes and %v", len(data), err)
	}
	for name, want := range map[string]string{"large": "larger than 1 MiB", "fifo": "not a regular file", ".": "not a regular file", "missing": "no such file"} {
		if _, err := Read(in(name), limit); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", name, err, want)
		}
	}
}
