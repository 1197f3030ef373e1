package sidecar

import (
	"encoding/json"
	"maps"
	"net/http"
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
