package commands

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/spf13/cobra"

	"fastlet-egress/subjects/api/inspect"
)

// envInPod makes the test binary play the egress in a pod.
const envInPod = "EGRESS_TEST_IN_POD"

func TestMain(m *testing.M) {
	if os.Getenv(envInPod) == "" {
		os.Exit(m.Run())
	}
	if newRoot(os.Stdout, os.Stderr).Execute() != nil {
		os.Exit(2)
	}
}

func newRoot(stdout, stderr io.Writer) *cobra.Command {
	root := &cobra.Command{Use: "egress", SilenceErrors: true, SilenceUsage: true}
	root.SetOut(stdout)
	root.SetErr(stderr)
	root.AddCommand(All()...)
	Assist(root)
	return root
}

// standInKubectl notes each call, prints pods.json for "get", and for "exec" runs the pod's script.
const standInKubectl = `#!/bin/sh
dir=${0%/*}
echo "$*" >> "$dir/calls"
[ "$1" = get ] && exec cat "$dir/pods.json"
pod=$2
while [ "$1" != -- ]; do shift; done
[ "$2" = egress ] || exit 126
shift 2
. "$dir/$pod"
`

// cluster is some pods behind a stand-in kubectl, which is first in the PATH.
type cluster struct {
	t      *testing.T
	dir    string
	phases map[string]string // by pod
}

func newCluster(t *testing.T) *cluster {
	c := &cluster{t: t, dir: t.TempDir(), phases: map[string]string{}}
	c.write("kubectl", standInKubectl)
	c.write("calls", "")
	c.publish()
	t.Setenv("PATH", c.dir+":"+os.Getenv("PATH"))
	t.Setenv("GORACE", "atexit_sleep_ms=0")
	return c
}

// write replaces a file in one step, since a kubectl may be reading it.
func (c *cluster) write(name, content string) {
	path := filepath.Join(c.dir, name)
	if err := errors.Join(os.WriteFile(path+".new", []byte(content), 0o700), os.Rename(path+".new", path)); err != nil {
		c.t.Fatal(err)
	}
}

func (c *cluster) publish() {
	var items []string
	for name, phase := range c.phases {
		items = append(items, fmt.Sprintf(`{"metadata": {"name": %q, "namespace": "ns"}, "status": {"phase": %q}}`, name, phase))
	}
	c.write("pods.json", `{"items": [`+strings.Join(items, ",")+`]}`)
}

// addScript adds a pod in which "egress ARGS" runs a shell script.
func (c *cluster) addScript(pod, script string) {
	c.write(pod, script)
	c.phases[pod] = "Running"
	c.publish()
}

// add adds a pod with the real "egress request" in front of a stand-in daemon.
func (c *cluster) add(pod string, daemon http.Handler) {
	server := httptest.NewServer(daemon)
	c.t.Cleanup(server.Close)
	self, err := os.Executable()
	if err != nil {
		c.t.Fatal(err)
	}
	c.addScript(pod, fmt.Sprintf(`%s=1 %s=%s %s=token-of-%s exec '%s' "$@"`, envInPod, envAddr, server.Listener.Addr(), envToken, pod, self))
}

func (c *cluster) remove(pod string) {
	delete(c.phases, pod)
	c.publish()
}

// calls returns kubectl's arguments since the last time, a line for each call.
func (c *cluster) calls() string {
	text, err := os.ReadFile(filepath.Join(c.dir, "calls"))
	if err != nil {
		c.t.Fatal(err)
	}
	c.write("calls", "")
	return string(text)
}

func (c *cluster) egress(args ...string) result { return egress(c.t, append(args, "--pool", "p")...) }

// replies is a daemon's reply to each "METHOD route?query". It knows no subject beyond those.
type replies map[string]string

func (known replies) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	route := strings.TrimPrefix(r.URL.RequestURI(), inspect.Prefix)
	switch reply, found := known[r.Method+" "+route]; {
	case found:
		fmt.Fprint(w, reply)
	case strings.HasPrefix(route, "find?"):
		fmt.Fprint(w, "{}")
	default:
		http.Error(w, "there is no subject for "+route, http.StatusNotFound)
	}
}

// running is a command that goes on beside the test. Both of its streams are written to it.
type running struct {
	t         *testing.T
	interrupt context.CancelFunc
	ended     chan error

	mu      sync.Mutex // guards printed
	printed strings.Builder
}

func start(t *testing.T, args ...string) *running {
	ctx, cancel := context.WithCancel(t.Context())
	r := &running{t: t, interrupt: cancel, ended: make(chan error, 1)}
	root := newRoot(r, r)
	root.SetArgs(args)
	go func() {
		r.ended <- root.ExecuteContext(ctx)
		close(r.ended)
	}()
	t.Cleanup(func() { _ = r.stop() })
	return r
}

func (r *running) Write(text []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.printed.Write(text)
}

func (r *running) said() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return strings.Join(strings.Fields(r.printed.String()), " ")
}

func (r *running) await(texts ...string) {
	r.t.Helper()
	deadline := time.Now().Add(time.Minute)
	for _, text := range texts {
		for !strings.Contains(r.said(), text) {
			if time.Now().After(deadline) {
				r.t.Fatalf("no %q in: %s", text, r.said())
			}
			time.Sleep(5 * time.Millisecond)
		}
	}
}

func (r *running) stop() error {
	r.interrupt()
	return <-r.ended
}

// decodeLines returns some fields of each JSON object in a text.
func decodeLines(t *testing.T, text string, fields ...string) (values []string) {
	t.Helper()
	for line := range strings.Lines(text) {
		var object map[string]any
		if err := json.Unmarshal([]byte(line), &object); err != nil {
			t.Fatalf("%q: %v", line, err)
		}
		for _, field := range fields {
			values = append(values, fmt.Sprint(object[field]))
		}
	}
	return values
}
