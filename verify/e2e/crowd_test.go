package e2e

import (
	"fmt"
	"strings"
	"testing"

	"fastlet-egress/verify/lab"
)

// A very full pod renders its later subjects without sets.
func TestVerdictsAreTheSameInACrowdedPod(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.SlotRange("172.30.0.0/20"))
	l.ConfigMap.Publish(lab.Rules{lab.DenyAlways: lab.Cluster})
	l.Egress.Start()
	box := l.Sandbox("last")
	for i := range 512 {
		other := box.Reset(fmt.Sprint("other", i))
		other.IP, other.Veth = fmt.Sprintf("172.30.%d.%d", 8+i/256, i%256), fmt.Sprint("absent", i)
		other.SetBinding(lab.DefaultDeny()).OK()
	}
	box.Activate(lab.DefaultAllow()).Passes(lab.Web2, 443)
	box.Passes(lab.Other, 443)
	box.Dropped(lab.Cluster, 443)

	box.PutPolicy(lab.DefaultDeny(lab.Deny(lab.Web2), lab.Allow("203.0.113.0/24"))).OK()
	if chain := l.Nft("list", "chain", "inet", lab.Table, "subj_s_last"); strings.Contains(chain, "@subj_s_last") {
		t.Errorf("the subject has sets of its own:\n%s", chain)
	}
	box.Passes(lab.Web, 443)
	box.Dropped(lab.Web2, 443)
	box.Dropped(lab.Other, 443)

	var many []lab.Rule
	for host := 1; host <= 11; host += 2 {
		many = append(many, lab.Deny(fmt.Sprint("203.0.113.", host)))
	}
	box.PutPolicy(lab.DefaultAllow(many...)).OK()
	box.Passes(lab.Web, 443)
	box.Dropped(lab.Web2, 443)
}
