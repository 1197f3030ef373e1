package e2e

import (
	"errors"
	"net"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/miekg/dns"
	"github.com/vishvananda/netlink"

	"fastlet-egress/verify/lab"
)

// service is an address that the pod translates to lab.Web, as kube-proxy would.
const service = "10.96.0.21"

func addService(l *lab.Lab) {
	l.Nft("add table ip services; add chain ip services dnat_all { type nat hook prerouting priority -100; };" +
		"add rule ip services dnat_all ip daddr " + service + " meta l4proto { tcp, udp } dnat to " + lab.Web + ":443")
}

// canMangle is false in a user namespace on newer kernels. A translated connection then gets an ICMP error.
func canMangle(l *lab.Lab) bool { return l.Metric("egress_kernel_feature", `feature="mangle"`) == 1 }

func wantReset(t *testing.T, l *lab.Lab, box *lab.Sandbox, address string, port int) {
	t.Helper()
	_, err := box.DialWith(t.Context(), &net.Dialer{Timeout: lab.Patience}, "tcp", lab.HostPort(address, port))
	if !errors.Is(err, syscall.ECONNREFUSED) && (canMangle(l) || !errors.Is(err, syscall.EHOSTUNREACH)) {
		t.Errorf("%s to %s:%d: %v, want a reset", box.UID, address, port, err)
	}
}

func TestDenyActionReject(t *testing.T) {
	t.Parallel()
	lab.Needs(t, "reject")
	lab.EachLayout(t, func(t *testing.T, l *lab.Lab) {
		addService(l)
		l.Pod.Sysctl("net/ipv4/icmp_ratemask", "0")
		rules := lab.Rules{lab.DenyAlways: "10.96.0.0/24", lab.PortCap: "443\n853", "deny.action": "reject"}
		l.ConfigMap.Publish(rules)
		l.Egress.Start(lab.Settings{"BLOCK_DOH_443": "true", "DOH_BLOCKLIST": lab.Web2})
		plain, proxied := l.Sandbox("plain").Activate(lab.DefaultDeny(lab.Allow(lab.Web))), l.Sandbox("proxied").Activate(`{"allow_out":["a.test"]}`)
		starting := l.Sandbox("starting")
		starting.SetBinding(lab.DefaultAllow()).OK()

		wantPass(t, bothTo(plain, lab.Web)...)
		wantReset(t, l, plain, lab.Other, 443)
		wantReset(t, l, plain, lab.Gateway, 5758)
		for _, box := range []*lab.Sandbox{plain, proxied} {
			wantReset(t, l, box, service, 443)
			wantReset(t, l, box, lab.Web, 22)
			wantReset(t, l, box, lab.Web, 853)
			wantReset(t, l, box, lab.Web2, 443)
			l.Eventually("UDP gets an ICMP error", func() bool { return box.UDP(lab.Cluster, lab.UDPPort) == lab.Reset })
		}
		wantDrop(t, bothTo(starting, lab.Web)...) // its retries are to succeed
		wantDrop(t, probe{l.World.Host, false, lab.PodAddress, 15354})
		if l.Metric("egress_blocked_packets_total", `reason="deny_always"`) < 4 {
			t.Error("rejected packets are not counted")
		}

		rules["deny.action"] = "drop"
		l.ConfigMap.Apply(rules)
		wantDrop(t, append(bothTo(plain, lab.Other), tcpTo(proxied, lab.Cluster, 443))...)
	})
}

func TestRefusalsAreLimitedForEachSandbox(t *testing.T) {
	t.Parallel()
	lab.Needs(t, "reject")
	l := lab.New(t)
	l.ConfigMap.Publish(lab.Rules{"deny.action": "reject"})
	l.Pod.Sysctl("net/ipv4/icmp_ratemask", "0") // only our own limit is left
	l.Egress.Start()
	noisy, quiet := l.Sandbox("noisy").Activate(lab.DefaultDeny()), l.Sandbox("quiet").Activate(lab.DefaultDeny())
	noisy.Refused(lab.Web, 443)
	noisy.MustRun("nft", "add table ip t; add counter ip t errors; add chain ip t c { type filter hook prerouting priority 0; }; add rule ip t c ip protocol icmp counter name errors")
	const sent = 5000
	began := time.Now()
	sendPackets(t, l, noisy, sent, func(int) forgedIPv4 { return forgedIPv4{from: noisy.IP, to: lab.Web, payload: udpDatagram(9, 9)} })
	allowed := 500 + int(100*time.Since(began).Seconds()) + 1
	_, count, _ := strings.Cut(noisy.MustRun("nft", "list", "counter", "ip", "t", "errors"), "packets ")
	if answered, _ := strconv.Atoi(strings.Fields(count)[0]); answered < 400 || answered > allowed {
		t.Errorf("%d of %d packets were answered, want 400 to %d", answered, sent, allowed)
	}
	quiet.Refused(lab.Web, 443)
}

