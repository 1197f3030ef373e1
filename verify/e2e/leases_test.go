package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/miekg/dns"

	"fastlet-egress/verify/lab"
)

func leased(l *lab.Lab, address string) bool {
	return strings.Contains(l.Nft("list", "set", "inet", lab.Table, "leases_v4"), " . "+address+" ")
}

func TestLeasesExpireUnlessTCPUsesThem(t *testing.T) {
	t.Parallel()
	const streamed, datagrams, long, clock = "198.18.0.1", "198.18.0.2", "198.18.0.3", "198.18.0.4"
	l := started(t, lab.Settings{"LEASE_GRACE": "3s"})
	zone := l.World.Zone
	zone.AddTTL("streamed.test", 0, streamed)
	zone.AddTTL("datagrams.test", 0, datagrams)
	zone.AddTTL("long.test", 300, long)
	zone.AddTTL("short.test", 0, long)
	zone.Set("alias.test", "alias.test. 0 CNAME target.example.")
	zone.AddTTL("target.example", 0, clock)
	box := l.Sandbox("a").Activate(lab.DefaultDeny(lab.Allow("*.test")))

	box.Resolves("streamed.test", streamed)
	stream := box.Open("tcp", streamed, 443)
	box.Resolves("datagrams.test", datagrams)
	udp := box.Open("udp", datagrams, lab.UDPPort)
	box.Resolves("long.test", long)
	box.Resolves("short.test", long)
	box.Resolves("alias.test", clock) // the last to be granted
	l.Eventually("the idle lease ends", func() bool { udp.Continues(); return !leased(l, clock) })

	wantPass(t, tcpTo(box, streamed, 443), tcpTo(box, long, 443))
	wantDrop(t, tcpTo(box, clock, 443), udpTo(box, datagrams, lab.UDPPort))
	box.NXDomain("target.example")

	// Expiry cuts no flow, nor does a change that still allows the name.
	box.PutPolicyDropping(lab.DefaultDeny(lab.Allow("*.test"))).OK()
	udp.Continues()
	stream.Continues()
	stream.Close()
	l.Eventually("the lease ends after its flow", func() bool { return !leased(l, streamed) })
	box.Resolves("streamed.test", streamed)
	box.Passes(streamed, 443)
}

func TestTheStalestIdleLeaseMakesWay(t *testing.T) {
	t.Parallel()
	const quota, perName = 8192, 250
	l := started(t)
	address := func(name, i int) string { return fmt.Sprintf("198.18.%d.%d", name, i+1) }
	policy := lab.DefaultDeny(lab.Allow("*.test"))
	greedy, quiet := l.Sandbox("greedy").Activate(policy), l.Sandbox("quiet").Activate(policy)
	quiet.Resolves("a.test", lab.Web)
	greedy.Resolves("b.test", lab.Web2)
	names := quota/perName + 4
	for name := range names {
		addresses := make([]string, perName)
		for i := range addresses {
			addresses[i] = address(name, i)
		}
		l.World.Zone.Add(fmt.Sprint(name, ".test"), addresses...)
		if answer := greedy.Ask("tcp", lab.Query(fmt.Sprint(name, ".test"), dns.TypeA)); len(answer.Answer) != perName {
			t.Fatalf("name %d: %s with %d records", name, answer.Code(), len(answer.Answer))
		}
		if name == quota/perName-1 {
			greedy.Passes(address(0, 0), 443)
			greedy.Resolves("b.test", lab.Web2)
		}
	}
	wantPass(t, tcpTo(greedy, address(names-1, 0), 443), tcpTo(greedy, lab.Web2, 443), tcpTo(quiet, lab.Web, 443))
	greedy.Dropped(address(0, 1), 443)
	if held := l.Metric("egress_leases"); held < quota || held > quota+300 || l.Metric("egress_lease_evictions_total", `kind="lease"`) == 0 {
		t.Errorf("%v leases are held, want about %d and the rest counted", held, quota)
	}
	greedy.RemoveBinding().OK()
	wantNoText(t, l.Ruleset(), "198.18.")
}
