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

// cycle is one life of the last subject.
type cycle struct{ bind, replace, remove func() }

func (c cycle) sample(count int) sample {
	const settle = 20 * time.Millisecond // for what the kernel and the daemon do after a removal
	var bind, replace, remove []float64
	for range count {
		time.Sleep(settle)
		bind, replace, remove = append(bind, milliseconds(c.bind)), append(replace, milliseconds(c.replace)), append(remove, milliseconds(c.remove))
	}
	return sample{
		bindTime: percentile(bind, 0.5), bindAtOnce: percentile(bind, 0.5), bindTail: percentile(bind, 0.99),
		replaceTime: percentile(replace, 0.5), removeTime: percentile(remove, 0.5),
	}
}

// apiChanges binds with three calls: the binding and both hooks.
func apiChanges(t lab.T, p plan) sampler {
	l := startPod(t, p)
	l.crowd(p.subjects - 1)
	box, lives := l.next(), 0
	return func() sample {
		return cycle{
			bind: func() {
				lives++
				box = box.Reset(fmt.Sprint("life", lives)).Activate(typicalPolicy)
			},
			replace: func() { box.PutPolicy(otherPolicy).OK() },
			remove:  func() { box.RemoveBinding().OK() },
		}.sample(p.changes)
	}
}

// scriptedChanges lets the daemon build the table and stops it. Then one run of
// nft stands for each of its transactions, with the rules that it had made.
func scriptedChanges(t lab.T, p plan) sampler {
	l := startPod(t, p)
	l.crowd(p.subjects - 1)
	box := l.next()
	box.SetBinding(typicalPolicy).OK()
	denying := l.listSubject(box)
	first := l.listSubject(box.Activate(typicalPolicy))
	box.PutPolicy(otherPolicy).OK()
	second := l.listSubject(box)
	box.RemoveBinding().OK()
	l.Egress.Stop()

	run := func(name, script string) func() {
		file := l.write(name, script)
		return func() { l.Nft("-f", file) }
	}
	denyFirst := run("deny.nft", denying.define+denying.elements("add"))
	added := first
	added.members = slices.DeleteFunc(slices.Clone(first.members), func(m listedMember) bool { return slices.Contains(denying.members, m) })
	activate := run("activate.nft", denying.empty+first.define+added.elements("add"))
	c := cycle{
		bind:    func() { denyFirst(); activate() },
		replace: run("replace.nft", first.empty+second.define),
		remove:  run("remove.nft", second.elements("delete")+second.empty+second.deleteChain),
	}
	atOnce := c
	atOnce.bind = run("bind.nft", first.define+first.elements("add"))
	return func() sample {
		s := c.sample(max(1, p.changes/10))
		s[bindAtOnce] = atOnce.sample(max(1, p.changes/10))[bindAtOnce]
		return s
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
