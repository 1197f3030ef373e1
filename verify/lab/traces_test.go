package lab_test

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"

	"fastlet-egress/verify/lab"
)

// exercise uses a lab in all the ways that could leave something behind.
func exercise(t lab.T) {
	l := lab.New(t)
	l.World.Zone.Add("a.test", lab.Web)
	l.Egress.Start()
	box := l.Fastlet(time.Second).Create(l.Sandbox("a"), lab.DefaultDeny(lab.Allow("a.test")))
	box.Dropped(lab.Web, 443)
	box.MustRun("curl", "-sS", "https://a.test")
	box.Get("https://a.test").OK()
	box.Open("tcp", lab.Web, 443)
	box.Prefix()
}

func TestLabCleansUp(t *testing.T) {
	defer debug.SetGCPercent(debug.SetGCPercent(-1)) // finalizers would hide open files
	list := func() (all []string) {
		for _, pattern := range []string{"/proc/self/fd/*", "/proc/[0-9]*", os.TempDir() + "/*"} {
			found, _ := filepath.Glob(pattern) // the patterns are valid
			all = append(all, fmt.Sprint(len(found), " of ", pattern))
		}
		return all
	}
	use := func(t *testing.T) { exercise(t) }
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	t.Run("first", use) // the runtime opens some files once
	before := list()
	t.Run("second", use)
	if after := list(); !slices.Equal(before, after) {
		t.Errorf("before %q, after %q", before, after)
	}
}

// asVisitor makes this test binary start over, unisolated as far as it knows.
// It is nobody where there is such a user to become.
func asVisitor(t *testing.T) (cmd *exec.Cmd, tmp string) {
	t.Helper()
	// Go's own folders are closed to other users.
	home, err := os.MkdirTemp("", "visitor")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { os.RemoveAll(home) })
	self, err := os.ReadFile("/proc/self/exe")
	if err != nil {
		t.Fatal(err)
	}
	binary, tmp := filepath.Join(home, "lab.test"), filepath.Join(home, "tmp")
	for _, err := range []error{os.WriteFile(binary, self, 0o755), os.Chmod(home, 0o755), os.Mkdir(tmp, 0o777), os.Chmod(tmp, 0o777)} {
		if err != nil {
			t.Fatal(err)
		}
	}
	cmd = exec.Command(binary, "-test.run=^TestVisitor$")
	cmd.Dir = "/"
	cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "TMPDIR=" + tmp, "EGRESS_BIN=" + lab.Binary, "LAB_VISITOR=1"}
	if users, err := os.ReadFile("/proc/self/uid_map"); err == nil && strings.Contains(string(users), "4294967295") {
		const nobody = 65534
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
	}
	return cmd, tmp
}

// TestVisitor is the other half of TestUnprivilegedAndKilled.
func TestVisitor(t *testing.T) {
	if os.Getenv("LAB_VISITOR") == "" {
		t.Skip("runs only as a subprocess")
	}
	exercise(t)
	fmt.Println("ready")
	time.Sleep(2 * lab.Patience) // until killed
}

func TestUnprivilegedAndKilled(t *testing.T) {
	processes := func() int {
		// The visitor's orphan ends up a zombie of ours, with no namespaces.
		found, _ := filepath.Glob("/proc/[0-9]*/ns/net") // the pattern is valid
		return len(slices.DeleteFunc(found, func(path string) bool { _, err := os.Readlink(path); return err != nil }))
	}
	before := processes()
	cmd, tmp := asVisitor(t)
	pipe, err := cmd.StdoutPipe()
	if err != nil {
		t.Fatal(err)
	}
	cmd.Stderr = cmd.Stdout
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	out := bufio.NewReader(pipe)
	if line, _ := out.ReadString('\n'); line != "ready\n" {
		rest, _ := io.ReadAll(out)
		if err := cmd.Wait(); err == nil && strings.HasPrefix(line, "SKIP") && os.Getenv("CI") != "true" {
			t.Skip(line)
		}
		t.Fatalf("the visitor said: %s%s", line, rest)
	}
	if during := processes(); during < before+4 {
		t.Errorf("%d processes before, and only %d with a lab and its daemon", before, during)
	}
	if err := cmd.Process.Kill(); err != nil {
		t.Fatal(err)
	}
	_ = cmd.Wait() // reports the kill
	lab.New(t).Eventually("the visitor's processes are gone", func() bool { return processes() <= before })
	if left, err := os.ReadDir(tmp); err != nil || len(left) > 0 {
		t.Errorf("left behind: %v (%v)", left, err)
	}
}
