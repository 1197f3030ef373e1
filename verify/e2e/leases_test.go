package e2e

import (
	"fmt"
	"os"
	"path/filepath"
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
	const streamed, datagrams, long, clock, moved = "198.18.0.1", "198.18.0.2", "198.18.0.3", "198.18.0.4", "198.18.0.5"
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
	zone.AddTTL("streamed.test", 0, moved) // or the daemon would refresh the lease for an hour
	stream.Close()
	l.Eventually("the lease ends after its flow", func() bool { return !leased(l, streamed) })
	box.Dropped(moved, 443)
	box.Resolves("streamed.test", moved)
	box.Passes(moved, 443)
}

func TestAnIdlePoolKeepsItsAddressAndNoOther(t *testing.T) {
	t.Parallel()
	const pooled, spare, clock = "198.18.0.1", "198.18.0.2", "198.18.0.3"
	for dialect, policy := range map[string]string{"egress": lab.DefaultDeny(lab.Allow("*.test")), "allow_out": `{"allow_out":["*.test"]}`} {
		t.Run(dialect, func(t *testing.T) {
			t.Parallel()
			l := started(t, lab.Settings{"LEASE_GRACE": "3s"})
			l.World.Zone.AddTTL("db.test", 0, pooled, spare)
			l.World.Zone.AddTTL("clock.test", 0, clock)
			box := l.Sandbox("a").Activate(policy)
			box.Resolves("db.test", pooled, spare)
			box.Passes(pooled, 8080)

			// Two more leases come and go, which takes longer than a renewal would have lasted.
			for range 2 {
				box.Resolves("clock.test", clock)
				l.Eventually("an unused lease ends", func() bool { return !strings.Contains(l.Ruleset(), " . "+clock+" timeout") })
			}
			box.Passes(pooled, 8080)
			if got := box.TCP(spare, 8080); got == lab.Passes {
				t.Error("an address that never carried TCP is still open")
			}
		})
	}
}

func TestAPortRangeOnAName(t *testing.T) {
	t.Parallel()
	l := started(t)
	box := l.Sandbox("a").Activate(`{"egress":[{"action":"allow","target":"a.test","ports":[25,"1024-65535"]}]}`)
	box.Resolves("a.test", lab.Web)
	l.Egress.Kill()
	l.Egress.Start()
	wantPass(t, tcpTo(box, lab.Web, 25), tcpTo(box, lab.Web, 8080), tcpTo(box, lab.Web, 8443))
	wantDrop(t, tcpTo(box, lab.Web, 443), tcpTo(box, lab.Web2, 8080), udpTo(box, lab.Web, lab.UDPPort))

	// A node's backup of its firewall is such a listing.
	listing := l.Ruleset()
	if elements := strings.Count(listing, " . "+lab.Web+" . "); elements != 28 {
		t.Errorf("%d elements, want 28", elements)
	}
	backup := filepath.Join(l.Dir, "backup.nft")
	if err := os.WriteFile(backup, []byte("flush ruleset\n"+listing), 0o600); err != nil {
		t.Fatal(err)
	}
	l.Nft("--check", "--file", backup)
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
	names := quota/perName + 5 // the last name takes the book past the 1,024 by which it may run over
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
