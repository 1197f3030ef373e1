package policy_test

import (
	"flag"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"golang.org/x/net/publicsuffix"

	"fastlet-egress/internal/policy"
)

var update = flag.Bool("update", false, "rewrite suffixparents.txt")

func TestTheSuffixParentsAreThoseOfTheList(t *testing.T) {
	folder := strings.TrimSpace(string(must(exec.Command("go", "list", "-f", "{{.Dir}}", "golang.org/x/net/publicsuffix").Output())))
	_, rules, _ := strings.Cut(string(must(os.ReadFile(filepath.Join(folder, "table_test.go")))), "var rules = ")
	rules, _, _ = strings.Cut(rules, "}")
	parents := map[string]bool{}
	for _, match := range regexp.MustCompile(`"(.+)"`).FindAllStringSubmatch(rules, -1) {
		for _, parent, more := strings.Cut(match[1], "."); more; _, parent, more = strings.Cut(parent, ".") {
			if suffix, _ := publicsuffix.PublicSuffix("x." + parent); len(suffix) < len(parent) {
				parents[parent] = true
			}
		}
	}
	want := "# Derived from the Public Suffix List (publicsuffix.org, MPL-2.0) by: go test ./internal/policy -run SuffixParents -update\n" +
		strings.Join(slices.Sorted(maps.Keys(parents)), "\n") + "\n"
	if *update {
		if err := os.WriteFile("suffixparents.txt", []byte(want), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	if string(must(os.ReadFile("suffixparents.txt"))) != want {
		t.Error("suffixparents.txt is out of date; run this test with -update")
	}
}

func TestHasStrangersBelow(t *testing.T) {
	for name, want := range map[policy.Name]bool{
		"com": true, "test": true, "co.uk": true, "github.io": true, "amazonaws.com": true, "us-east-1.amazonaws.com": true, "x.ck": true,
		"pypi.org": false, "us.github.io": false, "a.test": false, "bbc.co.uk": false,
	} {
		if got := name.HasStrangersBelow(); got != want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}
