package sidecar

import (
	"net/http"
	"strings"
	"testing"

	"github.com/miekg/dns"

	"fastlet-egress/verify/lab"
)

func TestDNSModeGatesNamesOnly(t *testing.T) {
	t.Parallel()
	s := newSidecar(t)
	s.ConfigMap.Publish(lab.Rules{lab.DenyAlways: "evil.test\n" + lab.Other, lab.PortCap: "80"})
	// As OpenSandbox's server starts it.
	s.Egress.Start(lab.Settings{"PROFILE": lab.Unset, "MODE": lab.Unset, "RULES": lab.DefaultDeny(lab.Allow("good.test"), lab.Allow("evil.test"))})
	s.Pod.NXDomain("evil.test")
	s.Pod.NXDomain("other.test")
	for _, f := range families {
		s.resolves(f, "good.test", f.good)
		s.Pod.Passes(f.other, 443)
	}

	s.dropping(http.MethodDelete, []string{"good.test"}).Want(http.StatusNotImplemented)
	s.dropping(http.MethodPatch, []lab.Rule{lab.Deny("good.test")}).Want(http.StatusNotImplemented)
	s.Pod.Resolves("good.test", lab.Web)
	s.call(http.MethodPatch, []lab.Rule{lab.Deny(lab.Web)}).OK(`"enforcementMode":"dns"`, "warnings")
	s.call(http.MethodPut, `{"allow_out":["good.test"]}`).OK()
	s.Pod.Served("evil.test", lab.Web, 443)

	flow := s.Pod.Open("tcp", lab.Other, 443)
	s.Egress.Restart(lab.Settings{"MODE": " NFT + Dns "})
	s.call(http.MethodGet, nil).OK(`"enforcementMode":"dns+nft"`)
	flow.Ended()
	s.Pod.Dropped(lab.Other, 443)
	s.Egress.Restart(lab.Settings{"MODE": modeDNS})
	s.Pod.Passes(lab.Other, 443)
}

func TestProxyMode(t *testing.T) {
	eachFamily(t, func(s sidecar, f family) {
		s.Egress.Start(lab.Settings{"MODE": modeProxy, "RULES": everyName})
		s.Pod.Steered("good.test", f.other, 443, f.good)
		s.Pod.Served("other.test", f.other, 80)
		s.Pod.Rejected("unlisted.example", f.good, 443)
		s.Pod.Dropped(f.good, 853)
		s.Pod.Refused(f.good, lab.BannerPort)
		s.resolves(f, "good.test", f.good)
		ssh := s.Pod.Open("tcp", f.good, lab.BannerPort)
		s.Pod.Rejected("good.test", f.loopback, 15354)

		// The workload reaches the pod's own ports directly, and never through a name.
		s.Pod.Serve(8080, lab.Echo)
		s.Pod.Passes(f.pod, 8080)
		s.World.Zone.Add("self.test", f.pod, f.loopback)
		s.Pod.Rejected("self.test", f.other, 8080)

		good, evil := s.Pod.Session("good.test", f.good, 443), s.Pod.Session("evil.test", f.good, 443)
		s.dropping(http.MethodPatch, []lab.Rule{lab.Deny("evil.test")}).OK(`"droppedEstablished":1`)
		evil.WasReset()
		good.Continues()
		ssh.Continues()

		s.ConfigMap.Apply(lab.Rules{lab.DenyAlways: f.other})
		s.Pod.Rejected("other.test", f.good, 443)
		s.Pod.Dropped(f.other, 443)
		good.Continues()

		s.Egress.Stop()
		good.WasReset()
		s.Pod.Refused(f.good, 443)
	})
}

func TestOtherDialects(t *testing.T) {
	eachFamily(t, func(s sidecar, f family) {
		s.ConfigMap.Publish(lab.Rules{"config.team.json": `{"config":{"network_policy":{"dns":["` + lab.Resolver2 + `"],"egress_ip":["` + f.other + `"]}}}`})
		s.Egress.Start(lab.Settings{"RULES": `{"sandbox_config_id":"team"}`})
		s.resolves(f, "good.test", f.good)
		s.Pod.Dropped(f.good, 443)
		flow := s.Pod.Open("tcp", f.other, 443)
		if s.World.Resolver.Asked("good.test") != 0 || s.World.Resolver2.Asked("good.test") != 1 {
			s.t.Error("the lookup did not go to the tenant's resolver alone")
		}

		s.call(http.MethodPut, `{"allow_out":["good.test"]}`).OK(`"mode":"enforcing"`)
		flow.Ended()
		s.Pod.Served("good.test", f.good, 443)
		s.Pod.Rejected("evil.test", f.good, 443)
		s.call(http.MethodPatch, []lab.Rule{lab.Allow("evil.test")}).Want(http.StatusBadRequest, "replace")
		s.hasPolicy(`{"allow_out":["good.test"]}`)

		s.call(http.MethodPut, `{"deny_out":["other.test"]}`).OK()
		s.Pod.PassesUDP(f.good, lab.UDPPort)
		s.Eventually("the denied name's address is closed", func() bool { return s.Pod.UDP(f.other, lab.UDPPort) == lab.Dropped })
	})
}

