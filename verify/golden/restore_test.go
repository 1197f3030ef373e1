package golden

import (
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"fastlet-egress/verify/lab"
)

const everyFeature = "arp,bridge,connlimit,counter,fib,limit,log,mangle,numgen,objref,reject,socket,zones"

// variants change the settings so that, between them, they use every kind of rule.
var variants = map[string]lab.Settings{
	"default":         {},
	"odd quota":       {"MAX_FLOWS": "1000", "DOH_BLOCKLIST": lab.Unset, "POD_PORTS": "9000-9010"},
	"node":            {"SCOPE": "node", "SLOT_INTERFACE": "fsb*"},
	"chained":         {"UPSTREAM_PROXY": "http://198.51.100.200:3128", "MITMPROXY_EXTRA_PORTS": "81,8443"},
	"names only":      {"MODE": "dns"},
	"fallbacks":       {"DISABLE_KERNEL_FEATURES": "bridge,connlimit,fib,mangle,objref,zones"},
	"node, fallbacks": {"DISABLE_KERNEL_FEATURES": "bridge,numgen,reject,socket", "SCOPE": "node"},
	"nothing":         {"DISABLE_KERNEL_FEATURES": everyFeature},
}

// A node's administrator backs its firewall up with "nft list ruleset", and restores it with "nft -f".
func TestNftReadsItsOwnListingBack(t *testing.T) {
	for profile, start := range profiles {
		for variant, settings := range variants {
			t.Run(profile+", "+variant, func(t *testing.T) {
				t.Parallel()
				l, workload := start(t, settings)
				l.ConfigMap.Apply(withEveryKindOfRule(operatorRules))
				fillDynamicSets(workload)

				backup := filepath.Join(l.Dir, "backup.nft")
				listing := l.Nft("list", "ruleset")
				if err := os.WriteFile(backup, []byte(listing), 0o600); err != nil {
					t.Fatal(err)
				}
				l.World.MustRun("nft", "-f", backup) // a namespace with no rules, and none of the pod's devices
				restored := l.World.MustRun("nft", "list", "ruleset")
				if got, want := strings.Count(normalise(restored), "\n"), strings.Count(normalise(listing), "\n"); got != want {
					t.Errorf("the restored ruleset has %d lines, the original %d", got, want)
				}
			})
		}
	}
}

func withEveryKindOfRule(rules lab.Rules) lab.Rules {
	rules = maps.Clone(rules)
	rules["deny.action"] = "reject"
	rules[lab.AllowAlways] += "always.test\n"
	rules["deny.always.feed"] = "203.0.113.200\n198.19.0.0/24\n2001:db8:2::1\n"
	return rules
}

// fillDynamicSets sends what the rules note in sets. Most of it is refused.
func fillDynamicSets(host *lab.Host) {
	takeLeases(host)
	host.TCP(lab.Cluster, 443)
	host.UDP(lab.Cluster, lab.UDPPort)
	host.Run("ping", "-c1", "-W1", "-s3000", lab.Web)
}
