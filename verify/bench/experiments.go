package main

import (
	"fmt"
	"slices"
	"strings"

	"fastlet-egress/verify/lab"
)

// What a sample can hold.
var (
	rate        = &quantity{unit: "/s", moreIsBetter: true}
	throughput  = &quantity{unit: "Gbit/s", moreIsBetter: true}
	cpuEach     = &quantity{unit: "µs"}
	elapsed     = &quantity{unit: "ms"}
	bindTime    = &quantity{unit: "ms"}
	bindAtOnce  = &quantity{unit: "ms"}
	bindTail    = &quantity{unit: "ms"}
	replaceTime = &quantity{unit: "ms"}
	removeTime  = &quantity{unit: "ms"}
	tail        = &quantity{unit: "ms"}
	lost        = &quantity{unit: "lookups"}
	memory      = &quantity{unit: "MiB"}
	memoryEach  = &quantity{unit: "KiB"}
)

// by binds a way to measure to a name and a plan.
func (p plan) by(name string, setUp func(lab.T, plan) sampler) contender {
	return contender{name, func(t lab.T) sampler { return setUp(t, p) }}
}

func (p plan) ours(setUp func(lab.T, plan) sampler) contender { return p.by("egress", setUp) }

func experiments(p plan) []experiment {
	lookups := func(name string, kind lookupKind, rows ...row) experiment {
		return experiment{name, p.ours(kind.fromEgress), p.by("dnsmasq", kind.fromDnsmasq), rows}
	}
	quiet := func(name, while string, disturb disturbance) experiment {
		return experiment{name, p.ours(disturb.quietLookups), p.by("idle", disturbance(nothing).quietLookups), []row{
			{"A quiet sandbox's p99 " + while, tail, atMost(10)}, {"… lost", lost, atMost(0)},
		}}
	}
	atSubjects := fmt.Sprintf(", at %d subjects", p.subjects)
	all := []experiment{
		lookups("lookups-cached", cachedNames, row{"Allowed lookups, cached and leased", rate, times(1.1)}, row{"… CPU for each", cpuEach, times(1)}),
		lookups("lookups-new", newNames, row{"Allowed lookups, every name and address new", rate, times(2)}),
		lookups("lookups-denied", deniedNames, row{"Denied lookups", rate, times(1)}),
		{"changes", p.ours(apiChanges), p.by("nft -f", scriptedChanges), []row{
			{"Bind and activate" + atSubjects, bindTime, times(10)}, {"… beside one run of nft for both steps", bindAtOnce, times(10)},
			{"… p99", bindTail, atMost(20)},
			{"Replace a policy", replaceTime, times(10)}, {"Remove a subject", removeTime, times(10)},
		}},
		{"reload", p.ours(reload), p.by("nft -f", scriptedReload), []row{
			{fmt.Sprintf("Reload %d ranges and as many names%s", p.ruleLines/2, atSubjects), elapsed, times(1)}, {"… peak memory", memory, atMost(128)},
		}},
		quiet("quiet-reload", "during that reload", reloading),
		quiet("quiet-flood", "beside a flood of cached names", cachedNames.flooding),
		quiet("quiet-flood-new", "beside a flood of new names", newNames.flooding),
		{"forward", p.ours(forwardedByEgress), p.by("no table", forwardedFreely), []row{
			{"Forwarded throughput" + atSubjects, throughput, times(0.9)}, {"Forwarded new connections", rate, times(0.9)},
		}},
		{"proxy", p.ours(relayedByEgress), p.by("HAProxy", relayedByHAProxy), []row{
			{"Proxy throughput", throughput, times(1)}, {"Proxy new connections", rate, times(1)},
		}},
		{"start", p.ours(restart), contender{}, []row{{"Start to ready" + atSubjects, elapsed, atMost(500)}}},
		{"memory-idle", p.ours(idleMemory), contender{}, []row{{"Memory, idle", memory, atMost(40)}}},
		{"memory-loaded", p.ours(loadedMemory), contender{}, []row{{fmt.Sprintf("Memory with %d leases%s", p.leases, atSubjects), memory, atMost(80)}}},
	}
	return slices.Concat(all,
		injection(p, "HAProxy", haproxyDecrypts, injectionGoals{times(0.9), times(0.7), times(1.3), times(1)}),
		injection(p, "mitmproxy", mitmproxyDecrypts, injectionGoals{times(20), times(20), noGoal, noGoal}),
	)
}

type injectionGoals struct{ http1, http2, connections, download goal }

// injection compares the work of adding a credential to HTTPS requests.
func injection(p plan, name string, reference decryptor, goals injectionGoals) []experiment {
	ours, prefix := decryptor(egressDecrypts), "inject-"+strings.ToLower(name)
	cpu := row{"… CPU for each", cpuEach, noGoal}
	return []experiment{
		{prefix + "-http1", p.ours(ours.requests("--h1")), p.by(name, reference.requests("--h1")), []row{
			{"Injected requests, kept alive, HTTP/1.1", rate, goals.http1}, cpu,
		}},
		{prefix + "-http2", p.ours(ours.requests()), p.by(name, reference.requests()), []row{
			{"Injected requests, kept alive, HTTP/2", rate, goals.http2}, cpu,
		}},
		{prefix + "-connections", p.ours(ours.connections), p.by(name, reference.connections), []row{
			{"New decrypted connections", rate, goals.connections}, {"A decrypted download", throughput, goals.download},
		}},
		{prefix + "-memory", p.ours(ours.idleConnections), p.by(name, reference.idleConnections), []row{
			{"Memory for each idle decrypted connection", memoryEach, atMost(64)},
		}},
	}
}

// growth holds ten times the load to ten times the cost.
func growth(p plan) []experiment {
	const factor, mostRuleLines = 10, 1_000_000
	p.oneSlot, p.ruleLines = true, min(p.ruleLines, mostRuleLines/factor)
	large := p
	large.subjects, large.leases, large.ruleLines = factor*p.subjects, factor*p.leases, factor*p.ruleLines
	grown := func(name string, setUp func(lab.T, plan) sampler, rows ...row) experiment {
		return experiment{name, large.ours(setUp), p.by("a tenth", setUp), rows}
	}
	linear := growsAtMost(factor)
	atSubjects := fmt.Sprintf(", at %d subjects", large.subjects)
	return []experiment{
		grown("changes", apiChanges, row{"Bind and activate" + atSubjects, bindTime, linear},
			row{"Replace a policy", replaceTime, linear}, row{"Remove a subject", removeTime, linear}),
		grown("reload", reload, row{fmt.Sprintf("Reload %d lines%s", large.ruleLines, atSubjects), elapsed, linear}, row{"… peak memory", memory, linear}),
		grown("start", restart, row{"Start to ready" + atSubjects, elapsed, linear}),
		grown("memory-loaded", loadedMemory, row{fmt.Sprintf("Memory with %d leases%s", large.leases, atSubjects), memory, linear},
			row{"… time to earn them", elapsed, linear}),
	}
}
