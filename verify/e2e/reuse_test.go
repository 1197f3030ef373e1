package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"fastlet-egress/verify/lab"
)

// A tenant that takes a slot over before the purge is done lives in a conntrack zone of its own.
func TestATenantInAZoneWorksAsAnyOther(t *testing.T) {
	t.Parallel()
	lab.Needs(t, "zones")
	for name, settings := range map[string]lab.Settings{"proxied": {"MODE": "dns+nft+proxy"}, "node": {"SCOPE": "node"}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l := started(t, settings)
			policy := lab.DefaultDeny(lab.Allow("a.test"))
			box, tenants := l.Sandbox("first").Activate(policy), 0
			l.Eventually("a tenant gets a zone", func() bool {
				for range 3 { // the first purge may be quick, but the next ones are spaced out
					tenants++
					box = box.Reset(fmt.Sprint("tenant", tenants)).Activate(policy)
				}
				return strings.Contains(l.Nft("list", "map", "inet", lab.Table, "zones"), box.IP)
			})
			works := func() {
				box.Resolves("a.test", lab.Web)
				box.Get("https://a.test/").OK()
				box.PassesUDP(lab.Web, lab.UDPPort)
				box.DroppedUDP(lab.Other, lab.UDPPort)
			}
			works()
			box.ServeEcho(7000)
			l.Pod.Passes(box.IP, 7000)

			flow := box.Open("udp", lab.Web, lab.UDPPort)
			l.Egress.Kill()
			l.Egress.Start(settings)
			flow.Continues()
			box.Activate(policy)
			works()

			backup := filepath.Join(l.Dir, "backup.nft")
			noError(t, os.WriteFile(backup, []byte(l.Ruleset()), 0o600))
			l.World.MustRun("nft", "--check", "-f", backup)

			box.RemoveBinding().OK()
			if strings.Contains(l.Ruleset(), "zone_s_") {
				t.Error("the zone's chain has outlived its subject")
			}
		})
	}
}
