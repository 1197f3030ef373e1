package isolate_test

import (
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
)

// forbidNamespaces runs its arguments with no room for another network
// namespace. The limit belongs to a user namespace that ends with the command.
var forbidNamespaces = []string{"--user", "--map-root-user", "sh", "-c", `echo 0 >/proc/sys/user/max_net_namespaces && exec "$@"`, "sh"}

func TestForbiddenNamespacesAreReported(t *testing.T) {
	for name, want := range map[string]struct {
		ci     string
		passes bool
		texts  []string
	}{
		"skipped":     {"", true, []string{"SKIP\tisolate: all tests were skipped", "[no tests to run]"}},
		"fails_in_CI": {"true", false, []string{"FAIL: this machine does not let you create namespaces", "sudo"}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			goTest := exec.Command("unshare", slices.Concat(forbidNamespaces, []string{"go", "test", "-count=1", "-vet=off", "-run=TestRun$", "."})...)
			goTest.Env = append(os.Environ(), "CI="+want.ci, "EGRESS_ISOLATED_FROM=")
			out, err := goTest.CombinedOutput()
			if strings.HasPrefix(string(out), "unshare:") {
				t.Skipf("this test needs a user namespace: %s", out)
			}
			if passed := err == nil; passed != want.passes {
				t.Errorf("go test ended with %v:\n%s", err, out)
			}
			for _, text := range want.texts {
				if !strings.Contains(string(out), text) {
					t.Errorf("go test does not say %q:\n%s", text, out)
				}
			}
		})
	}
}
