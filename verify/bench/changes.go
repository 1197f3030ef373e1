package main

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"fastlet-egress/verify/lab"
)

var otherPolicy = lab.DefaultDeny(lab.Allow("npm.test"), lab.Allow("*."+allowedZone), lab.Deny("198.51.100.7"), lab.Allow("198.51.100.0/24"))

// restTime is long enough for all that the daemon and the kernel do after a removal.
const restTime = 500 * time.Millisecond

// apiChanges gives one life to each of many rested slots, and then as many lives to one slot.
// Neither series has a pause. A bind is three calls: the binding and both hooks.
func apiChanges(t lab.T, p plan) sampler {
	l := startPod(t, p)
	l.crowd(p.subjects - 1)
	slots, askers := make([]*lab.Sandbox, p.lives), make([]asker, p.lives)
	for i := range slots {
		slots[i] = l.next()
		askers[i] = l.asker(slots[i])
	}
	lives, lastRemoval := 0, time.Time{}
	return func() sample {
		var rested, reused, replace, remove []float64
		live := func(slot int) (bindTime float64) {
			lives++
			box := slots[slot].Reset(fmt.Sprint("life", lives))
			bindTime = milliseconds(func() { box.Activate(typicalPolicy) })
			l.must(askers[slot].ask(originName)) // leaves a flow and a lease for the removal
			replace = append(replace, milliseconds(func() { box.PutPolicy(otherPolicy).OK() }))
			remove = append(remove, milliseconds(func() { box.RemoveBinding().OK() }))
			return bindTime
		}
		time.Sleep(time.Until(lastRemoval.Add(restTime)))
		for slot := range slots {
			rested = append(rested, live(slot))
		}
		for range slots {
			reused = append(reused, live(len(slots)-1))
		}
		lastRemoval = time.Now()
		return sample{
			bindTime: median(rested), rebindTime: median(reused), bindTail: percentile(slices.Concat(rested, reused), 0.99),
			replaceTime: median(replace), removeTime: median(remove),
		}
	}
}

// scriptedChanges lets the daemon build the table and stops it. Then one run of
// nft stands for each change, with the rules that the daemon had made.
func scriptedChanges(t lab.T, p plan) sampler {
	l := startPod(t, p)
	l.crowd(p.subjects - 1)
	box := l.next()
	first := l.listSubject(box.Activate(typicalPolicy))
	box.PutPolicy(otherPolicy).OK()
	second := l.listSubject(box)
	box.RemoveBinding().OK()
	l.Egress.Stop()

	steps := []struct {
		quantity *quantity
		script   string
	}{
		{bindTime, l.write("bind.nft", first.define+first.elements("add"))},
		{replaceTime, l.write("replace.nft", first.empty+second.define)},
		{removeTime, l.write("remove.nft", second.elements("delete")+second.empty+second.deleteChain)},
	}
	return func() sample {
		took := map[*quantity][]float64{}
		for range max(1, p.lives/10) {
			for _, step := range steps {
				took[step.quantity] = append(took[step.quantity], milliseconds(func() { l.Nft("-f", step.script) }))
			}
		}
		return sample{bindTime: median(took[bindTime]), replaceTime: median(took[replaceTime]), removeTime: median(took[removeTime])}
	}
}

// listedSubject is nft's commands for one subject.
type listedSubject struct {
	define, empty, deleteChain string
	members                    []listedMember
}

type listedMember struct{ set, element string }

var (
	listedObject   = regexp.MustCompile(`(?ms)^\t(set|map|chain) (\S+) \{$.*?^\t\}$`)
	listedElements = regexp.MustCompile(`(?s)elements = \{(.*?)\}`)
	afterKey       = regexp.MustCompile(` (: jump|comment) .*`)
)

func (l *pod) listSubject(box *lab.Sandbox) (s listedSubject) {
	chain := "subj_s_" + box.UID
	mac := strings.Fields(box.MustRun("ip", "-brief", "link", "show", "eth0"))[2]
	for _, table := range []string{"inet " + lab.Table, "bridge " + lab.Table} {
		for _, object := range listedObject.FindAllStringSubmatch(l.Nft("list table "+table), -1) {
			text, name := object[0], object[2]
			switch listed := listedElements.FindStringSubmatch(text); {
			case name == chain:
				s.empty, s.deleteChain = fmt.Sprintf("flush chain %s %s\n", table, name)+s.empty, fmt.Sprintf("delete chain %s %s\n", table, name)
				s.define += fmt.Sprintf("table %s {\n%s\n}\n", table, text)
			case strings.HasPrefix(name, chain+"_"):
				s.empty += fmt.Sprintf("delete set %s %s\n", table, name)
				s.define += fmt.Sprintf("table %s {\n%s\n}\n", table, text)
			case listed != nil && !strings.Contains(text, "dynamic"):
				for element := range strings.SplitSeq(listed[1], ",") {
					if words := strings.Fields(element); slices.Contains(words, box.IP) || slices.Contains(words, `"`+box.Veth+`"`) || slices.Contains(words, mac) {
						s.members = append(s.members, listedMember{table + " " + name, strings.TrimSpace(element)})
					}
				}
			}
		}
	}
	return s
}

func (s listedSubject) elements(verb string) (script string) {
	for _, m := range s.members {
		if verb == "delete" {
			m.element = afterKey.ReplaceAllString(m.element, "")
		}
		script += fmt.Sprintf("%s element %s { %s }\n", verb, m.set, m.element)
	}
	return script
}
