//go:build node

// Package node_test follows docs/deployment.md and docs/credentials.md on a one-node
// cluster with a real kubelet, containerd and kube-proxy. It needs root:
// make test-node runs it.
package node_test

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"fastlet-egress/verify/isolate"
	"fastlet-egress/verify/lab"
)

func TestMain(m *testing.M) {
	if !inOwnCgroups() {
		if err := rerunInOwnCgroups(); err != nil {
			fmt.Fprintln(os.Stderr, "FAIL:", err)
			os.Exit(1)
		}
		return
	}
	err := lab.Enter()
	if err == nil {
		err = shieldMachine()
	}
	isolate.RunTests(m, err)
}

// repository is the top of the repository, seen from this package.
const repository = "../../"

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func readFile(t *testing.T, path string) string {
	t.Helper()
	content, err := os.ReadFile(path)
	must(t, err)
	return string(content)
}

// writeFile makes an executable file and its folder, and returns the file's path.
func writeFile(t *testing.T, path, content string) string {
	t.Helper()
	must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	must(t, os.WriteFile(path, []byte(content), 0o755))
	return path
}
