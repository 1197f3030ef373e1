package lab_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"fastlet-egress/verify/lab"
)

func TestDaemonRuns(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	l.Egress.Capabilities = lab.NetAdminOnly
	l.Egress.Start()
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", l.Egress.PID()))
	if err != nil || !strings.Contains(string(status), "CapEff:\t0000000000001000") {
		t.Errorf("want only CAP_NET_ADMIN (%v):\n%s", err, status)
	}
	fastlet := l.Fastlet(lab.Silence / 5)
	box := fastlet.Create(l.Sandbox("a"), lab.DefaultAllow())
	box.Passes(lab.Web, 443)
	l.ConfigMap.Apply(lab.Rules{lab.DenyAlways: lab.Web})
	box.Dropped(lab.Web, 443)
	l.Egress.Kill()
	l.Egress.Start()
	fastlet.Settle()
	box.Passes(lab.Other, 443)
	if got := l.Metric("go_goroutines"); got < 1 {
		t.Errorf("go_goroutines is %v", got)
	}
	l.Egress.Stop()

	l.Egress.Capabilities = lab.NoCapabilities
	if l.Egress.Launch(); l.Egress.Wait() == 0 {
		t.Error("egress ran without capabilities")
	}
}

// lenient notes an error where a test would fail.
type lenient struct {
	*testing.T
	failed bool
}

func (l *lenient) Errorf(string, ...any) { l.failed = true }

func TestRaceReportFailsTheTest(t *testing.T) {
	t.Parallel()
	for logged, want := range map[string]bool{"all is well\n": false, "======\nWARNING: DATA RACE\n": true} {
		var inner lenient
		t.Run("run", func(t *testing.T) {
			inner.T = t
			l := lab.New(&inner)
			l.Egress.Args = []string{"--help"}
			l.Egress.Launch()
			l.Egress.Wait()
			if err := os.WriteFile(l.Egress.LogFile, []byte(logged), 0o644); err != nil {
				t.Fatal(err)
			}
		})
		if inner.failed != want {
			t.Errorf("with %q in the log, failed is %t", logged, inner.failed)
		}
	}
}

func TestConfigMapLooksLikeTheKubelets(t *testing.T) {
	t.Parallel()
	volume := lab.New(t).ConfigMap
	volume.Publish(lab.Rules{"gone": "1", "kept": "1"})
	volume.Publish(lab.Rules{"kept": "2", "new": "2"})
	entries, err := os.ReadDir(volume.Dir)
	if err != nil {
		t.Fatal(err)
	}
	var got []string
	for _, entry := range entries {
		path := filepath.Join(volume.Dir, entry.Name())
		target, _ := os.Readlink(path) // the revision is no link,
		text, _ := os.ReadFile(path)   // and folders have no text
		got = append(got, strings.TrimSpace(fmt.Sprintf("%s %s %s", entry.Name(), target, text)))
	}
	if want := []string{"..data ..revision_000002", "..revision_000002", "kept ..data/kept 2", "new ..data/new 2"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}
