package manual

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"fastlet-egress/subjects/leases"
	"fastlet-egress/subjects/store"
)

func wantSameJSON(t *testing.T, got, shown string, varyingFields ...string) {
	t.Helper()
	var gotValue, shownValue map[string]any
	must(t, json.Unmarshal([]byte(got), &gotValue))
	must(t, json.Unmarshal([]byte(shown), &shownValue))
	for _, field := range varyingFields {
		if gotValue[field] != nil && shownValue[field] != nil {
			gotValue[field] = shownValue[field]
		}
	}
	if diff := cmp.Diff(shownValue, gotValue); diff != "" {
		t.Errorf("the manual (-) differs from the product (+):\n%s", diff)
	}
}

func (r *reader) write(name, content string) {
	r.t.Helper()
	must(r.t, os.WriteFile(filepath.Join(r.folder(), name), []byte(content), 0o644))
}

// The policies of docs/policies.md are parsed by the tests of internal/policy.
func TestRuleExamplesAreValid(t *testing.T) {
	t.Parallel()
	r := newReader(t, "docs/rule-files.md")
	r.write("deny.always", r.example(t, "Rule files", "text"))
	r.run("egress check deny.always")
	for _, p := range allPages(t) {
		for _, b := range p.blocks {
			if b.language == "yaml" && strings.HasPrefix(b.text, "data:") {
				r.page = p // for a failure to name
				r.write("example.yaml", "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: rules}\n"+b.text)
				r.run("egress check example.yaml")
			}
		}
	}
}

func TestErrorsReadAsShown(t *testing.T) {
	t.Parallel()
	r := newReader(t, "docs/commands.md")
	r.write("rules.yaml", readFile(t, "verify/manual/testdata/rules.yaml")+"  allow.always: |\n    10.0.0.0/33\n")
	r.shows("! egress check rules.yaml 2>&1", r.example(t, "check", "text"))

	r.write("web.json", `{"egress": [{"target": "b.example"}, {"target": "c.example"}, {"target": "a.example:443"}]}`)
	shown := readPage(t, "docs/policies.md").example(t, "Errors", "text")
	if printed := r.run("! egress check web.json 2>&1"); !strings.Contains(printed, shown) {
		t.Errorf("no %s in:\n%s", shown, printed)
	}
}

func TestStoredFilesReadBackAsShown(t *testing.T) {
	t.Parallel()
	p, files := readPage(t, "docs/state.md"), &store.Memory{}
	shown := map[string]string{"a.json": p.example(t, "Records", "json"), "leases/a.json": p.example(t, "Lease books", "json")}
	for name, text := range shown {
		must(t, files.Write(name, []byte(text), store.ProcessCrash))
	}
	s := store.New(files)
	record, err := s.Load("a")
	must(t, err)
	must(t, s.Save("a", record))
	book, header, err := leases.NewQuota(nil).Decode("a", time.Minute, strings.NewReader(shown["leases/a.json"]), time.Date(2026, 3, 4, 5, 6, 0, 0, time.UTC))
	must(t, err)
	must(t, s.SaveBook("a", book, header))
	for name, text := range shown {
		written, err := files.Read(name)
		must(t, err)
		wantSameJSON(t, string(written), text)
	}
}

func TestRulesetExcerptIsReal(t *testing.T) {
	t.Parallel()
	golden := readFile(t, "verify/golden/testdata/fast-sandbox.nft")
	for line := range strings.Lines(readPage(t, "docs/architecture.md").example(t, "A packet's path", "nft")) {
		if line = strings.TrimSpace(line); !strings.HasPrefix(line, "#") && !strings.Contains(golden, "\t"+line) {
			t.Errorf("the ruleset has no line %q", line)
		}
	}
}
