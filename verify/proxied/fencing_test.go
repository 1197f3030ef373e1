package proxied

import (
	"net/http"
	"sync"
	"testing"

	"github.com/miekg/dns"

	"fastlet-egress/verify/lab"
)

var everyName = lab.DefaultDeny(lab.Allow("*.test"))

func TestPolicyChangeFencesRelays(t *testing.T) {
	t.Parallel()
	p := startPod(t)
	box, sibling := p.Sandbox("a").Activate(everyName), p.Sandbox("b").Activate(everyName)
	box.Resolves("good.test", lab.Web)
	box.Resolves("other.test", lab.Other)
	good, evil, siblings := box.Session("good.test", lab.Web, 443), box.Session("evil.test", lab.Web, 443), sibling.Session("evil.test", lab.Web, 443)
	goodSSH, otherSSH := box.Open("tcp", lab.Web, lab.BannerPort), box.Open("tcp", lab.Other, lab.BannerPort)

	box.PutPolicy(onlyGood).OK()
	box.Rejected("evil.test", lab.Web, 443)
	evil.Continues()
	otherSSH.Continues()

	box.PutPolicyDropping(onlyGood).OK()
	if got := p.Metric("egress_proxy_relays_cut_total"); got != 2 {
		t.Errorf("%v relays were cut when the API replied, want 2", got)
	}
	evil.WasReset()
	otherSSH.Ended()
	good.Continues()
	goodSSH.Continues()
	siblings.Continues()

	// These name no host, so new connections stay in the kernel. The relays are still judged.
	box.PutPolicyDropping(lab.DefaultDeny(lab.Allow(lab.Web, 443))).OK()
	good.Continues()
	goodSSH.Ended()
	box.PutPolicyDropping(lab.DefaultAllow(lab.Deny(lab.Web))).OK()
	good.WasReset()
}

func TestReloadFencesRelays(t *testing.T) {
	t.Parallel()
	p := startPod(t)
	box, lists := p.Sandbox("a").Activate(everyName), p.Sandbox("b").Activate(`{"allow_out":["*.test"]}`)
	box.Resolves("good.test", lab.Web)
	good, evil, ssh := box.Session("good.test", lab.Web, 443), box.Session("evil.test", lab.Web, 443), box.Open("tcp", lab.Web, lab.BannerPort)
	steered := box.Session("other.test", lab.Web, 443)
	listsGood, listsEvil := lists.Session("good.test", lab.Web, 443), lists.Session("evil.test", lab.Web, 443)

	p.ConfigMap.Apply(lab.Rules{lab.DenyAlways: "evil.test"})
	evil.Continues()
	listsEvil.WasReset()

	p.ConfigMap.Apply(lab.Rules{lab.DenyAlways: "evil.test\n" + lab.Other, "drop.established": "true"})
	evil.WasReset()
	steered.WasReset()
	good.Continues()
	ssh.Continues()
	listsGood.Continues()
}

func TestAConnectionInProgressCannotStartUnderTheOldPolicy(t *testing.T) {
	t.Parallel()
	p := startPod(t)
	box := p.Sandbox("a").Activate(everyName)
	gate := make(chan struct{})
	answer := sync.OnceFunc(func() { close(gate) })
	defer answer()
	p.World.Resolver.Handle(func(query *dns.Msg) *dns.Msg {
		if query.Question[0].Name == "other.test." {
			<-gate
		}
		return p.World.Zone.Answer(query)
	})
	resolving := p.dial(box, lab.Other, 80).send(request("other.test"))
	speaking := p.dial(box, lab.Web, 80).send("GET / HTTP/1.1\r\nHost: evil.test\r\n")
	stillAllowed := p.dial(box, lab.Web, 80).send("GET / HTTP/1.1\r\nHost: good.test\r\n")
	p.Eventually("the proxy looks the name up", func() bool { return p.World.Resolver.Asked("other.test") > 0 })

	box.PutPolicy(onlyGood).OK()
	answer()
	stillAllowed.send("\r\n").receives("HTTP/1.1 200")
	speaking.isReset("\r\n")
	resolving.isReset("")
	if got := p.World.Connections(); len(got) != 1 {
		t.Errorf("the origins accepted %v, want good.test's connection alone", got)
	}
}

func TestClosingASubjectEndsItsRelays(t *testing.T) {
	t.Parallel()
	p := startPod(t)
	bystander := p.Sandbox("bystander").Activate(onlyGood).Session("good.test", lab.Web, 443)
	for uid, end := range map[string]func(*lab.Sandbox) lab.Reply{
		"removal":  (*lab.Sandbox).RemoveBinding,
		"null":     (*lab.Sandbox).SetNullBinding,
		"rebind":   func(box *lab.Sandbox) lab.Reply { return box.Reset(box.UID).Activate(onlyGood).SetBinding(onlyGood) },
		"takeover": func(box *lab.Sandbox) lab.Reply { return box.Reset("next").Activate(onlyGood).SetBinding(onlyGood) },
		"quarantine": func(box *lab.Sandbox) lab.Reply {
			return p.API.Call(http.MethodPut, "/_egress/v1/subjects/"+box.UID+"/quarantine", nil)
		},
	} {
		box := p.Sandbox(uid).Activate(onlyGood)
		session := box.Session("good.test", lab.Web, 443)
		end(box).OK()
		if got := p.Metric("egress_proxy_relays"); got != 1 {
			t.Errorf("%s: %v relays are open when the API replies, want the bystander's alone", uid, got)
		}
		session.WasReset()
	}
	bystander.Continues()
}

func TestTheProxyBeingDownOpensNothing(t *testing.T) {
	t.Parallel()
	p := startPod(t)
	box, kernelOnly := p.Sandbox("a").Activate(onlyGood), p.Sandbox("b").Activate(lab.DefaultDeny(lab.Allow(lab.Web)))
	for _, stop := range []func(){p.Egress.Stop, p.Egress.Kill} {
		box.Resolves("good.test", lab.Web)
		relay, flow := box.Session("good.test", lab.Web, 443), kernelOnly.Open("tcp", lab.Web, 443)
		stop()
		if relay.Request() == nil {
			t.Fatal("a relay outlived the process")
		}
		for _, port := range []int{80, 443, lab.BannerPort} {
			box.Refused(lab.Web, port)
		}
		flow.Continues()
		kernelOnly.Passes(lab.Web, 443)

		p.Egress.Start()
		box.Activate(onlyGood).Served("good.test", lab.Web, 443)
		box.Rejected("evil.test", lab.Web, 443)
		kernelOnly.Activate(lab.DefaultDeny(lab.Allow(lab.Web)))
	}
}

func TestTheProxysPortTakesRedirectedConnectionsOnly(t *testing.T) {
	t.Parallel()
	const port = 15354
	p := startPod(t)
	p.World.ServeOrigin(port)
	box := p.Sandbox("a").Activate(lab.DefaultAllow(lab.Allow("good.test")))
	box.Served("good.test", lab.Web, port)
	box.Dropped(lab.Gateway, port)
	box.Dropped(lab.PodAddress, port)
	p.World.Dropped(lab.PodAddress, port)
	p.Pod.Rejected("good.test", "127.0.0.1", port)
	p.Sandbox("unbound").Dropped(lab.Web, 443)
	if got := p.World.Connections(); len(got) != 1 {
		t.Errorf("the origins accepted %v, want the redirected connection alone", got)
	}
}
