package e2e

import (
	"regexp"
	"testing"

	"fastlet-egress/verify/lab"
)

// These tests pin what OpenSandbox's and fast-sandbox's scripts search for.

func TestLogTextsThatScriptsWaitFor(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	l.ConfigMap.Publish(l.Baseline())
	l.Egress.Start()
	box := l.Sandbox("3B9d-71").Activate(lab.DefaultAllow())
	dispatch := func() string { return l.Nft("list", "chain", "inet", lab.Table, "dispatch") }
	wantText(t, dispatch(), "tcp dport { 1-52, 54-79, 81-442, 444-65535 }")
	wantText(t, l.Nft("list", "set", "inet", lab.Table, "subj_s_3b9d_71_deny_v4"), "10.0.0.0/8", "172.30.0.0/24", "169.254.169.254")
	box.RemoveBinding().OK()

	l.Egress.WaitLog("REMOVE_BINDING complete")
	dir := regexp.QuoteMeta(l.ConfigMap.Dir)
	for _, text := range []string{
		`always-deny rule\(s\) from ` + dir + `/deny\.always`,
		`always-allow rule\(s\) from ` + dir + `/allow\.always`,
		`loaded port floor from ` + dir + `/reachable\.ports\.cap`,
		`deny-first enforced`,
		`subject s-3B9d-71: SET_BINDING applied \(state=denying\) total=\d+ms denyFirstInstall=\d+ms policyCommit=\d+ms`,
		`subject s-3B9d-71: data-plane-ready, policy active applyPolicy=\d+ms`,
		`REMOVE_BINDING complete`,
	} {
		if !regexp.MustCompile(text).MatchString(l.Egress.Log()) {
			t.Errorf("the log has no %s", text)
		}
	}
	wantNoText(t, l.Ruleset(), "subj_")
	l.ConfigMap.Apply(lab.Rules{})
	wantNoText(t, dispatch(), "tcp dport {")
}

func TestListingsThatScriptsRead(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Routed(), lab.SlotRange("10.10.0.0/24"))
	addNames(l)
	l.Egress.Start(lab.Settings{"BLOCK_DOH_443": "true", "DOH_BLOCKLIST": lab.Web2})
	policy := lab.DefaultDeny(lab.Allow("*.test"), lab.Allow(lab.Other))
	b, a := l.Sandbox("b").Activate("{}"), l.Sandbox("a").Activate(policy)
	a.Resolves("a.test", lab.Web)
	a.Passes(lab.Web, 443)
	wantText(t, l.Ruleset(), "10.10.0.5 : jump subj_s_a", "subj_s_a_allow_v4 {", "chain subj_s_b", lab.Other, lab.Web, "doh_block_v4 tcp dport 443 drop")
	l.API.Get(a.PolicyPath()).OK(`"defaultAction":"deny"`)

	const cannotResolve, timedOut = 6, 28
	for url, want := range map[string]int{"http://denied.example/": cannotResolve, "http://" + lab.Cluster + "/": timedOut} {
		limit := map[int]string{cannotResolve: "20", timedOut: "0.3"}[want]
		if result := a.Run("curl", "-s", "--max-time", limit, url); result.Status != want {
			t.Errorf("curl %s: %v, want exit status %d", url, result, want)
		}
	}

	b.RemoveBinding().OK()
	a = a.Reset("a").Activate(lab.DefaultAllow())
	wantNoText(t, l.Ruleset(), "subj_s_b", lab.Other, lab.Web)

	l.Egress.Restart(lab.Settings{"DOH_BLOCKLIST": lab.Unset})
	wantText(t, l.Ruleset(), "tcp dport 443 drop")
	wantNoText(t, l.Ruleset(), "doh_block_v4")
	a.Passes(lab.Web, 80)
	a.Dropped(lab.Web, 443)
}
