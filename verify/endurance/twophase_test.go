package endurance

import (
	"fmt"
	"sync"
	"testing"
	"time"

	"fastlet-egress/verify/lab"
)

// Lease sets are shared, so a packet that is still running the old chain during a
// commit can see the new leases. That matters only for certain pairs of policies.
// Random changes seldom produce such a pair, so this test swaps nothing else.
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
			flood.checkReachable()
			c := &changer{t: t, lab: l, box: box, random: seeded(t), policies: pair.policies, dropEstablished: true}
			c.swap()
			box.Resolves("lure.test", byPolicy)

			c.dropEstablished = false
			verify := flood.start()
			for range counted(400, 4800) {
				c.swap()
			}
			verify()
			c.swap()
			box.Passes(byPolicy, 443) // so there was a lease all along
		})
	}
}

// The other way round: the old rules need a lease that the change takes away.
func TestOpenFlowsThatStraddleTheEndOfTheirLease(t *testing.T) {
	byName := lab.DefaultDeny(lab.Allow(lab.Web), lab.Allow("allowed.test"))
	for _, pair := range []struct {
		name     string
		to       target
		policies []string
	}{
		{"to_default_allow", toLeased, []string{wideOpen, byName}},
		{"to_a_port_lease", target{address: leased, tcp: true}, []string{
			lab.DefaultDeny(lab.Allow(lab.Web), lab.Allow("allowed.test", floodPort)), byName,
		}},
		{"judged_at_each_packet", toLeased, []string{
			fmt.Sprintf(`{"deny_out":[%q]}`, deniedNet), fmt.Sprintf(`{"allow_out":[%q,"allowed.test"]}`, lab.Web),
		}},
	} {
		t.Run(pair.name, func(t *testing.T) {
			l := lab.New(t)
			l.World.Zone.AddTTL("allowed.test", 300, leased)
			l.Egress.Start()
			box := l.Sandbox("box").Activate(pair.policies[1])
			box.Resolves("allowed.test", leased)
			flood := newFlood(t, l, box, pair.to)
			flood.checkReachable()
			c := &changer{t: t, lab: l, box: box, random: seeded(t), policies: pair.policies, policy: 1, dropEstablished: true}
			verify := flood.start(pair.to)
			for range counted(100, 2400) {
				c.swap()
			}
			verify()
		})
	}
}

// The lease changes between one port and all, and the deny holds a wider one back for the second transaction.
func TestNewConnectionsThatStraddleAChangeOfLeases(t *testing.T) {
	l := lab.New(t)
	l.World.Zone.AddTTL("allowed.test", 300, leased)
	l.ConfigMap.Publish(lab.Rules{"deny.action": "reject"}) // TCP would hide a dropped SYN
	l.Egress.Start()
	policies := []string{
		lab.DefaultDeny(lab.Deny(leased, 22), lab.Allow("allowed.test", 443)),
		lab.DefaultDeny(lab.Deny(leased, 22), lab.Allow("allowed.test")),
	}
	box := l.Sandbox("box").Activate(policies[0])
	box.Resolves("allowed.test", leased)
	c := &changer{t: t, lab: l, box: box, random: seeded(t), policies: policies}
	for range counted(20, 400) {
		var connecting sync.WaitGroup
		refused := 0
		connecting.Go(func() {
			for range 10 {
				if box.TCP(leased, 443) == lab.Reset {
					refused++
				}
				time.Sleep(time.Millisecond)
			}
		})
		c.swap()
		connecting.Wait()
		// One SYN may be in the chain at the very instant that a narrower lease replaces the wider one.
		if refused > 1 {
			t.Errorf("%d connections that both policies allow were refused during one change", refused)
		}
	}
	box.Passes(leased, 443)
}

// A start writes all shared rules again, and under allow_out each datagram goes through them.
func TestJudgedPacketsThatStraddleARestart(t *testing.T) {
	l := lab.New(t)
	l.Egress.Start()
	input := fmt.Sprintf(`{"allow_out":[%q]}`, lab.Web)
	box := l.Sandbox("box").Activate(input)
	flood := newFlood(t, l, box, toWeb)
	flood.checkReachable()
	c := &changer{t: t, lab: l, box: box, input: input}
	verify := flood.start(toWeb)
	for range counted(30, 600) {
		c.kill()
	}
	verify()
}
