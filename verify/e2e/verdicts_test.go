package e2e

import (
	"bytes"
	"slices"
	"testing"
	"time"

	"github.com/miekg/dns"

	"fastlet-egress/verify/lab"
)

// TestVerdictTable follows the table of docs/policies.md. Row 1 and siblings are in isolation_test.go.
func TestVerdictTable(t *testing.T) {
	t.Parallel()
	lab.EachLayout(t, func(t *testing.T, l *lab.Lab) {
		addNames(l)
		l.Pod.ServeEcho(5758)
		l.Pod.ServeEcho(7000)
		l.Egress.Capabilities = lab.NetAdminOnly
		l.Egress.Start(lab.Settings{"POD_PORTS": "7000", "BLOCK_DOH_443": "true", "DOH_BLOCKLIST": "198.18.0.8/31"})
		box := l.Sandbox("a")
		wantDrop(t, bothTo(box, lab.Web)...) // before any binding has named the slot range
		box.Activate(lab.DefaultAllow())

		port53Row(t, l, box)
		podRow(t, l, box)
		inactiveRow(t, l)
		operatorRows(t, l, box)
		policyRows(t, l, box)
	})
}

func port53Row(t *testing.T, l *lab.Lab, box *lab.Sandbox) {
	box.PutPolicy(lab.DefaultAllow(lab.Deny("b.test"), lab.Deny(lab.Other), lab.Deny("", 53))).OK()
	for _, server := range []string{lab.Gateway, lab.PodAddress, lab.Resolver2, lab.Cluster, lab.Other} {
		for _, network := range []string{"udp", "tcp"} {
			for name, want := range map[string]string{"a.test": "NOERROR", "b.test": "NXDOMAIN"} {
				answer, err := box.Exchange(network, server, lab.Query(name, dns.TypeA), lab.Patience)
				if err != nil || answer.Code() != want {
					t.Fatalf("%s from %s over %s: %v %v, want %s", name, server, network, answer, err, want)
				}
			}
		}
	}
	if asked := l.World.Resolver2.Questions(); len(asked) > 0 {
		t.Errorf("queries went past the DNS server: %v", asked)
	}
	box.PutPolicy(lab.DefaultAllow()).OK()
}

func podRow(t *testing.T, l *lab.Lab, box *lab.Sandbox) {
	l.Pod.Passes(lab.Gateway, 5758)
	var closed []probe
	for _, pod := range []string{lab.Gateway, lab.PodAddress} {
		wantPass(t, tcpTo(box, pod, 7000), udpTo(box, pod, 7000))
		for _, port := range []int{5758, 9, 15353, 18080, 18081} {
			closed = append(closed, tcpTo(box, pod, port), udpTo(box, pod, port))
		}
	}
	// The DNS port takes redirected flows only, from the outside too.
	wantDrop(t, append(closed, probe{l.World.Host, false, lab.PodAddress, 15353})...)
	l.World.Passes(lab.PodAddress, 5758)
	if !box.Pings(lab.Gateway) || !box.Pings(lab.Web) {
		t.Error("an active sandbox cannot ping its gateway and the World")
	}
}

func inactiveRow(t *testing.T, l *lab.Lab) {
	unknown, denying := l.Sandbox("unknown"), l.Sandbox("denying")
	denying.SetBinding(lab.DefaultAllow()).OK()
	denying.Hook(lab.RuntimeReady).OK()
	l.ConfigMap.Apply(lab.Rules{lab.AllowAlways: "a.test\n" + lab.Other})
	var closed []probe
	for _, box := range []*lab.Sandbox{unknown, denying} {
		box.NXDomain("a.test")
		closed = slices.Concat(closed, bothTo(box, lab.Other), []probe{tcpTo(box, lab.Gateway, 7000), tcpTo(box, lab.Gateway, 18081)})
		box.ServeEcho(8000)
		l.Pod.Passes(box.IP, 8000)
		l.Pod.PassesUDP(box.IP, 8000)
	}
	wantDrop(t, closed...)
}

