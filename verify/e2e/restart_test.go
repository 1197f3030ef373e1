package e2e

import (
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"fastlet-egress/verify/lab"
)

func TestNobodyNoticesAKill(t *testing.T) {
	t.Parallel()
	lab.EachLayout(t, func(t *testing.T, l *lab.Lab) {
		addNames(l)
		l.World.Zone.Alias("www.test", "a.test")
		l.Egress.Start()
		box, denying := l.Sandbox("a").Activate(lab.DefaultAllow()), l.Sandbox("denying")
		denying.SetBinding(lab.DefaultAllow()).OK()
		older := openFlows(l, box, lab.Other)
		policy := lab.DefaultDeny(lab.Allow("www.test"), lab.Allow("b.test"))
		box.PutPolicy(policy).OK()
		box.Resolves("www.test", lab.Web)
		box.Resolves("b.test", lab.Web2)
		kept, later := openFlows(l, box, lab.Web), openFlows(l, box, lab.Web2)
		box.AwaitStoredName("b.test")
		instance := statusNow(l).InstanceID

		asBefore := func() {
			wantOpen(t, l, older, kept, later)
			wantPass(t, bothTo(box, lab.Web)...)
			wantDrop(t, append(bothTo(box, lab.Other), bothTo(denying, lab.Web)...)...)
		}
		l.Egress.Kill()
		asBefore()
		l.Egress.Start()
		asBefore()
		box.Resolves("a.test", lab.Web) // the alias
		box.Activate(lab.DefaultAllow())
		if statusNow(l).InstanceID == instance {
			t.Error("the instanceId is the same")
		}
		wantPolicy(t, l, box, 2, "deny", "www.test", "b.test")

		box.PutPolicyDropping(lab.DefaultDeny(lab.Allow("www.test"))).OK()
		wantEnded(t, l, older, later)
		l.Egress.Stop()
		wantOpen(t, l, kept)
		box.Passes(lab.Web, 443)
		box.Dropped(lab.Web2, 443)
	})
}

func TestReplayWindow(t *testing.T) {
	t.Parallel()
	l := started(t)
	replayed, missed, replaced := l.Sandbox("replayed"), l.Sandbox("missed"), l.Sandbox("replaced")
	fastlet := l.Fastlet(lab.Silence)
	fastlet.Create(replayed, lab.DefaultAllow())
	replaced.Activate(lab.DefaultAllow())
	missed.Activate("{}").PutPolicy(lab.DefaultDeny(lab.Allow(lab.Web))).OK()
	stays, goes := openFlows(l, replayed, lab.Other), openFlows(l, missed, lab.Web)

	l.Egress.Kill()
	successor := replaced.Rebuild("successor")
	l.Egress.Start()
	wantOpen(t, l, goes)
	wantClosed(t, successor)

	l.Egress.WaitLog("s-missed", "not replayed")
	wantClosed(t, missed)
	wantEnded(t, l, goes)
	wantOpen(t, l, stays)
	wantNoText(t, l.Ruleset(), "subj_s_missed", "subj_s_replaced")

	missed.Activate("{}")
	wantPolicy(t, l, missed, 2, "deny", lab.Web)
	missed.Passes(lab.Web, 443)
	if l.Metric("egress_nftables_drift_total") > 0 {
		t.Error("the periodic check took our own work for drift")
	}
}

// UDP flows under allow_out carry no generation, so no sweep finds them by that.
func TestSuccessorHearsNothingOfATenantThatLeftWhileWeWereDown(t *testing.T) {
	t.Parallel()
	l := started(t)
	policy := `{"allow_out":["` + lab.Web + `"]}`
	box := l.Sandbox("a").Activate(policy)
	flows := openFlows(l, box, lab.Web)
	l.Egress.Kill()
	successor := box.Rebuild("b")
	sameSocket := successor.ListenUDP(flows.udp.LocalAddr().String())
	l.Egress.Start()
	successor.Activate(policy).Passes(lab.Web, 443)
	if l.World.Push(flows.back, "for the last tenant"); hears(t, sameSocket) {
		t.Error("the successor got a datagram of the last tenant's")
	}
}