func TestWithoutTheRejectFeatureADenialIsADrop(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	l.ConfigMap.Publish(lab.Rules{"deny.action": "reject"})
	l.Egress.Start(lab.Settings{"DISABLE_KERNEL_FEATURES": "reject"})
	box := l.Sandbox("a").Activate(lab.DefaultDeny(lab.Allow(lab.Web)))
	wantPass(t, bothTo(box, lab.Web)...)
	wantDrop(t, bothTo(box, lab.Other)...)
}

// A guest that is resumed in another pod still has its sockets, of which that pod knows nothing.
func TestAConnectionWithNoFlowIsReset(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ disabled, tcpLoose string }{
		"default": {"", "1"}, "no reject": {"reject", "1"}, "strict conntrack": {"", "0"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			if c.tcpLoose == "0" {
				lab.Needs(t, "reject")
			}
			eachBridge(t, func(t *testing.T, l *lab.Lab) {
				addNames(l)
				l.Egress.Start(lab.Settings{"DISABLE_KERNEL_FEATURES": c.disabled})
				l.Pod.Sysctl("net/netfilter/nf_conntrack_tcp_loose", c.tcpLoose)
				plain, proxied := l.Sandbox("plain").Activate(lab.DefaultAllow()), l.Sandbox("proxied").Activate(`{"allow_out":["a.test"]}`)
				sessions := []*lab.Session{plain.Session("a.test", lab.Web, 80), proxied.Session("a.test", lab.Web, 80)}
				served := len(l.World.Requests())
				time.Sleep(lab.Silence) // for the delayed acknowledgements
				noError(t, l.Pod.Do(func() error { return netlink.ConntrackTableFlush(netlink.ConntrackTable) }))
				for _, session := range sessions {
					session.WasReset()
				}
				if len(l.World.Requests()) != served {
					t.Error("a request in mid-stream got out")
				}
				plain.Passes(lab.Web, 443)
			})
		})
	}
}

func TestADropEventShowsTheAddressThatWasDialled(t *testing.T) {
	t.Parallel()
	lab.Needs(t, "log")
	l := lab.New(t)
	addService(l)
	l.Egress.Start(lab.Settings{"SCOPE": "node"})
	box := l.Sandbox("a").Activate(lab.DefaultDeny())
	wantDrop(t, tcpTo(box, service, 8080), udpTo(box, service, 8081))
	l.Eventually("the events show the service", func() bool {
		events := l.Pod.MustRun("egress", "events", "--json")
		return strings.Contains(events, service+":8080") && strings.Contains(events, service+":8081")
	})
}

// NodeLocal DNSCache exempts the queries to its address from conntrack, and so from NAT.
func TestUntrackedQueriesAreAnsweredOnANode(t *testing.T) {
	t.Parallel()
	lab.Needs(t, "zones")
	eachBridge(t, func(t *testing.T, l *lab.Lab) {
		addNames(l)
		l.Pod.MustRun("ip", "address", "add", lab.LinkLocal+"/32", "dev", "lo")
		l.Nft("add table ip cache; add chain ip cache in { type filter hook prerouting priority raw; }; add chain ip cache out { type filter hook output priority raw; };" +
			"add rule ip cache in ip daddr " + lab.LinkLocal + " th dport 53 notrack; add rule ip cache out ip saddr " + lab.LinkLocal + " th sport 53 notrack")
		l.Egress.Start(lab.Settings{"SCOPE": "node"})
		box := l.Sandbox("a").Activate(lab.DefaultDeny(lab.Allow("a.test")))
		for _, network := range []string{"udp", "tcp"} {
			for name, want := range map[string]string{"a.test": "NOERROR", "b.test": "NXDOMAIN"} {
				if got, err := box.Exchange(network, lab.LinkLocal, lab.Query(name, dns.TypeA), lab.Patience); err != nil || got.Code() != want {
					t.Fatalf("%s over %s: %v, %v; want %s", name, network, got.Msg, err, want)
				}
			}
		}
		box.Passes(lab.Web, 443)
	})
}
