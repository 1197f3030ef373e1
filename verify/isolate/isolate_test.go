package isolate_test

import (
	"net"
	"os"
	"strings"
	"testing"

	"fastlet-egress/verify/isolate"
)

func TestMain(m *testing.M) { isolate.Main(m) }

func TestOnlyLoopbackIsUp(t *testing.T) {
	links, err := net.Interfaces()
	if err != nil {
		t.Fatal(err)
	}
	for _, link := range links {
		if up := link.Flags&net.FlagUp != 0; up != (link.Name == "lo") {
			t.Errorf("%s: up is %t", link.Name, up)
		}
	}
	if os.Getpid() != 1 {
		t.Errorf("process ID is %d, want 1", os.Getpid())
	}
}

func TestNamespacesAreSeparate(t *testing.T) {
	const address = "127.0.0.1:7000"
	a, b := isolate.New(t), isolate.New(t)
	var listener net.Listener
	if err := a.Do(func() (err error) { listener, err = net.Listen("tcp", address); return err }); err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	dial := func() error {
		conn, err := net.Dial("tcp", address)
		if err == nil {
			conn.Close()
		}
		return err
	}
	if err := a.Do(dial); err != nil {
		t.Errorf("from the same namespace: %v", err)
	}
	if b.Do(dial) == nil || dial() == nil {
		t.Error("the listener is reachable from another namespace")
	}
}

func TestRun(t *testing.T) {
	ns := isolate.New(t)
	want, err := os.Readlink(ns.Path())
	if err != nil {
		t.Fatal(err)
	}
	if got, err := ns.Run("readlink", "/proc/self/ns/net"); err != nil || got != want+"\n" {
		t.Errorf("ran in %q (%v), want %q", got, err, want)
	}
	if _, err := ns.Run("sh", "-c", "echo ca''use >&2; exit 3"); err == nil || !strings.Contains(err.Error(), "cause") {
		t.Errorf("error %v lacks the command's standard error", err)
	}
}

// FuzzInside shows that fuzz workers, which are further processes, are isolated too.
func FuzzInside(f *testing.F) {
	f.Add(0)
	f.Fuzz(func(t *testing.T, _ int) {
		if !isolate.Inside() {
			t.Fatal("not isolated")
		}
	})
}
