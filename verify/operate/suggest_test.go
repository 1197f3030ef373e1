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
			op := newOperator(t)
			op.ConfigMap.Publish(lab.Rules{lab.DenyAlways: "evil.test\n198.51.100.66\n"})
			op.Egress.Start(lab.Settings{"MODE": mode})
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
			work(op.Sandbox("open").Activate(lab.DefaultAllow()))
			op.Sandbox("neighbour").Activate(lab.DefaultAllow()).Passes("198.51.100.77", 8080)

			// A name alone does not open an internal address.
			policy := op.suggests("open", lab.Allow("db.test"), lab.Allow("web.test"), lab.Allow(lab.Cluster, 80), lab.Allow(lab.Other, 8080), lab.Allow(lab.Web2))
			locked := op.Sandbox("locked").Activate(policy)
			work(locked)
			locked.NXDomain("other.test")
			if locked.TCP(lab.Other, 25) == lab.Passes {
				t.Error("a port that was never used is open")
			}

			listed := op.Sandbox("listed").Activate(op.says("suggest open --dialect allow_out", 0, `"allow_out": [`, "every port is open on").Stdout)
			listed.Get("https://web.test/").OK()
			listed.Get("http://db.test/").OK()
			listed.Passes(lab.Other, 8080)
			if listed.TCP("198.51.100.77", 8080) == lab.Passes {
				t.Error("an address that only the neighbour used is open")
			}
			op.says("suggest open --dialect yaml", 2, "want egress or allow_out")
		})
	}
}

func TestTheCommandsInASidecar(t *testing.T) {
	op := newOperator(t, lab.IPv6(), lab.LateBridge())
	alert := op.hook()
	op.Pod.ServeEcho(7000)
	op.Egress.Capabilities = lab.NetAdminOnly
	op.Egress.Start(lab.Settings{
		"PROFILE": "sidecar", "TOKEN": "secret", "SANDBOX_ID": "sbx-12",
		"RULES": lab.DefaultDeny(lab.Allow("web.test"), lab.Allow(lab.Other6, 8080)),
	})
	op.says("subjects", 2, "wants its token")
	op.flags = []string{"--token", "secret"}

	op.Pod.NXDomain("other.test")
	if got := alert(); len(got) != 4 || got["hostname"] != "other.test" || got["sandboxId"] != "sbx-12" {
		t.Errorf("the alert is %v", got)
	}
	op.says("explain pod web.test", 0, lab.Web+", "+lab.Web6)
	op.says("explain "+lab.PodAddress+" 127.0.0.1:7000", 0, "always reachable")
	op.Pod.Get("https://web.test/").OK()
	op.Pod.Passes(lab.PodAddress, 7000)
	op.World.Passes(lab.PodAddress, 7000)
	op.Pod.Passes(lab.Other6, 8080)
	op.Pod.Dropped(lab.Other6, 443)
	op.soonSays("events --subject pod", "pod packet denied default ["+lab.Other6+"]:443 tcp", "pod lookup denied default other.test")
	op.says("events --json", 0, `"source":"`+lab.PodAddress6+`"`)
	op.suggests("pod", lab.Allow("web.test"), lab.Allow(lab.Other6, 8080)) // neither the webhook nor what came in
	op.agrees("pod", op.Pod, []string{lab.Web, lab.Web6, lab.Other, lab.Other6}, api.TokenHeader+": secret")

	op.says("quarantine pod", 0, "pod is quarantined")
	op.Pod.Dropped(lab.Other6, 8080)
	op.says("release pod", 0, "pod is active")
	op.Pod.Passes(lab.Other6, 8080)
}

func TestTheCommandsWhenOnlyNamesAreEnforced(t *testing.T) {
	op := newOperator(t, lab.LateBridge())
	op.Egress.Start(lab.Settings{"PROFILE": "sidecar", "MODE": "dns", "RULES": lab.DefaultDeny(lab.Allow("web.test"), lab.Deny(lab.Other))})
	op.Pod.Get("https://web.test/").OK()
	op.Pod.Passes(lab.Other, 8080)
	op.says("explain pod "+lab.Other+":8080", 0, "not enforced in this mode")
	op.says("explain pod other.test", 1)
	op.suggests("pod", lab.Allow("web.test"), lab.Allow(lab.Other, 8080))
}