func TestLeaseWithNoStoredNameGoesAtTheNextChange(t *testing.T) {
	t.Parallel()
	l := started(t)
	policy := lab.DefaultDeny(lab.Allow("a.test"))
	box := l.Sandbox("a").Activate(policy)
	box.Resolves("a.test", lab.Web)
	l.Egress.Kill()
	noError(t, os.RemoveAll(filepath.Join(l.Egress.StateDir, "leases")))
	l.Egress.Start()
	box.Activate(policy).Passes(lab.Web, 443)
	box.PutPolicy(policy).OK()
	box.Dropped(lab.Web, 443)
}

func TestDamagedRecordsCloseTheirSubjectAlone(t *testing.T) {
	t.Parallel()
	l := started(t)
	whole := l.Sandbox("whole").Activate(lab.DefaultAllow())
	damages := map[string]func(string) string{
		"empty":  func(string) string { return "" },
		"future": func(record string) string { return strings.Replace(record, `"v":1`, `"v":99`, 1) },
		"torn":   func(record string) string { return record[:len(record)/2] },
	}
	var damaged []*lab.Sandbox
	for uid := range damages {
		damaged = append(damaged, l.Sandbox(uid).Activate(lab.DefaultAllow()))
	}
	stays, goes := openFlows(l, whole, lab.Web), openFlows(l, damaged[0], lab.Other)
	l.Egress.Kill()
	for _, box := range damaged {
		putFile(t, recordPath(l, box), damages[box.UID](fileText(t, recordPath(l, box))))
	}
	noError(t, os.MkdirAll(filepath.Join(l.Egress.StateDir, "leases"), 0o700))
	putFile(t, filepath.Join(l.Egress.StateDir, "leases", "whole.json"), "{")

	// The second time round, the stand-in for the record has been stored.
	for range 2 {
		l.Egress.Start()
		whole.Activate(lab.DefaultAllow())
		if s := statusNow(l); !s.Ready || !slices.Equal(s.DegradedPolicies, []string{"empty", "future", "torn"}) {
			t.Errorf("status: %+v", s)
		}
		var closed []probe
		for _, box := range damaged {
			closed = append(closed, tcpTo(box.Activate(lab.DefaultAllow()), lab.Web, 443))
		}
		wantDrop(t, closed...)
		wantOpen(t, l, stays)
		l.Egress.Kill()
	}
	l.Egress.Start()
	wantEnded(t, l, goes)
	damaged[0].PutPolicy(lab.DefaultAllow()).OK()
	damaged[0].Passes(lab.Web, 443)
	damaged[1].RemoveBinding().OK()
	if left := statusNow(l).DegradedPolicies; !slices.Equal(left, []string{damaged[2].UID}) {
		t.Errorf("still degraded: %v", left)
	}
}

func TestFullDisk(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	addNames(l)
	setFull := smallDisk(t, l)
	l.Egress.Start()
	policy := lab.DefaultDeny(lab.Allow("a.test"))
	box, leaving, reused := l.Sandbox("a").Activate(policy), l.Sandbox("leaving").Activate(lab.DefaultAllow()), l.Sandbox("reused").Activate(lab.DefaultAllow())

	setFull(true)
	box.PutPolicy(lab.DefaultAllow()).Want(http.StatusInternalServerError, "no space")
	box.SetBinding(lab.DefaultAllow()).Want(http.StatusInternalServerError)
	l.API.Call(http.MethodDelete, box.PolicyPath(), nil).Want(http.StatusInternalServerError)
	wantPolicy(t, l, box, 1, "deny", "a.test")
	box.Resolves("a.test", lab.Web)
	box.Passes(lab.Web, 443)
	l.ConfigMap.Apply(lab.Rules{lab.DenyAlways: "b.test"}) // an urgent edit does not wait for the disk
	leaving.NXDomain("b.test")

	l.Egress.Kill()
	l.Egress.Start()
	box.Activate(policy).Resolves("a.test", lab.Web)
	leaving.NXDomain("b.test")
	leaving.RemoveBinding().OK()
	setFull(true) // that made some room
	successor := reused.Reset("successor")
	successor.SetBinding("{}") // may fit where its predecessor was
	wantDrop(t, tcpTo(box, lab.Other, 443), tcpTo(leaving, lab.Other, 443), tcpTo(successor, lab.Other, 443))

	setFull(false)
	box.PutPolicy(lab.DefaultAllow()).OK(`"revision":2`)
	box.Passes(lab.Other, 443)
}

