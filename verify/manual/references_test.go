package manual

import (
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// captures lists what the first group of a pattern matches.
func captures(pattern, text string) (found []string) {
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		found = append(found, match[1])
	}
	return found
}

func exists(name string) bool {
	_, err := os.Stat(path.Join(root, name))
	return err == nil
}

// anchors names the headings as GitHub does.
func (p page) anchors() (anchors []string) {
	punctuation := regexp.MustCompile(`[^\pL\pN _-]`)
	for _, heading := range captures(`(?m)^#+ (.*)$`, p.prose) {
		anchors = append(anchors, strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(heading), ""), " ", "-"))
	}
	return anchors
}

func TestLinksLeadSomewhere(t *testing.T) {
	t.Parallel()
	pages, anchors := allPages(t), map[string][]string{}
	for _, p := range pages {
		anchors[p.path] = p.anchors()
	}
	for _, p := range pages {
		for _, link := range captures(`\]\(([^):]+)\)`, p.prose) { // one with a colon leads out of the repository
			file, anchor, _ := strings.Cut(link, "#")
			target := p.path
			if file != "" {
				target = path.Join(path.Dir(p.path), file)
			}
			if !exists(target) || anchor != "" && !slices.Contains(anchors[target], anchor) {
				t.Errorf("%s: the link to %s is broken", p.path, link)
			}
		}
		if p.path != "README.md" && !strings.Contains(pages[0].prose, "("+p.path+")") {
			t.Errorf("the README does not list %s", p.path)
		}
	}
}

// goFiles lists the repository's Go files, from its root.
func goFiles(t *testing.T) (files []string) {
	t.Helper()
	must(t, fs.WalkDir(os.DirFS(root), ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && name != "." && entry.IsDir() && strings.HasPrefix(entry.Name(), ".") {
			return fs.SkipDir
		}
		if path.Ext(name) == ".go" {
			files = append(files, name)
		}
		return err
	}))
	return files
}

func TestWhatIsNamedExists(t *testing.T) {
	t.Parallel()
	var tests []string
	for _, file := range goFiles(t) {
		for line := range strings.Lines(readFile(t, file)) {
			if rest, isFunc := strings.CutPrefix(line, "func "); isFunc && strings.HasSuffix(file, "_test.go") {
				name, _, _ := strings.Cut(rest, "(")
				tests = append(tests, name)
			}
		}
	}
	among := func(names []string) func(string) bool {
		return func(name string) bool { return slices.Contains(names, name) }
	}
	matchesATest := func(pattern string) bool {
		return pattern == "^$" || slices.ContainsFunc(tests, regexp.MustCompile(pattern).MatchString)
	}
	// Other tests hold the tables of settings.md and monitoring.md to the binary.
	kinds := []struct {
		name, pattern string
		exists        func(string) bool
	}{
		{"make target", "(?m)(?:^|`)make ([a-z-]+)(?:`|$| [A-Z ])", among(captures(`(?m)^([a-z-]+):`, readFile(t, "Makefile")))},
		{"path", "(?:`|\\./)((?:cmd|docs|internal|manifests|overlay|subjects|verify)/[\\w./-]*\\w)", exists},
		{"test", `\b((?:Test|Fuzz|Benchmark)[A-Z]\w+)[^\w(]`, among(tests)},
		{"test to match", `-(?:run|bench|fuzz) '?([\w|^$.]+)`, matchesATest},
		{"setting", `OPENSANDBOX_EGRESS_([A-Z0-9_]+)`, among(captures("(?m)^\\| `([A-Z0-9_]+)`", readFile(t, "docs/settings.md")))},
		{"metric", "\\b(egress_[a-z]+_[a-z_]*[a-z])[`{)]", among(captures("(?m)^\\| `(egress_\\w+)", readFile(t, "docs/monitoring.md")))},
	}
	pages := allPages(t)
	for _, kind := range kinds {
		seen := 0
		for _, p := range pages {
			for _, name := range captures(kind.pattern, readFile(t, p.path)) {
				if seen++; !kind.exists(name) {
					t.Errorf("%s: there is no %s %s", p.path, kind.name, name)
				}
			}
		}
		if seen == 0 {
			t.Errorf("no page names any %s: is the pattern stale?", kind.name)
		}
	}
}
