package main

import (
	"maps"
	"slices"
	"strings"
	"time"

	"fastlet-egress/verify/lab"
)

func (d *demo) start() {
	d.World.Zone.Add("pypi.test", lab.Web)
	d.World.Zone.Add("example.com", lab.Web2)
	d.World.Zone.Add("paste.test", lab.Other)
	d.rules = d.Baseline()
	d.ConfigMap.Publish(d.rules)
	d.Egress.Capabilities = lab.NetAdminOnly
	d.Intercept()
	d.Egress.Start()
	d.fastlet = d.Fastlet(time.Second)
	for _, key := range []string{lab.DenyAlways, lab.AllowAlways, lab.PortCap} {
		entries := slices.DeleteFunc(strings.Split(d.rules[key], "\n"), func(line string) bool { return strings.HasPrefix(line, "#") })
		d.say("%-20s %s", key, strings.TrimSpace(strings.Join(entries, "  ")))
	}
	d.say("")
	d.builder, d.browser = d.Sandbox("builder"), d.Sandbox("browser")
	d.try(d.builder, lab.Web, 443, dropped, "a sandbox is closed until the Fastlet binds it")
}

func (d *demo) twoPolicies() {
	d.bind(d.builder, lab.DefaultDeny(lab.Allow("pypi.test")))
	d.bind(d.browser, lab.DefaultAllow(lab.Deny("pypi.test")))
	d.say("")
	d.try(d.builder, lab.Web, 443, dropped, "pypi.test's address, not looked up yet")
	d.try(d.builder, "pypi.test", 443, answers, "the lookup opens the address")
	d.try(d.builder, "paste.test", 443, unresolved, "not in its policy")
	d.try(d.builder, lab.Other, 443, dropped, "paste.test's address does not get round that")
	d.try(d.browser, "paste.test", 443, answers, "its default")
	d.try(d.browser, "pypi.test", 443, unresolved, "its deny rule")
}

func (d *demo) bind(box *lab.Sandbox, policy string) {
	d.fastlet.Create(box, policy)
	d.say("%-8s %s", box.UID, policy)
}

func (d *demo) operatorRules() {
	// The pod reaches both, so it is the rules that stop the sandbox.
	d.Pod.Passes(lab.Cluster, 443)
	d.Pod.Passes(lab.Other, 25)
	d.try(d.builder, "example.com", 443, answers, "allow.always, despite default deny")
	d.try(d.browser, lab.Cluster, 443, dropped, "deny.always, despite default allow")
	d.try(d.browser, "paste.test", 25, dropped, "outside reachable.ports.cap")
}

func (d *demo) goodEdit() {
	d.say("deny.always gains:  paste.test  %s", lab.Other)
	d.rules[lab.DenyAlways] += "paste.test\n" + lab.Other + "\n"
	began := time.Now()
	d.ConfigMap.Apply(d.rules)
	d.say("in force %d ms after the mounted files changed", time.Since(began).Milliseconds())
	d.say("")
	d.try(d.browser, "paste.test", 443, unresolved, "allowed a moment ago")
	d.try(d.browser, lab.Other, 443, dropped, "and so was its address")
	d.try(d.builder, "pypi.test", 443, answers, "as before")
}

func (d *demo) badEdit() {
	const typo = "10.0.0.0/33"
	d.say("deny.always is overwritten with:  %s", typo)
	bad := maps.Clone(d.rules)
	bad[lab.DenyAlways] = typo + "\n"
	refusal := lab.ParseLog(d.ConfigMap.Refuse(bad))
	d.say("egress: %s", refusal.Message)
	d.say("        %s", refusal.Error)
	d.say("")
	if !strings.Contains(refusal.Error, "deny.always:1") {
		d.t.Fatalf("the refusal should have named the line")
	}
	d.try(d.browser, lab.Cluster, 443, dropped, "still denied")
	d.try(d.browser, "paste.test", 443, unresolved, "still denied")
	d.try(d.builder, "pypi.test", 443, answers, "still allowed")
}
