package main

import (
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"testing"

	"fastlet-egress/verify/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

// screen collects what the shell and the workspace print.
type screen struct {
	mu   sync.Mutex
	text strings.Builder
}

func (s *screen) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.text.Write(p)
}

func TestSession(t *testing.T) {
	var out screen
	shell := exec.Command("bash")
	shell.Stdout, shell.Stderr = &out, &out
	shell.SysProcAttr = &syscall.SysProcAttr{Setsid: true} // away from the terminal of whoever runs the tests
	shell.Stdin = strings.NewReader(`
retry() { for _ in {1..200}; do "$@" && return; sleep 0.1; done; }
curl -s https://pypi.test
dig paste.test
egress explain you paste.test
egress events --denied
egress check rules
curl -s https://git.test/team/app/x
cp example-vault.json vault.json
retry curl -sfi https://git.test/team/app/x
echo '{"egress":[{"action":"allow","target":"git.test","http":[{"paths":["/team/app/*"]}]}]}' > policy.json
is_forbidden() { curl -s -o /dev/null -w 'status %{http_code}\n' https://git.test/team/other/x | grep 403; }
retry is_forbidden
echo paste.test >> rules/allow.always
retry curl -s https://paste.test
echo '{"defaultAction":"allow"}' > policy.json
retry curl -s https://any.test
echo '{"allow_out":["a.test"]}' > policy.json
is_reset() { curl -sS https://b.test --connect-to ::a.test: 2>&1 | grep 'reset by peer'; }
retry is_reset
pod nft list tables
`)
	run(t, shell)
	for _, want := range []string{
		"You are in a sandbox", "hello from pypi.test", "status: NXDOMAIN", "hello from paste.test",
		"[egress] " + lab.RulesLoaded, "hello from any.test", "table inet " + lab.Table,
		"denied: paste.test:443", "paste.test A", "digest", "policy.json: applied", "Connection reset by peer",
		"no valid token", "vault.json: applied", "the token is valid for /team/app/x", "[REDACTED]", "status 403",
	} {
		if !strings.Contains(out.text.String(), want) {
			t.Fatalf("no %q in:\n%s", want, &out.text)
		}
	}
}
