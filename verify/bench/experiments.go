package main

import (
	"fmt"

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
	return []experiment{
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
