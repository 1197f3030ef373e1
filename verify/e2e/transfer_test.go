package e2e

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"fastlet-egress/verify/lab"
)

// upstreamRecord is a record as OpenSandbox's egress writes it.
func upstreamRecord(box *lab.Sandbox, revision int, policy string) string {
	return fmt.Sprintf(`{"v":1,"incarnation":%q,"attachmentId":%q,"revision":%d,"policy":%s}`,
		box.Fence.RuntimeInstanceID, box.Fence.AttachmentID, revision, policy)
}

func transfer(box *lab.Sandbox, operation, path string) lab.Envelope {
	return box.Envelope(operation).With(nil, "attachment").With(path, "snapshot", "path")
}

func TestPauseAndResume(t *testing.T) {
	t.Parallel()
	l := started(t)
	snapshot := filepath.Join(l.Dir, "policy.json")
	box := l.Sandbox("a").Activate(lab.DefaultAllow())
	box.PutPolicy(lab.DefaultDeny(lab.Allow(lab.Web))).OK()
	want := upstreamRecord(box, 2, `{"egress":[{"action":"allow","target":"`+lab.Web+`"}],"defaultAction":"deny"}`)

	l.Act(transfer(box.Reset("a"), "POLICY_EXPORT", snapshot)).Want(http.StatusConflict)
	l.Act(transfer(box, "POLICY_EXPORT", snapshot).With(false, "snapshot", "seal")).OK()
	if got := strings.TrimSpace(fileText(t, snapshot)); got != want {
		t.Errorf("exported %s, want %s", got, want)
	}
	wantPolicy(t, l, box, 2, "deny", lab.Web)

	l.Act(transfer(box, "POLICY_EXPORT", snapshot)).OK()
	l.Egress.Kill()
	l.Egress.Start()
	box.Activate(lab.DefaultAllow())
	for _, method := range []string{http.MethodGet, http.MethodPut, http.MethodDelete} {
		l.API.Call(method, box.PolicyPath(), policyBody("{}")).Want(http.StatusConflict)
	}
	box.Passes(lab.Web, 443)
	l.Act(transfer(box.Reset("a"), "POLICY_IMPORT", snapshot)).Want(http.StatusConflict)

	// A pause that is called off unseals, and a higher revision stays.
	l.Act(transfer(box, "POLICY_IMPORT", snapshot)).OK()
	box.PutPolicy(lab.DefaultDeny(lab.Allow(lab.Web2))).OK()
	l.Act(transfer(box, "POLICY_IMPORT", snapshot)).OK()
	wantPolicy(t, l, box, 3, "deny", lab.Web2)
	l.Act(transfer(box, "POLICY_EXPORT", filepath.Join(l.Dir, "again.json"))).OK()
	box.RemoveBinding().OK()

	before, after := box.Reset("a"), l.Sandbox("from-template")
	l.Act(transfer(before, "POLICY_IMPORT", snapshot)).OK()
	l.Egress.Restart()
	before.Activate(lab.DefaultAllow())
	after.Activate(lab.DefaultAllow())
	l.Act(transfer(after, "POLICY_IMPORT", snapshot)).OK()
	for _, resumed := range []*lab.Sandbox{before, after} {
		resumed.Activate(lab.DefaultAllow()) // a replay
		wantPolicy(t, l, resumed, 2, "deny", lab.Web)
		resumed.Passes(lab.Web, 443)
	}
	wantDrop(t, tcpTo(before, lab.Other, 443), tcpTo(after, lab.Other, 443))
}

func TestTransfersThatCarryNothingOrFail(t *testing.T) {
	t.Parallel()
	l := started(t)
	in := func(name string) string { return filepath.Join(l.Dir, name) }
	box, empty := l.Sandbox("a").Activate(lab.DefaultAllow()), l.Sandbox("empty")
	empty.SetNullBinding().OK()
	for _, envelope := range []lab.Envelope{
		transfer(empty, "POLICY_EXPORT", in("stale")), transfer(box.Reset("absent"), "POLICY_EXPORT", in("stale")), transfer(box, "VAULT_EXPORT", in("stale")),
	} {
		putFile(t, in("stale"), "from an earlier pause")
		if l.Act(envelope).OK(); fileExists(in("stale")) {
			t.Errorf("%v left a file", envelope)
		}
	}

	putFile(t, in("precious"), "precious")
	noError(t, os.Symlink(in("precious"), in("link")))
	noError(t, os.Symlink(l.Egress.StateDir, in("side-door")))
	noError(t, unix.Mkfifo(in("fifo"), 0o600))
	for _, operation := range []string{"POLICY_EXPORT", "POLICY_IMPORT", "VAULT_EXPORT"} {
		for _, path := range []string{"", "relative", l.Dir + "/x/../y", recordPath(l, box), in("side-door/a.json"), in("link"), in("fifo"), l.Dir} {
			l.Act(transfer(box, operation, path)).Want(http.StatusBadRequest, "snapshot.path")
		}
	}
	l.Act(transfer(box, "POLICY_EXPORT", in("precious/below"))).Want(http.StatusInternalServerError)
	l.Act(transfer(box, "POLICY_IMPORT", in("missing"))).Want(http.StatusNotFound)
	wantPolicy(t, l, box, 1, "allow") // and not sealed
	if fileText(t, in("precious")) != "precious" {
		t.Error("an export followed a link")
	}

	good := upstreamRecord(box, 9, lab.DefaultAllow())
	var closed []probe
	for i, bad := range []string{"", good[:len(good)/2], strings.Replace(good, `"v":1`, `"v":2`, 1), upstreamRecord(box, 9, lab.DefaultAllow(lab.Deny("a.test:443")))} {
		resumed := l.Sandbox(fmt.Sprint("resumed-", i))
		putFile(t, in("bad"), bad)
		l.Act(transfer(resumed, "POLICY_IMPORT", in("bad"))).Want(http.StatusBadRequest)
		closed = append(closed, tcpTo(resumed.Activate(lab.DefaultAllow()), lab.Web, 443))
	}
	box.Passes(lab.Web, 443)
	l.Act(transfer(box, "POLICY_IMPORT", in("bad"))).Want(http.StatusBadRequest)
	wantDrop(t, append(closed, tcpTo(box, lab.Web, 443))...)
}
