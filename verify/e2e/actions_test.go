package e2e

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"

	"fastlet-egress/verify/lab"
)

type actionsStatus struct {
	APIVersion, InstanceID, Message                           string
	Ready, PolicyTransfer, TemplateStateExport, VaultTransfer bool
	DegradedPolicies                                          []string
}

func statusNow(l *lab.Lab) (status actionsStatus) {
	l.API.Get(lab.StatusPath).OK().Decode(&status)
	return status
}

func TestLifeOfASubject(t *testing.T) {
	t.Parallel()
	l := started(t)
	if s := statusNow(l); s.APIVersion != lab.ActionsVersion || s.InstanceID == "" || !s.Ready || !s.PolicyTransfer || !s.TemplateStateExport || s.VaultTransfer {
		t.Errorf("status: %+v", s)
	}
	box := l.Sandbox("a")
	stranger := box.Reset("a")
	input := lab.DefaultDeny(lab.Allow("a.test"), lab.Allow(lab.Other))

	for _, hook := range []string{lab.RuntimeReady, lab.DataPlaneReady} {
		box.Hook(hook).Want(http.StatusConflict)
	}
	if body := box.SetBinding(input).OK().Body; strings.TrimSpace(body) != "{}" {
		t.Errorf("the reply is %q", body)
	}
	wantPolicy(t, l, box, 1, "deny", "a.test", lab.Other)
	for _, hook := range []string{lab.RuntimeReady, lab.DataPlaneReady} {
		stranger.Hook(hook).Want(http.StatusConflict)
	}
	box.Hook(lab.RuntimeReady).OK()
	wantClosed(t, box)

	// Hooks may leave out the network, and come with any specGeneration.
	l.Act(box.HookEnvelope(lab.DataPlaneReady).With(nil, "attachment").With(0, "revision", "specGeneration")).OK()
	box.Resolves("a.test", lab.Web)
	flows := openFlows(l, box, lab.Web)

	box.Activate(input) // a replay
	stranger.RemoveBinding().OK()
	for field, value := range map[string]string{"ip": "172.30.0.77", "hostVeth": "fh77"} {
		l.Act(box.BindingEnvelope(new("{}")).With(value, "attachment", "network", field)).Want(http.StatusConflict)
	}
	wantPolicy(t, l, box, 1, "deny", "a.test", lab.Other)
	wantPass(t, bothTo(box, lab.Web)...)
	wantOpen(t, l, flows)

	l.Act(box.Envelope("REMOVE_BINDING").With(nil, "attachment")).OK()
	wantClosed(t, box)
	wantEnded(t, l, flows)
	l.API.Get(box.PolicyPath()).Want(http.StatusNotFound)
	if fileExists(recordPath(l, box)) {
		t.Error("the record is still there")
	}

	putFile(t, recordPath(l, box), upstreamRecord(box, 4, "{}"))
	if box.RemoveBinding().OK(); fileExists(recordPath(l, box)) {
		t.Error("removing an absent subject left its record")
	}
}

func TestNewInputsReplaysAndNull(t *testing.T) {
	t.Parallel()
	l := started(t)
	first, second := lab.DefaultDeny(lab.Allow(lab.Web)), lab.DefaultDeny(lab.Allow(lab.Web2))
	box := l.Sandbox("a").Activate(first)

	box.PutPolicy(lab.DefaultDeny(lab.Allow(lab.Other))).OK()
	box.Activate(first)
	wantPolicy(t, l, box, 2, "deny", lab.Other)

	box.SetBinding(second).OK() // with no hooks
	wantPolicy(t, l, box, 3, "deny", lab.Web2)
	box.Passes(lab.Web2, 443)
	box.Dropped(lab.Other, 443)

	for range 2 {
		l.Act(box.BindingEnvelope(nil).With(nil, "attachment")).OK()
	}
	box.Hook(lab.RuntimeReady).OK()
	box.Hook(lab.DataPlaneReady).Want(http.StatusConflict)
	l.API.Get(box.PolicyPath()).Want(http.StatusNotFound)
	if fileExists(recordPath(l, box)) {
		t.Error("a null input left the record")
	}
	box.SetBinding(second).OK()
	box.Dropped(lab.Web2, 443)
	box.Hook(lab.DataPlaneReady).OK()
	box.Passes(lab.Web2, 443)

	for _, empty := range []string{"", "null", "{}"} {
		box = box.Reset("a").Activate(empty)
		wantPolicy(t, l, box, 1, "deny")
	}
	box.Dropped(lab.Web2, 443)
}

