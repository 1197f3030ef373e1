package endurance

import (
	"testing"

	"fastlet-egress/verify/lab"
)

// A packet that is on its way during a commit goes on under the old rules, but
// finds the new leases. Random changes seldom bring the pairs of
// policies for which that matters, so here are those alone.
func TestPacketsThatStraddleAChangeOfLeases(t *testing.T) {
	for _, pair := range []struct {
		name     string
		to       target
		policies []string
	}{
		{"wider_lease_under_a_deny", target{address: byPolicy}, []string{
			lab.DefaultDeny(lab.Allow(lab.Web), lab.Allow("lure.test", 443)),
			lab.DefaultDeny(lab.Allow(lab.Web), lab.Deny(byPolicy), lab.Allow("lure.test")),
		}},
		{"wider_lease_under_a_port_deny", target{address: byPolicy, tcp: true}, []string{
			lab.DefaultDeny(lab.Allow(lab.Web), lab.Allow("lure.test", 443)),
			lab.DefaultDeny(lab.Allow(lab.Web), lab.Deny(byPolicy, floodPort), lab.Allow("lure.test")),
		}},
	} {
		t.Run(pair.name, func(t *testing.T) {
			l := lab.New(t)
			l.World.Zone.AddTTL("lure.test", 300, byPolicy)
			l.Egress.Start()
			box := l.Sandbox("box").Activate(wideOpen)
			flood := newFlood(t, l, box, pair.to)
			flood.provesItsPaths()
			c := &changer{t: t, lab: l, box: box, random: seeded(t), policies: pair.policies, dropEstablished: true}
			c.swap()
			box.Resolves("lure.test", byPolicy)

			c.dropEstablished = false
			verify := flood.start()
			for range scaled(400) {
				c.swap()
			}
			verify()
			c.swap()
			box.Passes(byPolicy, 443) // so there was a lease all along
		})
	}
}
