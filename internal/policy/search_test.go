package policy_test

import (
	"testing"

	"fastlet-egress/internal/policy"
)

func TestIncidentalLookups(t *testing.T) {
	const (
		closed = `{"defaultAction":"deny","egress":[{"action":"allow","target":"a.test"},{"action":"allow","target":"store.prod.svc.cluster.local"},
			{"action":"deny","target":"*.10.in-addr.arpa"}]}`
		noCluster = `{"defaultAction":"allow","egress":[{"action":"deny","target":"*.cluster.local"},{"action":"deny","target":"bad.test"}]}`
		noVault   = `{"defaultAction":"allow","egress":[{"action":"deny","target":"vault.ns.svc.cluster.local"},{"action":"deny","target":"*.prod.svc.cluster.local"}]}`
		allowOut  = `{"allow_out":["a.test"]}`
	)
	pod := &policy.Pod{SearchDomains: []policy.Name{"ns.svc.cluster.local", "svc.cluster.local", "cluster.local"}}
	for _, c := range []struct {
		policy             string
		name               policy.Name
		incidental, refuse bool
	}{
		{closed, "a.test.ns.svc.cluster.local", true, false},
		{closed, "a.test.cluster.local", true, false},
		{closed, "store.prod.ns.svc.cluster.local", true, false},
		{closed, "store.prod.svc.cluster.local.cluster.local", true, false},
		{closed, "db.prod.svc.cluster.local", false, false},
		{closed, "bad.test.cluster.local", false, false},
		{closed, "a.test.other.local", false, false},
		{closed, "1.2.0.192.in-addr.arpa", true, false},
		{closed, "1.0.8.b.d.0.1.0.0.2.ip6.arpa", true, false},
		{closed, "1.0.0.10.in-addr.arpa", false, false},
		{noCluster, "a.test.svc.cluster.local", true, false},
		{noCluster, "bad.test.cluster.local", false, false},
		{noVault, "vault.ns.svc.cluster.local", false, false},
		{noVault, "db.prod.svc.cluster.local", false, false},
		{allowOut, "bad.test", false, true},
		{allowOut, "a.test.cluster.local", true, false},
		{allowOut, "bad.test.cluster.local", false, false},
		{allowOut, "1.2.0.192.in-addr.arpa", true, false},
	} {
		rules := policy.Evaluator{Pod: pod, Overlay: new(policy.Overlay), Policy: policy.MustParse(c.policy)}
		lookup := rules.Lookup(c.name)
		if incidental := rules.Incidental(c.name, lookup.Verdict); lookup.Allowed || incidental != c.incidental || lookup.Refuse != c.refuse {
			t.Errorf("%s under %s: %v, incidental %t, refused %t", c.name, c.policy, lookup.Verdict, incidental, lookup.Refuse)
		}
	}
}
