// Package manual holds the README and docs/ to the product: it runs their
// examples, taken from the Markdown itself, and follows what they refer to.
package manual

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"fastlet-egress/verify/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

// root is the top of the repository, seen from this package.
const root = "../.."

// page is one Markdown file.
type page struct {
	path   string // from the root
	prose  string // all that is outside the blocks
	blocks []block
}

// block is one fenced example.
type block struct{ heading, language, text string }

func readPage(t *testing.T, path string) page {
	t.Helper()
	p, heading := page{path: path}, ""
	var open *block
	for line := range strings.Lines(readFile(t, path)) {
		switch language, isFence := strings.CutPrefix(line, "```"); {
		case isFence && open == nil:
			open = &block{heading: heading, language: strings.TrimSpace(language)}
		case isFence:
			p.blocks, open = append(p.blocks, *open), nil
		case open != nil:
			open.text += line
		default:
			if p.prose += line; strings.HasPrefix(line, "#") {
				heading = strings.Trim(line, "# \n")
			}
		}
	}
	if open != nil {
		t.Fatalf("%s: a block under %q is never closed", path, heading)
	}
	return p
}

func allPages(t *testing.T) []page {
	t.Helper()
	paths, err := filepath.Glob(filepath.Join(root, "docs", "*.md"))
	must(t, err)
	pages := []page{readPage(t, "README.md")}
	for _, path := range paths {
		pages = append(pages, readPage(t, "docs/"+filepath.Base(path)))
	}
	return pages
}

// example is the first block in a language under a heading.
func (p page) example(t *testing.T, heading, language string) string {
	t.Helper()
	at := slices.IndexFunc(p.blocks, func(b block) bool { return b.heading == heading && b.language == language })
	if at < 0 {
		t.Fatalf("%s has no %s block under %q", p.path, language, heading)
	}
	return p.blocks[at].text
}

func readFile(t *testing.T, path string) string {
	t.Helper()
	content, err := os.ReadFile(filepath.Join(root, path))
	must(t, err)
	return string(content)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
