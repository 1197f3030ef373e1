package main

import (
	"fmt"
	"os"
	"strings"
	"time"

	"fastlet-egress/verify/lab"
)

// ranges lists CIDRs that neither touch nor have a member in common with those of
// the revision before. No packet is ever sent to one.
func ranges(count, revision int, separator string) string {
	var text strings.Builder
	for i := range count {
		n := 11<<24 + (4*i+2*(revision%2))<<4
		fmt.Fprintf(&text, "%d.%d.%d.%d/28%s", byte(n>>24), byte(n>>16), byte(n>>8), byte(n), separator)
	}
	return text.String()
}

func (l *pod) largeRevisions() (next func() lab.Rules) {
	revision := 0
	return func() lab.Rules {
		revision++
		var names strings.Builder
		for i := range l.ruleLines / 2 {
			fmt.Fprintf(&names, "host%d.feed%d-%d.test\n", i, revision, i%5000)
		}
		rules := l.rules()
		rules[lab.DenyAlways+".ranges"], rules[lab.DenyAlways+".names"] = ranges(l.ruleLines/2, revision, "\n"), names.String()
		return rules
	}
}

// apply is ConfigMap.Apply for a log too long to be read again at each look.
func (l *pod) apply(rules lab.Rules) {
	const patience = 3 * time.Minute
	log, err := os.Open(l.Egress.LogFile)
	l.must(err)
	defer log.Close()
	info, err := log.Stat()
	l.must(err)
	l.ConfigMap.Publish(rules)
	news := make([]byte, 1<<20)
	for deadline := time.Now().Add(patience); time.Now().Before(deadline) && l.Egress.Running(); time.Sleep(5 * time.Millisecond) {
		n, _ := log.ReadAt(news, info.Size()) // always ends in EOF
		if strings.Contains(string(news[:n]), lab.RulesLoaded) {
			return
		}
	}
	l.t.Fatalf("the rules were not loaded")
}

// reload counts from the first byte of the new files to the daemon's word that they are in force.
func reload(t lab.T, p plan) sampler {
	l := startPod(t, p)
	l.crowd(p.subjects)
	next := l.largeRevisions()
	return func() sample {
		const resetPeak = "5"
		l.must(os.WriteFile(fmt.Sprintf("/proc/%d/clear_refs", l.Egress.PID()), []byte(resetPeak), 0))
		rules := next()
		took := milliseconds(func() { l.apply(rules) })
		return sample{elapsed: took, memory: l.mebibytes("VmHWM")}
	}
}

// scriptedReload has no subjects, no names and no rule that uses the set.
func scriptedReload(t lab.T, p plan) sampler {
	l := newPod(t, p)
	l.Nft("add table inet reference; add set inet reference deny { type ipv4_addr; flags interval; }")
	revision := 0
	return func() sample {
		revision++
		script := l.write("reload.nft", "flush set inet reference deny\nadd element inet reference deny {\n"+ranges(p.ruleLines/2, revision, ",\n")+"}\n")
		return sample{elapsed: milliseconds(func() { l.Nft("-f", script) })}
	}
}