func TestRestartAfterStateOrTableIsLost(t *testing.T) {
	t.Parallel()
	l := started(t)
	policy := lab.DefaultDeny(lab.Allow(lab.Web))
	box := l.Sandbox("a").Activate(policy)
	flows := openFlows(l, box, lab.Web)

	l.Egress.Kill()
	l.Nft("delete table inet " + lab.Table)
	if !lab.Lacks("bridge") {
		l.Nft("delete table bridge " + lab.Table)
	}
	sneaked := openFlows(l, box, lab.Other)
	l.Egress.Start()
	box.Activate(policy)
	wantOpen(t, l, flows)
	wantEnded(t, l, sneaked)

	l.Egress.Kill()
	noError(t, os.RemoveAll(l.Egress.StateDir))
	l.Egress.Start()
	wantClosed(t, box)
	box.Activate(policy).Passes(lab.Web, 443)
}

// upstreamRuleset has the shape of what OpenSandbox's egress leaves behind.
const upstreamRuleset = `
table inet opensandbox-fast-sandbox {
	counter spoof { }
	set subj_s_a_allow_v4 { type ipv4_addr; flags interval; elements = { 198.51.100.0/24 } }
	set subj_s_a_dyn_v4 { type ipv4_addr; flags timeout; elements = { 203.0.113.11 timeout 5m } }
	set subj_s_gone_deny_v6 { type ipv6_addr; flags interval; }
	chain mark_s_a { ip daddr @subj_s_a_allow_v4 meta mark set 2; ip daddr @subj_s_a_dyn_v4 meta mark set 2; }
	chain subj_s_a { tcp dport { 25, 465 } drop; }
	chain subj_s_gone { ip6 daddr @subj_s_gone_deny_v6 drop; }
	chain marking { type filter hook prerouting priority 0; ip saddr 172.30.0.4 jump mark_s_a; }
	chain dispatch {
		type filter hook forward priority 0; policy accept;
		ct state established,related accept
		meta mark != 2 drop
		ip saddr 172.30.0.4 jump subj_s_a
		ip saddr 172.30.0.9 jump subj_s_gone
	}
}
table inet opensandbox_gateway_dns {
	chain gw { type nat hook prerouting priority dstnat; ip daddr 172.30.0.1 udp dport 53 redirect to :15353; }
}
table inet opensandbox_gateway_mitm {
	chain gw { type nat hook prerouting priority dstnat; tcp dport 443 redirect to :18081; }
}`

func TestTakesOverFromOpenSandboxsEgress(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	addNames(l)
	box, rebound := l.Sandbox("a"), l.Sandbox("rebound")
	putFile(t, filepath.Join(l.Dir, "upstream.nft"), upstreamRuleset)
	l.Nft("-f", filepath.Join(l.Dir, "upstream.nft"))
	putFile(t, recordPath(l, box), upstreamRecord(box, 7, lab.DefaultDeny(lab.Allow("a.test"), lab.Allow(lab.Other))))
	putFile(t, recordPath(l, rebound), upstreamRecord(rebound.Reset("rebound"), 7, lab.DefaultAllow()))
	download := box.Open("tcp", lab.Other, 8080)
	box.Passes(lab.Web2, 8080)

	l.Egress.Start()
	wantNoText(t, l.Nft("list", "ruleset"), "opensandbox_gateway", "marking", "subj_s_gone", lab.Web2)
	wantText(t, l.Nft("list", "tables"), "table ip fastlet")
	wantClosed(t, box)
	box.Activate(lab.DefaultAllow())
	rebound.Activate("{}")
	wantPolicy(t, l, box, 7, "deny", "a.test", lab.Other)
	wantPolicy(t, l, rebound, 1, "deny")
	box.Resolves("a.test", lab.Web)
	box.Passes(lab.Web, 443)
	box.Dropped(lab.Web2, 8080)
	download.Continues()
}
