//go:build node

package node_test

import (
	"os"
	"strings"
)

// reader follows the sh blocks of the deployment and credentials pages, in a copy of the files that they use.
type reader struct {
	*cluster
	blocks    map[string][]string // by heading
	followed  map[string]bool     // by heading
	variables string              // assignments for the pages' placeholders
}

func newReader(c *cluster) *reader {
	pages := readFile(c.t, repository+"docs/deployment.md") + readFile(c.t, repository+"docs/credentials.md")
	r := &reader{cluster: c, blocks: shellBlocks(pages), followed: map[string]bool{}}
	must(c.t, os.CopyFS(r.inFolder("manifests"), os.DirFS(repository+"manifests")))
	const script = "verify/network-security-rules.sh"
	writeFile(c.t, r.inFolder(script), readFile(c.t, repository+script))
	return r
}

func shellBlocks(page string) map[string][]string {
	blocks, heading := map[string][]string{}, ""
	// Every second part lies between two fences.
	for i, part := range strings.Split(page, "\n```") {
		if script, isShell := strings.CutPrefix(part, "sh\n"); i%2 == 1 && isShell {
			blocks[heading] = append(blocks[heading], script)
		}
		for line := range strings.Lines(part) {
			if i%2 == 0 && strings.HasPrefix(line, "#") {
				heading = strings.Trim(line, "# \n")
			}
		}
	}
	return blocks
}

func (r *reader) inFolder(name string) string { return r.path("reader/" + name) }

// The images are on the node already, and make test-image builds the Dockerfiles.
const shellPrologue = `cd "$HOME/reader"; docker() { :; }; export NODE=` + nodeName + ` KUBE_EDITOR="$HOME/editor"` + "\n"

// shell returns what a script prints. Each of its commands has to succeed.
func (r *reader) shell(script string) string {
	r.t.Helper()
	result := r.Pod.Run("bash", "-euo", "pipefail", "-c", shellPrologue+r.variables+"\n"+script)
	if result.Status != 0 {
		r.t.Fatalf("%s\n%v\n%s", script, result, r.tryKubectl("get", "pods,events").Stdout)
	}
	return result.Stdout
}

// follow runs the blocks under a heading.
func (r *reader) follow(heading string) (printed string) {
	r.t.Helper()
	blocks := r.blocks[heading]
	if len(blocks) == 0 {
		r.t.Fatalf("the pages have no commands under %q", heading)
	}
	r.followed[heading] = true
	return r.shell(strings.Join(blocks, "\n"))
}

func (r *reader) wantText(got string, texts ...string) {
	r.t.Helper()
	for _, text := range texts {
		if !strings.Contains(got, text) {
			r.t.Errorf("no %q in:\n%s", text, got)
		}
	}
}