func operatorRows(t *testing.T, l *lab.Lab, box *lab.Sandbox) {
	const doh, both, always = "198.18.0.9", "198.18.1.1", "198.18.2.1"
	forbidden := slices.Concat(bothTo(box, both), bothTo(box, lab.LinkLocal), []probe{tcpTo(box, lab.Web, 25), tcpTo(box, always, 8443)})
	wantPass(t, forbidden...)
	l.Pod.Passes(doh, 443)
	l.Pod.Passes(always, 853)

	l.ConfigMap.Apply(lab.Rules{
		lab.DenyAlways:  "198.18.1.0/24\n169.254.0.0/16",
		lab.AllowAlways: "a.test\n198.18.0.0/16",
		lab.PortCap:     "80\n443\n853\n8000-8100",
	})
	wantPass(t, tcpTo(box, doh, 80), tcpTo(box, lab.Web, 8080), udpTo(box, lab.Web, lab.UDPPort)) // the cap is for TCP
	wantDrop(t, append(forbidden, tcpTo(box, always, 853), udpTo(box, always, 853), tcpTo(box, doh, 443))...)

	box.PutPolicy(lab.DefaultDeny(lab.Deny("a.test"), lab.Deny("0.0.0.0/0"), lab.Deny("", 443))).OK()
	wantDrop(t, bothTo(box, lab.Web)...)
	box.Resolves("a.test", lab.Web)
	wantPass(t, slices.Concat(bothTo(box, always), bothTo(box, lab.Web))...)
	l.ConfigMap.Apply(lab.Rules{})
}

func policyRows(t *testing.T, l *lab.Lab, box *lab.Sandbox) {
	l.World.Zone.Add("shadowed.test", "198.18.9.1")
	l.World.Zone.Add("ported.test", "198.18.200.1")
	box.PutPolicy(lab.DefaultDeny(
		lab.Allow("198.18.1.0/24"), lab.Allow("198.18.2.1", 80), lab.Deny("198.18.0.0/17"), lab.Allow("198.18.3.0/24"),
		lab.Allow("198.51.100.0/24"), lab.Deny(lab.Other),
		lab.Allow("198.19.0.1", 443), lab.Allow("", 8443), lab.Deny("198.18.1.0/24", 8080), lab.Deny("", 25),
		lab.Allow("a.test"), lab.Allow("shadowed.test"), lab.Allow("ported.test", 443),
	)).OK("warnings")
	wantDrop(t, bothTo(box, lab.Web)...)
	for _, name := range []string{"a.test", "shadowed.test", "ported.test"} {
		box.Lookup(name)
	}
	wantPass(t, slices.Concat(bothTo(box, "198.18.1.1"), bothTo(box, "198.51.100.21"), bothTo(box, lab.Web), []probe{
		tcpTo(box, "198.18.2.1", 80), tcpTo(box, "198.19.0.1", 443), tcpTo(box, lab.Web2, 8443), tcpTo(box, "198.18.200.1", 443),
	})...)
	wantDrop(t,
		tcpTo(box, "198.18.1.1", 8080), tcpTo(box, lab.Web, 25), // row 8 beats holes and leases
		tcpTo(box, "198.18.2.1", 443), udpTo(box, "198.18.2.1", lab.UDPPort), // a hole is as narrow as its ports
		tcpTo(box, "198.18.3.1", 443),                                  // an allow behind a deny
		tcpTo(box, lab.Other, 443), udpTo(box, lab.Other, lab.UDPPort), // a narrower deny behind an allow
		tcpTo(box, "198.18.9.1", 443), tcpTo(box, "198.18.9.1", 8443), // row 9 beats leases and port allows
		tcpTo(box, "198.19.0.1", 80), udpTo(box, "198.19.0.1", 443), // ports are TCP's
		tcpTo(box, "198.18.200.1", 80), udpTo(box, "198.18.200.1", 443),
		tcpTo(box, lab.Web2, 443), udpTo(box, lab.Web2, lab.UDPPort),
	)
}

