// Package released holds the daemon to two promises about each release: the
// state that the release stored opens whole, and the names that it offered are
// still there.
//
// Each folder in testdata is what one released binary wrote and answered, so the
// tests need neither that binary nor the repository's history. To add a release:
//
//	EGRESS_BIN=/path/to/egress go test ./verify/released -run TestRecord -record NAME
//
// Never edit such a folder, or record it again with a later binary.
package released

import (
	"flag"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"fastlet-egress/verify/lab"
)

var record = flag.String("record", "", "write testdata/`NAME` from the binary that EGRESS_BIN names")

func TestMain(m *testing.M) { lab.Main(m) }

// A profile is one way to run the daemon, with the steps that make it show its names and store its state.
type profile struct {
	name string
	// newPod builds a lab whose daemon has not started.
	newPod func(*testing.T) *pod
	// populate starts the daemon, and makes it store every kind of file.
	populate func(*pod)
	// useEverything calls every route and command of a populated daemon.
	useEverything func(*pod)
	// storedRoutes are the GET routes whose replies come from stored state.
	storedRoutes []string
	// checkEnforced sends packets through a daemon that has started on stored state.
	checkEnforced func(*pod)
}

var profiles = []profile{fastSandbox, sidecar}

// eachFixture runs test in parallel for every release and profile, with the folder of their fixtures.
func eachFixture(t *testing.T, test func(t *testing.T, of profile, fixtures string)) {
	for _, release := range releases(t) {
		for _, of := range profiles {
			t.Run(filepath.Base(release)+"/"+of.name, func(t *testing.T) {
				t.Parallel()
				test(t, of, filepath.Join(release, of.name))
			})
		}
	}
}

func releases(t *testing.T) []string {
	t.Helper()
	folders, err := filepath.Glob("testdata/*")
	if err != nil || len(folders) == 0 {
		t.Fatalf("testdata holds no release (%v)", err)
	}
	return folders
}

func TestRecord(t *testing.T) {
	if *record == "" {
		t.Skip("only for -record")
	}
	if os.Getenv("EGRESS_BIN") == "" {
		t.Fatal("-record needs EGRESS_BIN, the absolute path of the released binary")
	}
	release := filepath.Join("testdata", *record)
	must(t, os.MkdirAll("testdata", 0o755))
	must(t, os.Mkdir(release, 0o755)) // fails if the release has been recorded
	writeLines(t, filepath.Join(release, commandLineFile), commandLineNames(t))
	for _, of := range profiles {
		fixtures := filepath.Join(release, of.name)
		recordState(t, of, fixtures)
		writeLines(t, filepath.Join(fixtures, namesFile), offeredNames(t, of))
	}
}

func writeLines(t *testing.T, path string, lines []string) {
	t.Helper()
	must(t, os.WriteFile(path, []byte(strings.Join(lines, "\n")+"\n"), 0o644))
}

func readFile(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	must(t, err)
	return string(text)
}

func readLines(t *testing.T, path string) []string {
	t.Helper()
	return strings.Split(strings.TrimSpace(readFile(t, path)), "\n")
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