func TestRebindAndTakeoverStartClosed(t *testing.T) {
	t.Parallel()
	l := started(t)
	box := l.Sandbox("a").Activate(lab.DefaultAllow())
	box.PutPolicy(lab.DefaultAllow(lab.Deny("b.test"))).OK()

	// Either half of the fence makes it another one.
	rebound := box.Reset("a")
	rebound.Fence.RuntimeInstanceID = box.Fence.RuntimeInstanceID
	rebound.SetBinding(lab.DefaultAllow()).OK()
	wantPolicy(t, l, rebound, 1, "allow")
	box.Hook(lab.DataPlaneReady).Want(http.StatusConflict)
	wantClosed(t, rebound)

	moved := l.Sandbox("a").Activate(lab.DefaultAllow())
	moved.Passes(lab.Web, 443)
	wantClosed(t, rebound)

	usurper := moved.Reset("b")
	usurper.SetBinding(lab.DefaultAllow()).OK()
	l.API.Get(moved.PolicyPath()).Want(http.StatusNotFound)
	moved.Hook(lab.DataPlaneReady).Want(http.StatusConflict)
	wantClosed(t, usurper)
	usurper.Hook(lab.DataPlaneReady).OK()
	moved.RemoveBinding().OK() // late
	usurper.Passes(lab.Web, 443)
}

func TestInvalidBindingClosesTheLastTenant(t *testing.T) {
	t.Parallel()
	l := started(t)
	box := l.Sandbox("first")
	for name, spoil := range map[string]func(lab.Envelope) lab.Envelope{
		"no JSON":           func(e lab.Envelope) lab.Envelope { return e.With("{", "binding", "input") },
		"an unknown config": func(e lab.Envelope) lab.Envelope { return e.With(`{"sandbox_config_id":"none"}`, "binding", "input") },
		"too large":         func(e lab.Envelope) lab.Envelope { return e.With(strings.Repeat(" ", 70000)+"{}", "binding", "input") },
		"no string":         func(e lab.Envelope) lab.Envelope { return e.With(7, "binding", "input") },
		"a bad gateway":     func(e lab.Envelope) lab.Envelope { return e.With("x", "attachment", "network", "gateway") },
		"a long name":       func(e lab.Envelope) lab.Envelope { return e.With(strings.Repeat("n", 2000), "sandbox", "name") },
	} {
		for _, next := range []string{"last", "next"} {
			t.Logf("%s, for the UID %q", name, next)
			box = box.Reset("last").Activate(lab.DefaultAllow())
			l.Act(spoil(box.BindingEnvelope(new("{}")))).Want(http.StatusBadRequest)
			box.Passes(lab.Web, 443) // under the same fence the policy stays

			l.Act(spoil(box.Reset(next).BindingEnvelope(new("{}")))).Want(http.StatusBadRequest)
			l.API.Get(box.PolicyPath()).Want(http.StatusNotFound)
			box.Dropped(lab.Web, 443)
		}
	}
	box = box.Reset("last").Activate(lab.DefaultAllow())
	l.Act(box.Reset("last").BindingEnvelope(nil).With(nil, "attachment")).Want(http.StatusBadRequest)
	box.Dropped(lab.Web, 443)
}