func TestPacketsAreJudgedWholeAndAsAddressed(t *testing.T) {
	t.Parallel()
	lab.EachLayout(t, func(t *testing.T, l *lab.Lab) {
		const allowedService, deniedService = "10.96.0.20", "10.96.0.21"
		l.Nft("add table ip services; add chain ip services dnat_all { type nat hook prerouting priority -100; };" +
			"add rule ip services dnat_all ip daddr " + allowedService + " dnat to " + lab.Other + ";" +
			"add rule ip services dnat_all ip daddr " + deniedService + " dnat to " + lab.Web + ";" +
			"add rule ip services dnat_all udp dport 53 dnat to " + lab.Resolver2)
		addNames(l)
		l.Egress.Start()
		box := l.Sandbox("a").Activate(lab.DefaultDeny(lab.Allow(allowedService), lab.Allow(lab.Web), lab.Deny(lab.Other)))
		wantPass(t, bothTo(box, allowedService)...)
		wantDrop(t, bothTo(box, deniedService)...)
		box.NXDomain("a.test")

		large := bytes.Repeat([]byte("fragments "), 400)
		flow := box.Open("udp", lab.Web, lab.UDPPort)
		reply := make([]byte, 2*len(large))
		l.Eventually("a fragmented datagram is echoed", func() bool {
			_, err := flow.Write(large)
			noError(t, err)
			noError(t, flow.SetReadDeadline(time.Now().Add(lab.Silence)))
			size, _ := flow.Read(reply) // the first try may be spent on path MTU discovery
			return size == len(large)
		})
		sendUDP(t, box.Host, lab.HostPort(lab.Web, 853), string(large))
		sendUDP(t, box.Host, lab.HostPort(lab.Web2, lab.UDPPort), string(large))
		flow.Continues()
		arrived := slices.Concat(l.World.Datagrams(lab.Web), l.World.Datagrams(lab.Web2))
		if slices.ContainsFunc(arrived, func(a lab.Arrival) bool { return a.To.String() != lab.HostPort(lab.Web, lab.UDPPort) }) {
			t.Errorf("fragments got out: %v", arrived)
		}

		// An ICMP error about an allowed flow comes back.
		l.Eventually("a closed UDP port is reported", func() bool { return box.UDP(lab.Web, 9) == lab.Reset })
	})
}

func TestNoNewFlowReachesASlotFromOutside(t *testing.T) {
	t.Parallel()
	lab.EachLayout(t, func(t *testing.T, l *lab.Lab) {
		bound, unknown := l.Sandbox("a"), l.Sandbox("unknown")
		l.World.MustRun("ip", "route", "replace", "172.30.0.0/24", "via", lab.PodAddress)
		var inbound []probe
		for _, box := range []*lab.Sandbox{bound, unknown} {
			box.ServeEcho(8000)
			inbound = append(inbound, probe{l.World.Host, false, box.IP, 8000}, probe{l.World.Host, true, box.IP, 8000})
		}
		wantPass(t, inbound...)
		l.Egress.Start()
		bound.Activate(lab.DefaultAllow())
		wantDrop(t, inbound...)
	})
}

func TestFlowsOlderThanTheRulesAreJudged(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	addNames(l)
	box := l.Sandbox("a")
	old := openFlows(l, box, lab.Web)
	socket, err := box.DialContext(t.Context(), "udp", lab.HostPort(lab.Resolver2, 53))
	noError(t, err)
	defer socket.Close()
	client, conn := dns.Client{Timeout: lab.Patience}, &dns.Conn{Conn: socket}
	_, _, err = client.ExchangeWithConn(lab.Query("a.test", dns.TypeA), conn)
	noError(t, err)

	l.Egress.Start()
	box.Activate(lab.DefaultAllow(lab.Deny("b.test"), lab.Deny(lab.Web)))
	wantEnded(t, l, old)
	client.Timeout = lab.Silence
	if answer, _, err := client.ExchangeWithConn(lab.Query("b.test", dns.TypeA), conn); l.World.Resolver2.Asked("b.test") > 0 {
		t.Errorf("an old flow to port 53 went past the DNS server: %v %v", answer, err)
	}
}
