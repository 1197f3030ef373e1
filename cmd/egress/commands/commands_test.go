package commands

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
	"unicode"

	"fastlet-egress/subjects/api"
)

type result struct {
	t              *testing.T
	status         int
	stdout, stderr string
}

// run does what main does.
func run(ctx context.Context, t *testing.T, stdin string, args ...string) result {
	var stdout, stderr bytes.Buffer
	root := newRoot(&stdout, &stderr)
	root.SetArgs(args)
	root.SetIn(strings.NewReader(stdin))
	var exit ExitError
	if err := root.ExecuteContext(ctx); err != nil && !errors.As(err, &exit) {
		exit.Code = 2
		fmt.Fprintln(&stderr, err)
	}
	return result{t, exit.Code, stdout.String(), stderr.String()}
}

func egress(t *testing.T, args ...string) result { return run(t.Context(), t, "", args...) }

// want takes texts that have to be in the output, or with "!" before them must not. Spacing does not count.
func (r result) want(status int, texts ...string) result {
	r.t.Helper()
	said := r.stdout + r.stderr
	if r.status != status {
		r.t.Errorf("exit status %d, want %d:\n%s", r.status, status, said)
	}
	for _, text := range texts {
		if text, unwanted := strings.CutPrefix(text, "!"); strings.Contains(strings.Join(strings.Fields(said), " "), text) == unwanted {
			r.t.Errorf("%q (unwanted: %v) in:\n%s", text, unwanted, said)
		}
	}
	return r
}

// folder takes names and contents in turn.
func folder(t *testing.T, files ...string) string {
	dir := t.TempDir()
	for i := 0; i < len(files); i += 2 {
		if err := os.WriteFile(filepath.Join(dir, files[i]), []byte(files[i+1]), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

func file(t *testing.T, name, content string) string {
	return filepath.Join(folder(t, name, content), name)
}

func fakeDaemon(t *testing.T, handle http.HandlerFunc) *httptest.Server {
	server := httptest.NewServer(handle)
	t.Cleanup(server.Close)
	t.Setenv(envAddr, strings.TrimPrefix(server.URL, "http://127.0.0.1")) // as a sidecar has it: ":18080"
	t.Setenv(envToken, "")
	return server
}

func TestReachingTheDaemon(t *testing.T) {
	server := fakeDaemon(t, func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get(api.TokenHeader) != "secret" {
			http.Error(w, "unauthorized", http.StatusUnauthorized)
			return
		}
		http.Error(w, r.Method+" "+r.URL.EscapedPath()+"\x1b[2J", http.StatusNotFound)
	})
	egress(t, "subjects").want(2, "wants its token", envToken)
	egress(t, "release", "--token", "secret", "ns/..").want(2, `DELETE /_egress/v1/subjects/ns%2F%2E%2E/quarantine\x1b[2J`)
	t.Setenv(envToken, "secret")
	egress(t, "quarantine", "a").want(2, "PUT /_egress/v1/subjects/a/quarantine")
	egress(t, "quarantine").want(2, "usage: egress quarantine UID")
	egress(t, "subjects", "--http-addr", "18080").want(2, "want HOST:PORT")
	server.Close()
	egress(t, "explain", "a", "a.test").want(2, "egress does not answer at 127.0.0.1:")
}

func TestASandboxsTextStaysText(t *testing.T) {
	fakeDaemon(t, func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, `{"subjects":[{"uid":"a","name":"x\u001b[2J\ny\u202e","state":"active"}]}`)
	})
	egress(t, "subjects").want(0, `a x\x1b[2J\ny\u202e active`, "!\x1b")
}

func TestJSONHasNoRawControlCharacters(t *testing.T) {
	const hostile = "x\u009b2J\x7f\u202e\U000e0041\x1b\\é"
	quoted, _ := json.Marshal(hostile)
	fakeDaemon(t, func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintf(w, `{"subjects":[{"name":%[1]s}],"events":[{"error":%[1]s}],"policy":{"allow_out":[%[1]s]}}`, quoted)
	})
	for _, args := range [][]string{{"subjects"}, {"subjects", "a"}, {"events"}, {"suggest", "a"}, {"check", file(t, hostile, "a.test")}} {
		printed := egress(t, append(args, "--json")...).want(0).stdout
		if strings.ContainsFunc(printed, func(r rune) bool { return r != '\n' && !unicode.IsPrint(r) }) {
			t.Errorf("%s printed %q", args[0], printed)
		}
		var decoded any
		if err := json.Unmarshal([]byte(printed), &decoded); err != nil || !strings.Contains(fmt.Sprint(decoded), hostile) {
			t.Errorf("%s changed the text: %q, %v", args[0], printed, err)
		}
	}
}