func TestAllowRuleWithAnInvalidTargetMatchesNothing(t *testing.T) {
	t.Parallel()
	l := started(t)
	inert, box := lab.Allow("https://a.test"), l.Sandbox("a")
	input := lab.DefaultDeny(inert, lab.Allow(lab.Other))
	box.SetBinding(input).Want(http.StatusOK, "warnings", "egress[0]")
	box.Activate(input).Passes(lab.Other, 443)
	box.NXDomain("a.test")

	box.PutPolicy(lab.DefaultDeny(inert, lab.Allow("b.test:443"))).Want(http.StatusBadRequest, "egress[1].target")
	box.PutPolicy(lab.DefaultDeny(lab.Allow(lab.Web2), inert)).OK()
	l.Egress.Restart()
	wantPolicy(t, l, box, 2, "deny", lab.Web2, "https://a.test")
	box.Passes(lab.Web2, 443)
}

func TestSubjectFollowsItsDevice(t *testing.T) {
	t.Parallel()
	lab.EachLayout(t, func(t *testing.T, l *lab.Lab) {
		l.Egress.Start()
		box := l.Sandbox("a").Activate(lab.DefaultAllow())
		box.Passes(lab.Web, 443)
		next := box.Rebuild("b") // and REMOVE_BINDING is lost
		l.Eventually("the subject is closed", func() bool { return l.Metric("egress_subjects", `state="active"`) == 0 })
		wantDrop(t, bothTo(next, lab.Web)...)
		next.Activate(lab.DefaultAllow()).Passes(lab.Web, 443)

		next.RemoveBinding().OK()
		early := next.Reset("early")
		next.Destroy()
		early.Activate(lab.DefaultAllow())
		l.Sandbox("early").Passes(lab.Web, 443)
	})
}

func TestBadEnvelopesNameTheFieldAndChangeNothing(t *testing.T) {
	t.Parallel()
	l := started(t)
	box := l.Sandbox("a").Activate(lab.DefaultDeny(lab.Allow(lab.Web)))
	flows := openFlows(l, box, lab.Web)
	other := l.Sandbox("b")

	for path, values := range map[string][]any{
		"apiVersion":                     {nil, "sandbox.fast.io/actions/v2", 1},
		"operation":                      {nil, "set_binding", "EXPLODE"},
		"owner":                          {lab.Envelope{"uid": "x"}},
		"sandbox.uid":                    {nil, "", " ", ".", "..", "../a", `a\b`, "a\nb", strings.Repeat("u", 129), 7},
		"revision.runtimeInstanceId":     {nil, ""},
		"revision.attachmentId":          {nil, ""},
		"binding.input":                  {nil, lab.Envelope{}, 5, "{", "[]", "{}{}", "{}" + strings.Repeat(" ", 64<<10)},
		"attachment.network.ip":          {nil, "172.30.0", "172.30.0.4/24", "fd00::4", "0.0.0.0", "127.0.0.1"},
		"attachment.network.hostVeth":    {nil, "", "a-name-that-is-too-long", `fh"; flush`},
		"attachment.network.gateway":     {"gateway"},
		"attachment.network.privateCidr": {"172.30.0.0/33"},
	} {
		for _, value := range values {
			reply := l.Act(other.BindingEnvelope(new("{}")).With(value, strings.Split(path, ".")...))
			if reply.Status != http.StatusBadRequest || !strings.Contains(reply.Body, path) || strings.Count(reply.Body, "\n") != 1 {
				t.Errorf("%s = %.40q: got %.200v, want 400 and one line that names it", path, fmt.Sprint(value), reply)
			}
		}
	}
	for policy, field := range map[string]string{
		`{"defaultAction":"maybe"}`:                                   "defaultAction",
		`{"egress":[{"action":"permit","target":"a.test"}]}`:          "egress[0].action",
		`{"egress":[{"action":"allow"}]}`:                             "egress[0]",
		`{"egress":[{"action":"allow","target":"a.test","port":80}]}`: "port",
		`{"egress":[],"allow_out":["a.test"]}`:                        "allow_out",
		lab.DefaultAllow(lab.Deny("10.0.0.0/33")):                     "egress[0].target",
		lab.DefaultAllow(lab.Deny("https://a.test")):                  "egress[0].target",
		lab.DefaultAllow(lab.Deny("a.test:443")):                      "egress[0].target",
		lab.DefaultDeny(lab.Allow(lab.Web, 0)):                        "egress[0].ports",
		lab.DefaultDeny(lab.Deny("a.test", 443)):                      "egress[0]",
	} {
		other.SetBinding(policy).Want(http.StatusBadRequest, field)
		box.SetBinding(policy).Want(http.StatusBadRequest, field)
		box.PutPolicy(policy).Want(http.StatusBadRequest, field)
	}
	box.Hook("sandbox.paused").Want(http.StatusBadRequest, "hook.name")
	l.Act(box.Envelope("LIFECYCLE_HOOK")).Want(http.StatusBadRequest, "hook.name")
	l.Act(box.Envelope("REMOVE_BINDING").With(nil, "revision")).Want(http.StatusBadRequest, "revision")
	for _, body := range []string{"", "null", "[]", "{", "\xff"} {
		l.API.Call(http.MethodPost, lab.ActionsPath, body).Want(http.StatusBadRequest)
	}

	wantPolicy(t, l, box, 1, "deny", lab.Web)
	wantOpen(t, l, flows)
	l.Act(other.BindingEnvelope(new("{}")).With("ignored", "fieldOfTheFuture")).OK()
}

