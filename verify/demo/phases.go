package main

import (
	"strings"

	"fastlet-egress/verify/lab"
)

const cdn = "203.0.113.50"

func (d *demo) threePhases() {
	d.World.Zone.Add("api.test", cdn)
	d.World.Zone.Add("rival.test", cdn)
	agent := d.Sandbox("agent")
	phase := func(title, policy string) {
		agent.PutPolicy(policy).OK()
		d.say("")
		d.say("%-12s %s", title+":", policy)
	}

	const open = `{"allow_internet_access":true}`
	d.fastlet.Create(agent, open)
	d.say("%-12s %s", "Set up:", open)
	d.try(agent, "pypi.test", 443, answers, "the connection is kept open")
	d.try(agent, "rival.test", 443, answers, "on the same CDN address as api.test")
	download := agent.Open("tcp", lab.Web, 443)

	phase("Work", `{"allow_out":["api.test"]}`)
	download.Ended()
	d.tell(agent, "pypi.test:443", "cut", "the open connection, before the API replied")
	d.try(agent, "pypi.test", 443, refused, "no longer resolves")
	d.try(agent, "api.test", 443, answers, "the connection is kept open")
	call := agent.Session("api.test", cdn, 443)
	agent.Rejected("rival.test", cdn, 443)
	d.tell(agent, "rival.test:443", "reset", "sent to api.test's address; the proxy read its SNI")

	phase("No network", `{"allow_internet_access":false}`)
	call.WasReset()
	d.tell(agent, "api.test:443", "cut", "the open connection")
	d.try(agent, "api.test", 443, refused, "no longer resolves")
	d.try(agent, cdn, 443, dropped, "nor does its address work")
}

func (d *demo) whyBlocked() {
	d.egress("events --denied --subject browser", 0, "deny.always:")
	d.say("")
	d.egress("explain builder files.test", 1, "To allow it")
	d.say("")
	d.egress("explain browser "+lab.Cluster, 1, "deny.always:")
}

// egress runs one of the operator's commands in the pod, and shows what it prints.
func (d *demo) egress(command string, status int, mentions string) {
	d.say("$ egress %s", command)
	result := d.Pod.Run("egress", strings.Fields(command)...)
	for line := range strings.Lines(result.Stdout) {
		d.say("%s", line)
	}
	if result.Status != status || !strings.Contains(result.Stdout, mentions) {
		d.t.Fatalf("that should have shown %q and ended with status %d: %v", mentions, status, result)
	}
}
