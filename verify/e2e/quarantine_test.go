package e2e

import (
	"net/http"
	"strings"
	"testing"

	"fastlet-egress/verify/lab"
)

func quarantinePath(who string) string { return "/_egress/v1/subjects/" + who + "/quarantine" }

func TestQuarantineOutlastsEverythingButRelease(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	addNames(l)
	l.Pod.ServeEcho(7000)
	l.ConfigMap.Publish(lab.Rules{lab.AllowAlways: "a.test\n" + lab.Other})
	l.Egress.Start(lab.Settings{"POD_PORTS": "7000"})
	box, sibling := l.Sandbox("a").Activate(lab.DefaultAllow()), l.Sandbox("b").Activate(lab.DefaultAllow())
	box.ServeEcho(8000)
	box.Resolves("a.test", lab.Web)
	leaking, innocent := openFlows(l, box, lab.Other), openFlows(l, sibling, lab.Web2)
	toPod, ingress := box.Open("tcp", lab.Gateway, 7000), l.Pod.Open("tcp", box.IP, 8000)

	l.Pod.MustRun("egress", "quarantine", "a")
	if left := trackedTo(t, l, box, lab.Other); len(left) > 0 {
		t.Errorf("still tracked: %v", left)
	}
	wantEnded(t, l, leaking)
	toPod.Ended()
	wantClosed(t, box)

	box.PutPolicy(lab.DefaultAllow()).OK()
	box.Activate(lab.DefaultAllow())
	l.ConfigMap.Apply(lab.Rules{lab.AllowAlways: lab.Other})
	l.API.Call(http.MethodDelete, quarantinePath("a"), nil, "X-Sandbox-Uid: a").Want(http.StatusForbidden)
	wantClosed(t, box)

	l.Egress.Kill()
	putFile(t, recordPath(l, box), "torn")
	l.Egress.Start()
	sibling.Activate(lab.DefaultAllow())
	wantClosed(t, box.Activate(lab.DefaultAllow()))
	box.RemoveBinding().OK()
	box = box.Reset("a").Activate(lab.DefaultDeny(lab.Allow("a.test")))
	wantClosed(t, box)
	wantOpen(t, l, innocent)
	ingress.Continues()

	l.Pod.MustRun("egress", "release", "a")
	box.Dropped(lab.Web, 443) // its leases do not come back
	box.Resolves("a.test", lab.Web)
	box.Passes(lab.Web, 443)
	l.Egress.Restart()
	box.Passes(lab.Web, 443)
}

func TestQuarantineBelongsToTheUID(t *testing.T) {
	t.Parallel()
	l := started(t)
	l.API.Call(http.MethodPut, quarantinePath("nobody"), nil).Want(http.StatusNotFound)
	box, denying := l.Sandbox("a").Activate(lab.DefaultAllow()), l.Sandbox("denying")
	denying.SetBinding(lab.DefaultAllow()).OK()
	for _, method := range []string{http.MethodPut, http.MethodPut, http.MethodDelete, http.MethodDelete} {
		l.API.Call(method, quarantinePath("denying"), nil).OK()
	}
	wantClosed(t, denying) // a release is no hook

	l.API.Call(http.MethodPut, quarantinePath(box.IP), nil).OK()
	wantClosed(t, box)
	box.Reset("next").Activate(lab.DefaultAllow()).Passes(lab.Web, 443)

	l.API.Call(http.MethodDelete, quarantinePath("a"), nil).OK() // while it is absent
	l.Sandbox("a").Activate(lab.DefaultAllow()).Passes(lab.Web, 443)
}

func TestQuarantineOfASubjectThatWaitsForItsReplay(t *testing.T) {
	t.Parallel()
	l := started(t)
	torn, other := l.Sandbox("torn").Activate(lab.DefaultAllow()), l.Sandbox("other").Activate(lab.DefaultAllow())
	l.Egress.Kill()
	putFile(t, recordPath(l, torn), "torn")
	l.Egress.Start()
	other.Activate(lab.DefaultAllow())

	// A name is no path to somebody's record.
	for _, who := range []string{".%2Fother", "..%2Fstate%2Fother", "other%00", strings.Repeat("u", 300)} {
		l.API.Call(http.MethodPut, quarantinePath(who), nil).Want(http.StatusNotFound)
	}
	l.API.Call(http.MethodPut, quarantinePath("torn"), nil).OK()
	torn.Activate("{}").PutPolicy(lab.DefaultAllow()).OK()
	wantClosed(t, torn)
	other.Passes(lab.Web, 443)
}

func TestQuarantineOutlastsARestartOnAFullDisk(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	setFull := smallDisk(t, l)
	l.Egress.Start()
	box, released := l.Sandbox("a").Activate(lab.DefaultAllow()), l.Sandbox("released").Activate(lab.DefaultAllow())
	flows := openFlows(l, box, lab.Web)
	setFull(true)
	for _, uid := range []string{"released", "a"} {
		l.API.Call(http.MethodPut, quarantinePath(uid), nil).OK()
	}
	wantEnded(t, l, flows)
	wantClosed(t, box.Activate(lab.DefaultAllow()))
	l.API.Call(http.MethodDelete, quarantinePath("released"), nil).OK()

	l.Egress.Kill()
	l.Nft("delete", "table", "inet", lab.Table) // so that only the marker file can tell
	l.Egress.Start()
	setFull(false)
	wantClosed(t, box.Activate(lab.DefaultAllow()))
	released.Activate(lab.DefaultAllow()).Passes(lab.Web, 443)
}