func TestEventsShowRequests(t *testing.T) {
	fakeDaemon(t, func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, `{"events":[
			{"kind":"request","subject":"a","allowed":true,"rule":"egress[0]","name":"a.test","method":"GET","path":"/v1","status":200,"bindings":["api"]},
			{"kind":"request","subject":"a","rule":"egress[0]","name":"a.test","method":"PUT","path":"/\u009b","status":403,"error":"no http entry"}]}`)
	})
	egress(t, "events").want(0, "request allowed egress[0] GET a.test/v1 status 200; bindings api", `request denied egress[0] PUT a.test/\u009b status 403; no http entry`)
}

func TestEventsDoNotSayThatAnAuditRuleAllowed(t *testing.T) {
	fakeDaemon(t, func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, `{"events":[
			{"kind":"flow","subject":"a","allowed":true,"rule":"audit.deny.always:2","wouldDeny":"audit.deny.always:2","protocol":"tcp","destination":"203.0.113.10:443"},
			{"kind":"lookup","subject":"a","allowed":true,"rule":"default","wouldDeny":"audit.deny.always:1","name":"a.test","type":"A"}]}`)
	})
	egress(t, "events").want(0, "flow would-deny audit.deny.always:2 203.0.113.10:443 tcp -", "a.test A allowed by default")
}

func TestFollowOutlastsARestart(t *testing.T) {
	ctx, stop := context.WithTimeout(t.Context(), time.Minute)
	defer stop()
	replies := make(chan [2]string, 3)
	replies <- [2]string{"denied=true&subject=web&tail=50", `{"subject":"a","cursor":7,"events":[{"kind":"lookup","subject":"a","name":"one.test","type":"A"}]}`}
	replies <- [2]string{"after=7&denied=true&subject=a", ""}
	replies <- [2]string{"after=7&denied=true&subject=a", `{"cursor":9,"missed":["a"],"events":[
		{"kind":"packet","source":"172.30.0.9","rule":"inactive","protocol":"icmp","destination":"203.0.113.10:0"}]}`}
	fakeDaemon(t, func(w http.ResponseWriter, r *http.Request) {
		if len(replies) == 0 {
			stop()
			return
		}
		next := <-replies
		if r.URL.RawQuery != next[0] {
			t.Errorf("asked %s, want %s", r.URL.RawQuery, next[0])
		}
		if next[1] == "" {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
		fmt.Fprint(w, next[1])
	})
	r := run(ctx, t, "", "events", "-f", "--denied", "--subject", "web").
		want(0, "a lookup denied - one.test A", "(172.30.0.9) packet denied inactive 203.0.113.10 icmp", "waiting for it", "events of a came too fast")
	if strings.Count(r.stdout, "VERDICT") != 1 {
		t.Errorf("want one heading:\n%s", r.stdout)
	}
}

func TestExplainOffline(t *testing.T) {
	rules := folder(t, "deny.always", "# cluster\n10.0.0.0/8\n", "config.web.json", `{"config":{"network_policy":{"allow_out":["web.test"]}}}`)
	policy := file(t, "policy.json", `{"egress":[{"action":"allow","target":"db.test"}]}`)
	explain := func(args ...string) result {
		return egress(t, append([]string{"explain", "--rules", rules, "--policy", policy}, args...)...)
	}
	explain("db.test").want(0, "allowed: db.test:443 over tcp, by egress[0]", "was not resolved")
	explain("any-uid", "other.test:22").want(1, "denied: other.test:22 over tcp, by default", "To allow it: add")
	explain("db.test", "--address", "10.1.2.3").want(1, "address deny deny.always:2 10.1.2.3")
	explain("db.test", "--address", "10.1.2.3", "--profile", "sidecar", "--mode", "dns").want(0, "MODE=dns")
	explain("db.test", "--mode", "dns+nft+proxy", "--json").want(0, `"allowed": true`, `"layer": "proxy", "verdict": "allow"`)
	explain("db.test", "--mode", "nft").want(2, "--mode")
	explain("db.test", "--address", "db").want(2, "--address")
	explain("db.test:0").want(2, "1 to 65535")
	egress(t, "explain", "--rules", rules, "10.1.2.3").want(1, "deny.always:2")
	egress(t, "explain", "--rules", filepath.Join(rules, "missing"), "a.test").want(2, "no such file")
	egress(t, "explain", "--rules", folder(t, "deny.always", "10.0.0.0/33"), "a.test").want(2, "deny.always:1")
	egress(t, "explain", "--rules", policy, "a.test").want(2, "not the operator's rules")
	egress(t, "explain", "a.test").want(2, "usage")
	egress(t, "explain", "--policy", policy).want(2, "usage", "HOST[:PORT] alone")

	policy = file(t, "policy.json", `{"sandbox_config_id":"web"}`)
	explain("web.test").want(0, "allow_out[0]")
	egress(t, "explain", "--policy", policy, "web.test").want(2, "config.web.json")
}
