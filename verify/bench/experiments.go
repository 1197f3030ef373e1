package main

import (
	"fmt"
	"slices"
	"time"

	"fastlet-egress/verify/lab"
)

// What a sample can hold.
var (
	rate        = &quantity{unit: "/s", moreIsBetter: true}
	throughput  = &quantity{unit: "Gbit/s", moreIsBetter: true}
	cpuEach     = &quantity{unit: "µs"}
	elapsed     = &quantity{unit: "ms"}
	bindTime    = &quantity{unit: "ms"}
	rebindTime  = &quantity{unit: "ms"}
	bindTail    = &quantity{unit: "ms"}
	replaceTime = &quantity{unit: "ms"}
	removeTime  = &quantity{unit: "ms"}
	editTime    = &quantity{unit: "ms"}
	restartTime = &quantity{unit: "ms"}
	tail        = &quantity{unit: "ms"}
	lost        = &quantity{unit: "lookups"}
	memory      = &quantity{unit: "MiB"}
	memoryEach  = &quantity{unit: "KiB"}
)

// A method sets up one contender of an experiment.
type method func(lab.T, plan) sampler

func (p plan) contender(m method) contender {
	if m == nil {
		return nil
	}
	return func(t lab.T) sampler { return m(t, p) }
}

// compare measures egress with and without the pool's limits, and the reference, if there is one, without.
func (p plan) compare(name string, ours method, reference string, theirs method, rows ...row) experiment {
	limited := p
	limited.limited = true
	return experiment{
		name: name, method: ours, reference: reference, rows: rows, rounds: rounds{warmUp: 1, counted: p.samples},
		contenders: [columnCount]contender{p.contender(ours), p.contender(theirs), limited.contender(ours)},
	}
}

func (p plan) alone(name string, ours method, rows ...row) experiment {
	return p.compare(name, ours, "", nil, rows...)
}

func (e experiment) without(column int) experiment {
	e.contenders[column] = nil
	return e
}

// slow is for samples that take seconds, which need no warm-up either.
func (e experiment) slow() experiment {
	e.rounds = rounds{counted: (e.rounds.counted + 1) / 2}
	return e
}

func (e experiment) once() experiment {
	e.rounds = rounds{counted: 1}
	return e
}

func (p plan) atSubjects() string { return fmt.Sprintf(", at %d subjects", p.subjects) }

var cpuRow = newRow("… CPU for each", cpuEach, noGoal)

func experiments(p plan) []experiment {
	return slices.Concat(lookupExperiments(p), changeExperiments(p), quietExperiments(p), trafficExperiments(p), injectionExperiments(p), processExperiments(p))
}

func lookupExperiments(p plan) []experiment {
	lookups := func(name string, kind lookupKind, work string, g goal) experiment {
		return p.compare(name, kind.fromEgress, "dnsmasq", kind.fromDnsmasq, newRow(work, rate, g), cpuRow)
	}
	return []experiment{
		lookups("lookups-cached", cachedNames, "Cached lookups", times(1.3)),
		lookups("lookups-new", newNames, "Lookups of new names", times(3)),
		lookups("lookups-denied", deniedNames, "Denied lookups", times(1)),
	}
}

func changeExperiments(p plan) []experiment {
	return []experiment{
		p.compare("changes", apiChanges, "nft -f", scriptedChanges,
			newRow("Bind and activate"+p.atSubjects(), bindTime, times(10)),
			newRow("… on a slot freed just now", rebindTime, times(1/1.2)).against("rested", bindTime),
			newRow("… p99 of both", bindTail, atMost(20)),
			newRow("Replace a policy", replaceTime, times(10)),
			newRow("Remove a subject", removeTime, times(10))),
		p.compare("reload", reload, "nft -f", scriptedReload,
			newRow(fmt.Sprintf("Load feeds of %d entries%s", p.ruleLines, p.atSubjects()), elapsed, times(1)),
			newRow("… peak resident memory", memory, atMost(128)),
			newRow("A one-line edit beside those feeds", editTime, times(20)).against("loading them", elapsed),
			newRow("… by the clock", editTime, atMost(150))).slow(),
		p.alone("million", largestFeeds,
			newRow(fmt.Sprintf("Feeds of %d entries: peak memory, the kernel's included", p.feedEntries), memory, neverAbove(poolMebibytes)),
			newRow("… load", elapsed, noGoal),
			newRow("… replace", replaceTime, noGoal),
			newRow("… restart", restartTime, noGoal)).without(egressColumn).once(),
	}
}

func quietExperiments(p plan) []experiment {
	p.duration *= 2 // for enough lookups to have a p99
	measure := func(p plan, name, beside string, m method, g goal) experiment {
		return p.alone("quiet-"+name, m,
			newRow("A quiet sandbox's p99 "+beside, tail, g), newRow("… lost", lost, neverAbove(0))).without(egressColumn).slow()
	}
	quiet := func(name, beside string, n noise) experiment {
		return measure(p, name, beside, n.quietLookups(5*time.Millisecond), atMost(20))
	}
	// Beside many sandboxes, that rate would be more than an equal part of the CPU.
	long := p
	long.duration *= 2
	return []experiment{
		quiet("alone", "with no noise", silence),
		quiet("cached", "beside a flood of cached names", cachedNames.flood("udp")),
		quiet("new", "beside a flood of new names", newNames.flood("udp")),
		measure(long, "many", fmt.Sprintf("beside %d floods of new names", floodingSandboxes), noise(manyFloods).quietLookups(20*time.Millisecond), noGoal),
		quiet("tcp", "beside a flood of lookups over TCP", cachedNames.flood("tcp")),
		quiet("relays", "beside a flood of relayed connections", relayFlood),
		quiet("download", "beside a relayed download", downloadFlood),
		quiet("requests", "beside a flood of injected requests", requestFlood),
		quiet("handshakes", "beside a flood of decrypted connections", handshakeFlood),
		quiet("reload", fmt.Sprintf("while feeds of %d entries load", p.ruleLines), reloading),
	}
}

