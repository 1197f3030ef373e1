package operate

import (
	"testing"

	"fastlet-egress/subjects/api"
	"fastlet-egress/verify/lab"
)

func TestASuggestedPolicyCoversWhatWasUsedAndNoMore(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{modeNFT, modeProxy} {
		t.Run(mode, func(t *testing.T) {
			d := newDesk(t)
			d.ConfigMap.Publish(lab.Rules{lab.DenyAlways: "evil.test\n198.51.100.66\n"})
			d.Egress.Start(lab.Settings{"MODE": mode})
			work := func(box *lab.Sandbox) {
				box.NXDomain("web.test.svc.cluster.local")
				box.NXDomain("evil.test")
				box.Get("https://web.test/").OK()
				box.Passes(lab.Web, 8080)
				box.Get("http://db.test/").OK()
				box.Passes(lab.Other, 8080)
				box.PassesUDP(lab.Web2, lab.UDPPort)
				box.Dropped("198.51.100.66", 443)
			}
			work(d.Sandbox("open").Activate(lab.DefaultAllow()))
			d.Sandbox("neighbour").Activate(lab.DefaultAllow()).Passes("198.51.100.77", 8080)

			// A name alone does not open an internal address.
			policy := d.suggests("open", lab.Allow("db.test"), lab.Allow("web.test"), lab.Allow(lab.Cluster, 80), lab.Allow(lab.Other, 8080), lab.Allow(lab.Web2))
			locked := d.Sandbox("locked").Activate(policy)
			work(locked)
			locked.NXDomain("other.test")
			if locked.TCP(lab.Other, 25) == lab.Passes {
				t.Error("a port that was never used is open")
			}
		})
	}
}

func TestTheCommandsInASidecar(t *testing.T) {
	d := newDesk(t, lab.IPv6(), lab.LateBridge())
	alert := d.hook()
	d.Pod.ServeEcho(7000)
	d.Egress.Capabilities = lab.NetAdminOnly
	d.Egress.Start(lab.Settings{
		"PROFILE": "sidecar", "TOKEN": "secret", "SANDBOX_ID": "sbx-12",
		"RULES": lab.DefaultDeny(lab.Allow("web.test"), lab.Allow(lab.Other6, 8080)),
	})
	d.says("subjects", 2, "wants its token")
	d.flags = []string{"--token", "secret"}

	d.Pod.NXDomain("other.test")
	if got := alert(); len(got) != 4 || got["hostname"] != "other.test" || got["sandboxId"] != "sbx-12" {
		t.Errorf("the alert is %v", got)
	}
	d.says("explain pod web.test", 0, lab.Web+", "+lab.Web6)
	d.says("explain "+lab.PodAddress+" 127.0.0.1:7000", 0, "always reachable")
	d.Pod.Get("https://web.test/").OK()
	d.Pod.Passes(lab.PodAddress, 7000)
	d.World.Passes(lab.PodAddress, 7000)
	d.Pod.Passes(lab.Other6, 8080)
	d.Pod.Dropped(lab.Other6, 443)
	d.soonSays("events --subject pod", "pod packet denied default ["+lab.Other6+"]:443 tcp", "pod lookup denied default other.test")
	d.says("events --json", 0, `"source":"`+lab.PodAddress6+`"`)
	d.suggests("pod", lab.Allow("web.test"), lab.Allow(lab.Other6, 8080)) // neither the webhook nor what came in
	d.agrees("pod", d.Pod, []string{lab.Web, lab.Web6, lab.Other, lab.Other6}, api.TokenHeader+": secret")

	d.says("quarantine pod", 0, "pod is quarantined")
	d.Pod.Dropped(lab.Other6, 8080)
	d.says("release pod", 0, "pod is active")
	d.Pod.Passes(lab.Other6, 8080)
}

func TestTheCommandsWhenOnlyNamesAreEnforced(t *testing.T) {
	d := newDesk(t, lab.LateBridge())
	d.Egress.Start(lab.Settings{"PROFILE": "sidecar", "MODE": "dns", "RULES": lab.DefaultDeny(lab.Allow("web.test"), lab.Deny(lab.Other))})
	d.Pod.Get("https://web.test/").OK()
	d.Pod.Passes(lab.Other, 8080)
	d.says("explain pod "+lab.Other+":8080", 0, "not enforced in this mode")
	d.says("explain pod other.test", 1)
	d.suggests("pod", lab.Allow("web.test"), lab.Allow(lab.Other, 8080))
}
