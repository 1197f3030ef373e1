package manual

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"fastlet-egress/verify/lab"
)

// reader follows a page at a shell in the lab's pod, in a folder that has the files of testdata.
type reader struct {
	*lab.Lab
	page
	t   *testing.T
	env []string
}

func newReader(t *testing.T, path string) *reader {
	t.Helper()
	top, err := filepath.Abs(root)
	must(t, err)
	r := &reader{Lab: lab.New(t), page: readPage(t, path), t: t, env: []string{
		"ROOT=" + top, "POD=127.0.0.1", "YOUR_HTTPS_HOST=a.example", "API_CLUSTER_IP=" + lab.Cluster,
		"DENY_UID=a", "ALLOW_UID=b", "RUN_IN_DENY_SANDBOX=false", "RUN_IN_ALLOW_SANDBOX=false",
	}}
	must(t, os.CopyFS(r.folder(), os.DirFS("testdata")))
	r.World.Zone.Add("pypi.org", lab.Web)
	return r
}

func (r *reader) folder() string { return filepath.Join(r.Dir, "reader") }

// saysNo lists the commands that are meant to end with status 1, and whose status the example leaves unhandled.
var saysNo = []string{
	"egress explain web-1 db.example:5432",
	"egress explain agent npm.example --pool egress-pool",
	"egress explain web-1 paste.example --pool egress-pool",
	"egress preview --rules next.yaml --pool egress-pool",
	"egress explain --rules rules.yaml 169.254.169.254:80", // offline: it sends no packet
}

// run returns what a script prints. Each of its commands has to succeed, or say no where that is meant.
func (r *reader) run(script string) string {
	r.t.Helper()
	script = strings.ReplaceAll(script, " --follow", " --follow --help") // or it would never end
	result := r.Pod.Run("env", slices.Concat([]string{"-C", r.folder()}, r.env, []string{"bash", "-c", ". ./stand-ins.sh\n" + script + "\nexit 0"})...)
	var want []string
	for _, command := range saysNo {
		if strings.Contains(script, command) {
			want = append(want, "1: "+command)
		}
	}
	if got := captures(`(?m)^FAILED (.*)$`, result.Stderr); result.Status != 0 || !slices.Equal(got, want) {
		r.t.Errorf("%s:\n%s\nfailed with %q, want %q; %v", r.path, script, got, want, result)
	}
	return result.Stdout
}

// runScripts runs the page's sh blocks in order.
func (r *reader) runScripts() (printed string) {
	r.t.Helper()
	for _, b := range r.blocks {
		if b.language == "sh" {
			printed += r.run(b.text)
		}
	}
	return printed
}

// varying is spacing, times, and the count of drops that ends a row, which a retransmission would raise.
var varying = regexp.MustCompile(`(?m)\d\d:\d\d:\d\d(\.\d+)?|\b\d+m\d+s\b| \d+$| `)

// shows waits until a command prints each line that the page shows.
func (r *reader) shows(command, lines string) {
	r.t.Helper()
	var printed string
	defer func() {
		if r.t.Failed() {
			r.t.Logf("the page has:\n%s\nthe command printed:\n%s", lines, printed)
		}
	}()
	r.Eventually(fmt.Sprintf("%s prints what %s shows", command, r.path), func() bool {
		printed = r.run(command)
		got := strings.Split(varying.ReplaceAllString(printed, ""), "\n")
		return r.t.Failed() || !slices.ContainsFunc(strings.Split(varying.ReplaceAllString(lines, ""), "\n"),
			func(line string) bool { return !slices.Contains(got, line) })
	})
}

// replay checks the console block under a heading: a command after "$ ", then its output.
func (r *reader) replay(heading string) {
	r.t.Helper()
	command, output, _ := strings.Cut(r.example(r.t, heading, "console"), "\n")
	r.shows(strings.TrimPrefix(command, "$ "), output)
}

// TestShellExamples runs every sh block. A page that needs a daemon says so here, and goes on to what it promises.
func TestShellExamples(t *testing.T) {
	t.Parallel()
	followers := map[string]func(*reader){
		"docs/api.md":                followAPI,
		"docs/changing-policies.md":  followChangingPolicies,
		"docs/lock-down-an-agent.md": followAgentGuide,
		"docs/roll-out-a-rule.md":    followRolloutGuide,
		"docs/deployment.md":         func(r *reader) { r.Egress.Start(); r.runScripts() },
		"docs/commands.md":           followCommands,
		"docs/credentials.md":        followCredentials,
		"docs/sidecar.md":            followSidecar,
		"docs/tenant-configs.md":     followTenantConfigs,
		"docs/troubleshooting.md":    func(r *reader) { r.startWeb1(); r.runScripts() },
	}
	for _, p := range allPages(t) {
		if _, listed := followers[p.path]; !listed && slices.ContainsFunc(p.blocks, func(b block) bool { return b.language == "sh" }) {
			followers[p.path] = func(r *reader) { r.runScripts() }
		}
	}
	for path, follow := range followers {
		t.Run(filepath.Base(path), func(t *testing.T) {
			t.Parallel()
			follow(newReader(t, path))
		})
	}
}
