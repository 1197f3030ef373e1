package model

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/miekg/dns"

	"fastlet-egress/verify/lab"
)

// Cases that random runs meet too seldom.

// A sidecar's queries and the workload's go from one address to one resolver, and
// conntrack remembers a source port long after its socket has closed.
//
// It is not parallel: a process that another test forks would hold our ports for a moment.
func TestSidecarAndWorkloadShareSourcePorts(t *testing.T) {
	for _, mode := range []string{"dns", "dns+nft"} {
		l := lab.New(t)
		l.World.Zone.Add("*.test", lab.Web)
		l.Egress.Start(lab.Settings{"PROFILE": "sidecar", "MODE": mode, "RULES": lab.DefaultDeny(lab.Allow("*.allowed.test"))})
		ask := func(from uint16, name string, want int) {
			t.Helper()
			var socket lab.Attempt
			l.Eventually("the daemon has closed its socket", func() bool {
				var err error
				socket, err = l.Pod.Begin(false, from, netip.MustParseAddrPort(lab.Resolver1+":53"))
				return err == nil
			})
			defer socket.Close()
			client := dns.Client{Timeout: lab.Patience}
			if reply, _, err := client.ExchangeWithConn(lab.Query(name, dns.TypeA), &dns.Conn{Conn: socket.Conn}); err != nil || reply.Rcode != want {
				t.Errorf("%s: %s from port %d: %v, %v; want %s", mode, name, from, reply, err, dns.RcodeToString[want])
			}
		}
		daemonUses := func(port int) { l.Pod.Sysctl("net/ipv4/ip_local_port_range", fmt.Sprint(port, port)) }

		l.Eventually("the first health probe has had its port", func() bool { return len(l.World.Resolver.Questions()) > 0 })
		daemonUses(21000)
		ask(20000, "a.allowed.test", dns.RcodeSuccess)
		ask(21000, "denied.test", dns.RcodeNameError)
		daemonUses(20000)
		ask(20001, "b.allowed.test", dns.RcodeSuccess)
		if l.World.Resolver.Asked("denied.test") > 0 {
			t.Errorf("%s: a denied name has reached the resolver", mode)
		}
		if chain := l.Nft("list", "chain", "inet", "opensandbox", "own_flows"); !strings.Contains(chain, "ct original zone set") {
			t.Errorf("%s: listed as %s", mode, chain)
		}
	}
}

func TestSidecarRestartsAfterItsServerWasDenied(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	l.World.Zone.Add("a.test", lab.Web)
	l.Egress.Start(lab.Settings{"PROFILE": "sidecar", "RULES": `{"dns":["` + lab.Resolver2 + `"]}`})
	l.Pod.Resolves("a.test", lab.Web)
	l.ConfigMap.Apply(lab.Rules{lab.DenyAlways: lab.Resolver2})
	l.Egress.Restart()
	if answer := l.Pod.Lookup("a.test"); answer.Rcode != dns.RcodeServerFailure {
		t.Errorf("got %s, want SERVFAIL", answer.Code())
	}
}