func TestNameserverExempt(t *testing.T) {
	t.Parallel()
	s := start(t, onlyGood, lab.Settings{"NAMESERVER_EXEMPT": lab.Resolver2, "DNS_UPSTREAM": lab.Resolver2})
	for _, network := range []string{"udp", "tcp"} {
		got, err := s.Pod.Exchange(network, lab.Resolver2, lab.Query("other.test", dns.TypeA), lab.Patience)
		if err != nil || len(got.Addresses()) != 1 {
			t.Fatalf("the exempt resolver over %s: %v, %v", network, got.Msg, err)
		}
	}
	s.Pod.Dropped(lab.Other, 443)
	s.Pod.Dropped(lab.Resolver2, 443)
	s.Pod.NXDomain("other.test")
	s.Pod.Resolves("good.test", lab.Web)
}

func TestDoHBlockingAndMetrics(t *testing.T) {
	t.Parallel()
	s := start(t, lab.DefaultAllow())
	s.Pod.Refused("127.0.0.1", 18081)
	s.Egress.WaitLog(`"warn"`, "NO TOKEN")

	s.Egress.Restart(lab.Settings{"BLOCK_DOH_443": "true", "DOH_BLOCKLIST": lab.Other + "," + lab.Other6, "METRICS_ADDR": ":18081"})
	for _, f := range families {
		s.Pod.Passes(f.good, 443)
		s.Pod.Passes(f.other, 80)
		s.Pod.Dropped(f.other, 443)
	}
	if got := s.Metric("egress_blocked_packets_total", "doh"); got < 2 && !lab.Lacks("counter") {
		t.Errorf("%v packets count as DoH, want at least 2", got)
	}
}

func TestLogSkip(t *testing.T) {
	t.Parallel()
	s := newSidecar(t)
	s.ConfigMap.Publish(lab.Rules{"log_skip.always": "good.test\nevil.test"})
	s.Egress.Start(lab.Settings{"RULES": lab.DefaultAllow(lab.Deny("evil.test")), "SANDBOX_ID": "sbx-12"})
	s.Pod.Resolves("good.test", lab.Web)
	s.Pod.NXDomain("evil.test")
	s.Pod.Resolves("other.test", lab.Other)
	s.Egress.WaitLog("egress.denied", "evil.test")
	s.Egress.WaitLog("egress.outbound", "other.test", "sbx-12")
	if lines := s.Egress.LogLines("good.test"); len(lines) > 0 {
		t.Errorf("a skipped name was logged: %v", lines)
	}
}

func TestABadSettingIsFatalAndLeavesThePodClosed(t *testing.T) {
	t.Parallel()
	s := newSidecar(t)
	s.Pod.Passes(lab.Web, 443)
	for _, bad := range [][2]string{
		{"MODE", "dns+ntf"}, {"MODE", "nft"}, {"RULES", `{"defaultAction":"alow"}`}, {"RULES", `{"sandbox_config_id":"unknown"}`},
		{"MAX_RULES", "many"}, {"NAMESERVER_EXEMPT", "dns.test"},
	} {
		name, value := bad[0], bad[1]
		s.Egress.Launch(lab.Settings{"MODE": modeNFT}, lab.Settings{name: value})
		if status := s.Egress.Wait(); status == 0 || !strings.Contains(s.Egress.Log(), "OPENSANDBOX_EGRESS_"+name) {
			t.Errorf("%s=%s: exit status %d\n%s", name, value, status, s.Egress.Log())
		}
		s.Pod.DroppedUDP(lab.Web, lab.UDPPort)
		s.Pod.MustRun("egress", "cleanup")
		delete(s.Egress.Settings, name)
	}
}

// Docker gives a container no IPv6, no rules folder, and a resolver on loopback behind a DNAT rule.
func TestInADockerContainer(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.LateBridge())
	l.World.Zone.Add("good.test", lab.Web)
	l.Pod.Sysctl("net/ipv6/conf/all/disable_ipv6", "1")
	l.Nft(`add table ip docker; add chain ip docker out { type nat hook output priority -100; };
		add rule ip docker out ip daddr 127.0.0.11 udp dport 53 dnat to 127.0.0.11:5353`)
	embedded := &dns.Server{
		PacketConn: l.Pod.ListenUDP("127.0.0.11:5353"),
		Handler:    dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) { _ = w.WriteMsg(l.World.Zone.Answer(query)) }),
	}
	go func() { _ = embedded.ActivateAndServe() }() // ends with its socket
	l.World.Zone.Add("other.test", lab.Other)

	l.Egress.Start(lab.Settings{"PROFILE": lab.Unset, "RULES": onlyGood, "DNS_UPSTREAM": "127.0.0.11", "RULES_DIR": l.Dir + "/absent"})
	for name, want := range map[string]string{"good.test": "NOERROR", "other.test": "NXDOMAIN"} {
		if got, err := l.Pod.Exchange("udp", "127.0.0.11", lab.Query(name, dns.TypeA), lab.Patience); err != nil || got.Code() != want {
			t.Fatalf("%s: %v, %v; want %s", name, got.Msg, err, want)
		}
	}
	l.Pod.Passes(lab.Web, 443)
	l.Pod.Dropped(lab.Other, 443)
}
