package endurance

import (
	"fmt"
	"strings"
	"testing"

	"github.com/miekg/dns"

	"fastlet-egress/verify/lab"
)

// Every policy and overlay below denies these, each in another way. So a packet
// that is judged by a part of one and a part of the next gets through.
const (
	byPolicy    = "198.51.100.20"
	byPolicyTCP = "198.51.100.21"
	deniedPair  = "198.51.100.20/31"
	deniedNet   = "198.51.100.0/24"
	byOverlay   = "203.0.113.77" // every policy allows it

	allowedNet = "203.0.113.64/26"
	leased     = lab.Web2
)

var (
	denied       = []target{{address: byPolicy}, {address: byPolicyTCP, tcp: true}, {address: byOverlay}}
	toWeb        = target{address: lab.Web}
	toLeased     = target{address: leased}
	wideOpen     = lab.DefaultAllow()
	needed       = []lab.Rule{lab.Allow(lab.Web), lab.Allow(allowedNet), lab.Allow("allowed.test")}
	rulePolicies = []string{
		lab.DefaultDeny(needed...),
		lab.DefaultAllow(lab.Deny(deniedPair)),
		lab.DefaultDeny(append(needed, lab.Deny(deniedPair), lab.Allow(deniedNet))...),
		lab.DefaultAllow(lab.Allow("198.51.100.0/28"), lab.Deny(deniedNet)),
		lab.DefaultDeny(append(needed, lab.Deny(deniedNet), lab.Allow("lure.test"))...), // a lease under a deny
		lab.DefaultDeny(append(needed, lab.Allow("lure.test", 443))...),                 // a lease for another port
		lab.DefaultAllow(lab.Deny(byPolicy), lab.Deny(byPolicyTCP, floodPort)),
	}
	listPolicies = []string{
		fmt.Sprintf(`{"allow_out":[%q,%q]}`, lab.Web, allowedNet),
		fmt.Sprintf(`{"deny_out":[%q]}`, deniedPair),
		fmt.Sprintf(`{"allow_out":["203.0.113.0/24",%q],"deny_out":[%q]}`, deniedNet, deniedPair),
	}
	overlays = []lab.Rules{
		{lab.DenyAlways: byOverlay},
		{lab.DenyAlways: allowedNet + "\n" + deniedPair, lab.AllowAlways: deniedNet},
		{lab.DenyAlways: byOverlay, lab.AllowAlways: byPolicyTCP, lab.PortCap: "443"},
		// Too many ranges to be repeated in each subject's own set.
		{lab.DenyAlways: manyRanges(100) + byOverlay + "\n" + deniedPair, lab.AllowAlways: deniedNet + "\n" + allowedNet},
		{lab.DenyAlways: manyRanges(100) + byOverlay},
	}
)

func manyRanges(count int) string {
	var lines strings.Builder
	for i := range count {
		fmt.Fprintf(&lines, "198.19.%d.1\n", i)
	}
	return lines.String()
}

// lookupsOnOneSocket keeps the lookups to one conntrack entry. The lab makes UDP entries last for minutes, and
// each start counts the first new ones in the same list of the quota, so dozens of kills would fill that list.
func lookupsOnOneSocket(t *testing.T, box *lab.Sandbox) (lookUp func(name string)) {
	t.Helper()
	socket, err := box.DialContext(t.Context(), "udp", lab.HostPort(lab.Gateway, 53))
	must(t, err)
	t.Cleanup(func() { socket.Close() })
	client, conn := &dns.Client{Timeout: lab.Patience}, &dns.Conn{Conn: socket}
	return func(name string) {
		t.Helper()
		_, _, err := client.ExchangeWithConn(lab.Query(name, dns.TypeA), conn)
		must(t, err)
	}
}

func TestNoLeakAndNoLoss(t *testing.T) {
	for _, run := range []struct {
		name            string
		policies        []string
		changes         int
		dropEstablished bool
		names           bool
	}{
		{"flows_continue", rulePolicies, counted(1000, 12_000), false, true},
		{"drop_established", rulePolicies, counted(300, 12_000), true, true},
		// Here the allowed datagrams too are judged one by one.
		{"allow_out", listPolicies, counted(100, 1200), false, false},
	} {
		t.Run(run.name, func(t *testing.T) {
			l := lab.New(t)
			l.World.Zone.Add("allowed.test", leased)
			l.World.Zone.Add("lure.test", byPolicy, byPolicyTCP)
			l.Egress.Start()
			box := l.Sandbox("box").Activate(wideOpen)
			addresses, allowed := []string{lab.Web}, []target{toWeb}
			if run.names {
				addresses, allowed = append(addresses, leased), append(allowed, toLeased)
			}
			flood := newFlood(t, l, box, append(allowed, denied...)...)
			flood.checkReachable()

			c := &changer{
				t: t, lab: l, box: box, random: seeded(t), input: wideOpen,
				policies: run.policies, overlays: overlays, dropEstablished: true,
			}
			c.reload() // these end the flows that proved the paths
			c.swap()
			c.dropEstablished = run.dropEstablished
			c.reload()
			if run.names {
				box.Resolves("allowed.test", leased)
				box.AwaitStoredName("allowed.test")
			}

			verifiers := []func(){flood.start(allowed...)}
			for _, address := range addresses {
				verifiers = append(verifiers, stream(t, box.Open("udp", address, lab.UDPPort), 64), stream(t, box.Open("tcp", address, 443), 4096))
			}
			lookUp := lookupsOnOneSocket(t, box)
			c.run(run.changes, true, func() {
				if run.names && c.random.IntN(4) == 0 {
					lookUp([]string{"allowed.test", "lure.test", "lure.test"}[c.random.IntN(3)])
				}
			})
			for _, verify := range verifiers {
				verify()
			}
		})
	}
}
