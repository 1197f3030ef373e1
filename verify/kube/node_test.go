package kube_test

import (
	"net/http"
	"strings"
	"testing"

	"fastlet-egress/verify/lab"
)

// addNeighbour gives the node another workload, which is no sandbox: behind a
// routed veth, or on a bridge of the cluster's own.
func addNeighbour(l *lab.Lab, name, gateway, address string, bridged bool) *lab.Host {
	slot := l.Sandbox(name)
	ip := func(host *lab.Host, command string) { host.MustRun("ip", strings.Fields(command)...) }
	ip(l.Pod, "link set "+slot.Veth+" nomaster")
	device := slot.Veth
	if bridged {
		device = "cni0"
		l.Pod.Run("ip", "link", "add", device, "address", "02:00:00:00:01:01", "up", "type", "bridge") // the second time it is there
		ip(l.Pod, "link set "+slot.Veth+" master "+device)
	}
	ip(l.Pod, "address replace "+gateway+"/24 dev "+device)
	ip(slot.Host, "-4 address flush dev eth0")
	ip(slot.Host, "address add "+address+"/24 dev eth0")
	ip(slot.Host, "route replace default via "+gateway)
	ip(l.World.Host, "route add table local "+address+" via "+lab.PodAddress)
	slot.ServeEcho(7000)
	return slot.Host
}

func TestNodeScopeLeavesOtherTrafficAlone(t *testing.T) {
	t.Parallel()
	for name, brNetfilter := range map[string]bool{"br_netfilter_on": true, "br_netfilter_off": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l := lab.New(t, lab.BrNetfilter(brNetfilter), lab.IPv6())
			l.World.Zone.Add("denied.test", lab.Web)
			l.Pod.ServeEcho(10250)
			routed := addNeighbour(l, "routed", "10.244.1.1", "10.244.1.2", false)
			bridged := addNeighbour(l, "bridged", "10.244.2.1", "10.244.2.2", true)
			addNeighbour(l, "sibling", "10.244.2.1", "10.244.2.3", true)
			box := l.Sandbox("box")
			untouched := func() {
				t.Helper()
				for _, host := range []*lab.Host{l.Pod, routed, bridged} {
					host.Passes(lab.Cluster, 443) // in deny.always
					host.Passes(lab.Web, 8443)    // outside the cap
					host.Passes(lab.Web, 853)
					host.PassesUDP(lab.Web, lab.UDPPort)
					host.Passes(lab.PodAddress, 10250)
					host.Passes("10.244.1.2", 7000)
					host.Passes("10.244.2.3", 7000)
					answer, err := host.Exchange("udp", lab.Resolver1, lab.Query("denied.test", 1), lab.Patience)
					if err != nil || len(answer.Addresses()) != 1 {
						t.Fatalf("%v: the lookup was intercepted: %v, %v", host, answer, err)
					}
				}
				l.Pod.Passes(lab.Web6, 443)
				l.World.Passes(lab.PodAddress, 10250)
				l.World.Passes("10.244.2.2", 7000)
			}
			untouched()
			box.Passes(lab.Cluster, 443)
			older := routed.Open("tcp", lab.Cluster, 443)

			rules := l.Baseline()
			rules[lab.DenyAlways] += "denied.test\n"
			rules["drop.established"] = "true"
			l.ConfigMap.Publish(rules)
			l.Egress.Capabilities = lab.NetAdminOnly
			l.Egress.Start(lab.Settings{"SCOPE": "node"})
			untouched()
			box.Dropped(lab.Web, 443)

			box.Activate(lab.DefaultAllow())
			box.Passes(lab.Web, 443)
			box.Dropped(lab.Cluster, 443)
			box.Dropped(lab.PodAddress, 10250)
			box.NXDomain("denied.test")
			rules[lab.DenyAlways] += lab.Other + "\n"
			l.ConfigMap.Apply(rules)
			untouched()
			older.Continues()

			box.RemoveBinding().OK()
			l.Egress.Kill()
			untouched()
			older.Continues()
			box.Dropped(lab.Web, 443)
		})
	}
}

func TestNodeScopeIsNotReadyWithoutItsInterface(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.LateBridge())
	l.Egress.Start(lab.Settings{"SCOPE": "node"})
	l.Metrics.Get("/healthz").OK()
	l.Metrics.Get("/readyz").Want(http.StatusServiceUnavailable, lab.Bridge)

	box := l.Sandbox("box")
	box.Dropped(lab.Web, 443)
	l.Eventually("egress is ready", func() bool { return l.Metrics.Get("/readyz").Status == http.StatusOK })
	box.Activate(lab.DefaultAllow()).Passes(lab.Web, 443)
}
