package operate

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"fastlet-egress/verify/lab"
)

// file writes a file for a command to read, and returns its path.
func (op operator) file(name, content string) string {
	op.t.Helper()
	path := filepath.Join(op.Dir, name)
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		op.t.Fatal(err)
	}
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		op.t.Fatal(err)
	}
	return path
}

// followsAdvice runs the command that explain offers for a denied flow.
func (op operator) followsAdvice(who, target, want string) {
	op.t.Helper()
	lines := strings.Split(strings.TrimSpace(op.says("explain "+who+" "+target, 1).Stdout), "\n")
	for _, line := range lines {
		if len(line) > 80 {
			op.t.Errorf("this line is wider than a terminal: %s", line)
		}
	}
	command := strings.TrimPrefix(lines[len(lines)-1], "  egress ")
	if command != want {
		op.t.Fatalf("explain %s advises %q, want %q", target, command, want)
	}
	op.says(command, 0, "now has revision")
}

func TestChangingAPolicy(t *testing.T) {
	op := newOperator(t)
	op.ConfigMap.Publish(lab.Rules{lab.DenyAlways: "evil.test\nbad.wild.test\n"})
	op.Egress.Start()
	box := op.Sandbox("a").Activate(lab.DefaultDeny(lab.Deny("no.wild.test")))

	op.says("policy allow a web.test:443 --dry-run", 0, `+ egress: {"action":"allow","target":"web.test","ports":[443]}`, "Nothing has changed")
	box.NXDomain("web.test")
	op.followsAdvice("a", "web.test:8080", "policy allow a web.test:8080")
	box.Resolves("web.test", lab.Web)
	flow := box.Open("tcp", lab.Web, 8080)
	box.Dropped(lab.Web, 443)
	op.says("policy allow a web.test:8080", 0, "stays as it is")

	op.says("policy allow a db.test:80", 1, "still denied", "egress policy allow a "+lab.Cluster+":80")
	op.followsAdvice("a", "db.test:80", "policy allow a "+lab.Cluster+":80")
	box.Get("http://db.test/").OK()
	op.says("policy allow a evil.test", 1, "evil.test is still denied, by deny.always:1")
	op.says("policy allow a *.wild.test", 0, "no.wild.test is still denied, by egress[0]", "bad.wild.test is still denied, by deny.always:2")

	saved := op.file("saved.json", op.says("policy get a --json", 0).Stdout)
	op.says("policy deny a web.test --drop-established --dry-run", 0)
	flow.Continues()
	op.says("policy deny a web.test --drop-established", 0, "Ended ", "open TCP flow")
	flow.Ended()
	op.says("policy set a "+saved, 2, "has changed since it was read")
	op.says("policy allow a web.test --revision 1", 2, "expected revision 1")
	op.says("policy set a "+op.file("quoted.json", `{"expectedRevision":"1","policy":{}}`), 2, "json: expectedRevision: want a whole number")
	op.says("policy set a "+op.file("empty.json", ""), 2, "is empty")
	op.says("policy set a "+op.file("bad.json", `{"egress":[{"action":"allow","target":"a:b"}]}`), 2, "egress[0].target")

	op.says("policy set a "+op.file("lists.json", `{"allow_out":["other.test"]}`), 0, `+ allow_out: "other.test"`)
	op.says("policy allow a web.test:443", 2, "no ports")
	op.followsAdvice("a", "web.test", "policy allow a web.test")
	box.Get("https://web.test/").OK()
}

func TestConcurrentEditsOfASidecarsPolicyAreAllKept(t *testing.T) {
	const editors = 4
	op := newOperator(t, lab.LateBridge())
	op.Egress.Start(lab.Settings{"PROFILE": "sidecar", "MODE": modeNFT, "MAX_RULES": fmt.Sprint(2 * editors)})
	var editing sync.WaitGroup
	for i := range editors {
		editing.Go(func() { op.egress("policy", "allow", "pod", fmt.Sprintf("%s:%d", lab.Other, 8080+2*i)) })
		editing.Go(func() { op.API.Call("PATCH", "/policy", fmt.Sprintf(`[{"action":"allow","target":"%d.test"}]`, i)) })
	}
	editing.Wait()
	op.says("policy get pod", 0, `"ports":[8080,8082,8084,8086]`, "0.test", "1.test", "2.test", "3.test")
	op.Pod.Passes(lab.Other, 8080)
	op.Pod.Dropped(lab.Other, 443)

	var many []lab.Rule
	for i := range 2*editors + 1 {
		many = append(many, lab.Allow(fmt.Sprint(i, ".test")))
	}
	op.says("policy set pod "+op.file("many.json", lab.DefaultDeny(many...)), 2, "MAX_RULES")
}