func trafficExperiments(p plan) []experiment {
	// The goals for forwarding are finer than the machine's drift, so the contenders take many short turns.
	brief := p
	brief.samples, brief.duration = 3*p.samples, p.duration/4
	return []experiment{
		brief.compare("forward", forwardedByEgress, "no table", forwardedFreely,
			newRow("Forwarded new connections, flow log on"+p.atSubjects(), rate, times(0.9)),
			newRow("… the daemon's CPU for each", cpuEach, noGoal),
			newRow("Forwarded throughput", throughput, times(0.9))),
		brief.compare("accounting", forwardedByEgress, "no accounting", forwardedUncounted,
			newRow("Flow accounting: new connections", rate, times(0.97)),
			newRow("Flow accounting: throughput", throughput, times(0.97))).without(poolColumn),
		p.compare("relay-connections", relay(egressRelays).connections, "HAProxy", relay(haproxyRelays).connections,
			newRow("Relayed new connections", rate, times(0.9)), cpuRow),
		p.compare("relay-download", relay(egressRelays).download(0), "HAProxy", relay(haproxyRelays).download(0),
			newRow("Relayed throughput", throughput, times(1.1))),
		p.compare("relay-far", relay(egressRelays).download(farRoundTrip), "HAProxy", relay(haproxyRelays).download(farRoundTrip),
			newRow(fmt.Sprintf("One relayed download at a round trip of %d ms", farRoundTrip.Milliseconds()), throughput, times(0.9))),
	}
}

func injectionExperiments(p plan) []experiment {
	ours, haproxy, mitmproxy := decryptor(egressDecrypts), decryptor(haproxyDecrypts), decryptor(mitmproxyDecrypts)
	long := p
	long.duration *= 2 // mitmproxy's handshakes need the longer warm-up
	return []experiment{
		p.compare("inject-http1", ours.requests("--h1"), "HAProxy", haproxy.requests("--h1"),
			newRow("Injected requests, HTTP/1.1", rate, times(0.9)), cpuRow),
		p.compare("inject-http2", ours.requests(), "HAProxy", haproxy.requests(),
			newRow("Injected requests, HTTP/2", rate, times(0.7)), cpuRow),
		long.compare("inject-mitmproxy", ours.requests("--h1"), "mitmproxy", mitmproxy.requests("--h1"),
			newRow("Injected requests, HTTP/1.1, beside mitmproxy", rate, times(20))).slow(),
		p.compare("inject-connections", ours.connections, "HAProxy", haproxy.connections,
			newRow("New decrypted connections", rate, times(1.3))),
		p.compare("inject-download", ours.download, "HAProxy", haproxy.download,
			newRow("A decrypted download", throughput, times(1))),
		p.compare("inject-memory", ours.idleConnections, "HAProxy", haproxy.idleConnections,
			newRow("Memory for each idle decrypted connection", memoryEach, atMost(64))).without(poolColumn).slow(),
	}
}

func processExperiments(p plan) []experiment {
	return []experiment{
		p.alone("start", restart, newRow("Start to ready"+p.atSubjects(), elapsed, atMost(500))),
		p.alone("memory-idle", idleMemory, newRow("Memory, idle", memory, atMost(40))).slow(),
		p.alone("memory-loaded", loadedMemory, newRow(fmt.Sprintf("Memory with %d leases%s", p.leases, p.atSubjects()), memory, atMost(80))).without(poolColumn).once(),
	}
}

// growth holds ten times the load to ten times the cost.
func growth(p plan) []experiment {
	const factor, mostRuleLines = 10, 1_000_000
	p.oneSlot, p.ruleLines = true, min(p.ruleLines, mostRuleLines/factor)
	large := p
	large.subjects, large.leases, large.ruleLines = factor*p.subjects, factor*p.leases, factor*p.ruleLines
	grown := func(name string, m method, rows ...row) experiment {
		e := large.compare(name, m, "a tenth", nil, rows...).without(poolColumn).slow()
		e.contenders[referenceColumn] = p.contender(m)
		return e
	}
	linear := times(1.0 / factor)
	return []experiment{
		grown("changes", apiChanges, newRow("Bind and activate"+large.atSubjects(), bindTime, linear),
			newRow("Replace a policy", replaceTime, linear), newRow("Remove a subject", removeTime, linear)),
		grown("reload", reload, newRow(fmt.Sprintf("Load feeds of %d entries%s", large.ruleLines, large.atSubjects()), elapsed, linear),
			newRow("… peak resident memory", memory, linear)),
		grown("start", restart, newRow("Start to ready"+large.atSubjects(), elapsed, linear)),
		grown("memory-loaded", loadedMemory, newRow(fmt.Sprintf("Memory with %d leases%s", large.leases, large.atSubjects()), memory, linear),
			newRow("… time to earn them", elapsed, linear)),
	}
}
