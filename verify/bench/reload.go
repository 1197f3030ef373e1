package main

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"strings"
	"sync"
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
	log, err := os.Open(l.Egress.LogFile)
	l.must(err)
	defer log.Close()
	info, err := log.Stat()
	l.must(err)
	news := make([]byte, 1<<20)
	l.ConfigMap.Publish(rules)
	l.await("the rules are loaded", func() bool {
		n, _ := log.ReadAt(news, info.Size()) // always ends in EOF
		if bytes.Contains(news[:n], []byte(lab.RulesRefused)) {
			l.t.Fatalf("the rules were refused")
		}
		return bytes.Contains(news[:n], []byte(lab.RulesLoaded))
	})
}

// reload counts from the first byte of the new files to the daemon's word that they are in force.
// Then it does the same for one more address in deny.always.
func reload(t lab.T, p plan) sampler {
	l := startPod(t, p)
	l.crowd(p.subjects)
	next := l.largeRevisions()
	return func() sample {
		const resetPeak = "5"
		l.must(os.WriteFile(fmt.Sprintf("/proc/%d/clear_refs", l.Egress.PID()), []byte(resetPeak), 0))
		rules := next()
		s := sample{elapsed: milliseconds(func() { l.apply(rules) })}
		s[memory] = l.mebibytes("VmHWM")
		rules[lab.DenyAlways] += "\n" + lab.Other + "\n"
		s[editTime] = milliseconds(func() { l.apply(rules) })
		rules[lab.DenyAlways] = l.rules()[lab.DenyAlways]
		l.apply(rules) // so that the next load changes only the feeds
		return s
	}
}

// largestFeeds loads feeds, replaces every entry, and restarts the daemon.
func largestFeeds(t lab.T, p plan) sampler {
	l := startPod(t, p)
	box := l.next().Activate(lab.DefaultAllow())
	revision := func(number int) lab.Rules {
		var addresses, names strings.Builder
		for i := range p.feedEntries / 2 {
			n := 11<<24 + 8*i + 4*(number%2) // no packet is ever sent to one
			fmt.Fprintf(&addresses, "%d.%d.%d.%d\n", byte(n>>24), byte(n>>16), byte(n>>8), byte(n))
			fmt.Fprintf(&names, "host%d.feed%d.test\n", i, number)
		}
		rules := l.rules()
		rules[lab.DenyAlways+".addresses"], rules[lab.DenyAlways+".names"] = addresses.String()+lab.Other+"\n", names.String()
		return rules
	}
	revisions := 0
	return func() sample {
		first, second := revision(revisions), revision(revisions+1)
		revisions += 2
		s := sample{}
		s[memory] = l.peakMebibytes(func() {
			s[elapsed] = milliseconds(func() { l.apply(first) })
			s[replaceTime] = milliseconds(func() { l.apply(second) })
			s[restartTime] = l.timeRestart()
		})
		box.Passes(lab.Web, 443)
		box.Dropped(lab.Other, 443)
		box.NXDomain(fmt.Sprintf("host0.feed%d.test", revisions-1))
		return s
	}
}

// peakMebibytes is the most that the container held during the work, apart from file cache.
// Without a container it is the peak resident size of the daemon's last process.
func (l *pod) peakMebibytes(work func()) float64 {
	if l.container == nil {
		work()
		return l.mebibytes("VmHWM")
	}
	over, stop := context.WithCancel(context.Background())
	defer stop()
	var peak int64
	var watching sync.WaitGroup
	watching.Go(func() {
		for ; over.Err() == nil; time.Sleep(5 * time.Millisecond) {
			peak = max(peak, l.container.Usage().Total())
		}
	})
	work()
	stop()
	watching.Wait()
	return float64(peak) / (1 << 20)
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