func TestUIDsNeverShareKernelObjects(t *testing.T) {
	t.Parallel()
	l := started(t)
	uids := []string{"a-b", "a_b", "A-B", "a-b-2", "a_b_allow_v4", `"; flush ruleset #`, "söß 100%", "tmp", "-", strings.Repeat("é", 64), strings.Repeat("u", 128)}
	own := func(i int) string { return fmt.Sprint("198.18.0.", i+1) }
	boxes := make([]*lab.Sandbox, len(uids))
	for i, uid := range uids {
		boxes[i] = l.Sandbox(uid).Activate(lab.DefaultDeny(lab.Allow(own(i))))
	}
	boxes[0].RemoveBinding().OK()
	l.Egress.Restart()
	var others []probe
	for i, box := range boxes[1:] {
		box.Activate(lab.DefaultDeny(lab.Allow(own(i + 1))))
		wantPolicy(t, l, box, 1, "deny", own(i+1))
		box.Passes(own(i+1), 443)
		others = append(others, tcpTo(box, own(i), 443))
	}
	wantDrop(t, others...)
	for _, box := range boxes {
		box.RemoveBinding().OK()
	}
	wantNoText(t, l.Ruleset(), "subj_")
}

func TestRacingCallsLeaveOneOwner(t *testing.T) {
	t.Parallel()
	l := started(t)
	box := l.Sandbox("a").Activate("{}")
	race := func(call func(i int) lab.Reply) (statuses []int) {
		statuses = make([]int, 16)
		var wg sync.WaitGroup
		for i := range statuses {
			wg.Go(func() { statuses[i] = call(i).Status })
		}
		wg.Wait()
		slices.Sort(statuses)
		return statuses
	}
	statuses := race(func(int) lab.Reply {
		return l.API.Call(http.MethodPut, box.PolicyPath(), `{"policy":{},"expectedRevision":1}`)
	})
	if statuses[0] != http.StatusOK || !slices.Equal(slices.Compact(statuses[1:]), []int{http.StatusPreconditionFailed}) {
		t.Errorf("one PUT should win: %v", statuses)
	}
	statuses = race(func(i int) lab.Reply { return box.Reset(fmt.Sprint("claimant-", i)).SetBinding("{}") })
	if held := l.Metric("egress_subjects"); held != 1 || !slices.Equal(slices.Compact(statuses), []int{http.StatusOK}) {
		t.Errorf("%v subjects hold one address, after %v", held, statuses)
	}
}
