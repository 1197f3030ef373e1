package sidecar

import (
	"encoding/json"
	"maps"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"fastlet-egress/verify/lab"
)

func TestTheWebhookPassesRulesThatDenyIt(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ mode, url, upstream string }{
		"address":          {modeNFT, "http://" + lab.Cluster + ":8080/alerts", lab.Resolver1},
		"IPv6 address":     {modeProxy, "http://[fd00:1::10]:8080/alerts", lab.Resolver1},
		"name":             {modeProxy, "https://hooks.test:8443/alerts", lab.Resolver1},
		"name in dns mode": {modeDNS, "http://hooks.test:8080/alerts", lab.Resolver1},
		// The resolver in resolv.conf is dead, as the pod's lookups never reach it.
		"name known to DNS_UPSTREAM": {modeNFT, "http://hooks.test:8080/alerts", lab.Resolver2},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newSidecar(t)
			s.World.Zone.Add("hooks.test", lab.Cluster)
			if c.upstream != lab.Resolver1 {
				s.World.Resolver.Silence()
			}
			alerts := make(chan map[string]string, 16)
			s.World.Mux.HandleFunc("POST /alerts", func(_ http.ResponseWriter, r *http.Request) {
				var alert map[string]string
				_ = json.NewDecoder(r.Body).Decode(&alert) // a failure shows as a wrong alert
				alerts <- alert
			})
			s.ConfigMap.Publish(lab.Rules{lab.DenyAlways: "hooks.test\n10.0.0.0/8\nfd00::/8\n192.0.2.0/24", lab.PortCap: "443"})
			s.Egress.Start(lab.Settings{"MODE": c.mode, "RULES": onlyGood, "DENY_WEBHOOK": c.url, "DNS_UPSTREAM": c.upstream, "SANDBOX_ID": "sbx-12"})

			s.Pod.Resolves("good.test", lab.Web)
			for _, denied := range []string{"other.test", "hooks.test"} {
				s.Pod.NXDomain(denied)
				s.Eventually("an alert arrives", func() bool { return len(alerts) > 0 })
				got := <-alerts
				_, err := time.Parse("2006-01-02T15:04:05Z", got["timestamp"])
				want := map[string]string{"hostname": denied, "timestamp": got["timestamp"], "source": "opensandbox-egress", "sandboxId": "sbx-12"}
				if err != nil || !maps.Equal(got, want) {
					t.Fatalf("got %v, want %v; %v", got, want, err)
				}
			}
			if c.mode != modeDNS {
				s.Pod.Dropped(lab.Cluster, 8080)
				s.Pod.Dropped(lab.Cluster, 8443)
				s.Pod.Dropped("fd00:1::10", 8080)
			}
		})
	}
}

func TestCommands(t *testing.T) {
	t.Parallel()
	lab.Needs(t, "log")
	s := start(t, lab.DefaultDeny(lab.Allow("good.test"), lab.Allow(lab.Other6)), lab.Settings{"TOKEN": "secret"})
	egress := func(status int, command string, mentions ...string) {
		t.Helper()
		got := s.Pod.Run("env", append([]string{"OPENSANDBOX_EGRESS_TOKEN=secret", "egress"}, strings.Fields(command)...)...)
		if got.Status != status || slices.ContainsFunc(mentions, func(text string) bool { return !strings.Contains(got.String(), text) }) {
			t.Errorf("egress %s: %vwant exit status %d and %q", command, got, status, mentions)
		}
	}
	s.Pod.Get("https://good.test/").OK()
	s.Pod.NXDomain("evil.test")
	s.Pod.Dropped(lab.Web6, 8443)
	s.Pod.Dropped(lab.Web2, 8443)
	flow := s.Pod.Open("tcp", lab.Other6, 443)
	s.Egress.WaitLog("egress denied", lab.Web2)

	egress(0, "check "+s.ConfigMap.Dir)
	egress(0, "explain pod good.test", "egress[0]")
	egress(0, "explain "+lab.PodAddress+" ["+lab.Other6+"]:443", "egress[1]")
	egress(0, "explain pod 127.0.0.1:8080")
	egress(1, "explain pod evil.test", "default")
	egress(2, "explain pod good.test --token wrong", "token")
	egress(0, "events --denied", "evil.test", lab.Web6, lab.Web2)
	egress(0, "subjects pod", "good.test", lab.Web)
	egress(0, "suggest pod", "good.test", lab.Other6)

	s.Pod.ServeEcho(7000)
	egress(0, "quarantine pod")
	flow.Ended()
	s.Egress.Restart()
	s.Pod.Dropped(lab.Other6, 443)
	s.Pod.NXDomain("good.test")
	s.World.Passes(lab.PodAddress, 7000)
	egress(0, "release pod")
	s.Pod.Passes(lab.Other6, 443)
}
