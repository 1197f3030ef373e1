// Demo shows the real binary policing sandboxes in the lab. It fails if
// anything turns out other than it tells.
package main

import (
	"fmt"
	"io"
	"os"
	"strings"

	"fastlet-egress/verify/lab"
)

func main() {
	lab.Program("make demo", func(t lab.T) { play(t, os.Stdout) })
}

// demo is the stage. Each scene finds it as the one before left it.
type demo struct {
	*lab.Lab
	t   lab.T
	out io.Writer

	fastlet          *lab.Fastlet
	rules            lab.Rules
	builder, browser *lab.Sandbox
}

func play(t lab.T, out io.Writer) {
	d := &demo{Lab: lab.New(t), t: t, out: out}
	for i, scene := range []struct {
		title string
		play  func()
	}{
		{"A pod starts with the shipped baseline", d.start},
		{"Two sandboxes, two policies", d.twoPolicies},
		{"The operator's rules outrank every policy", d.operatorRules},
		{"A ConfigMap edit takes effect at once", d.goodEdit},
		{"A bad edit is refused, and the old rules stay", d.badEdit},
		{"One running sandbox is locked down in three phases", d.threePhases},
		{"A sandbox uses a token that it never holds", d.credentials},
		{"Why was that blocked?", d.whyBlocked},
	} {
		fmt.Fprintf(out, "\n%d. %s\n\n", i+1, scene.title)
		scene.play()
	}
	fmt.Fprintln(out, "\nAll of that was real packets in throwaway namespaces. Try it yourself: make shell")
}

func (d *demo) say(format string, args ...any) {
	fmt.Fprintln(d.out, strings.TrimRight(fmt.Sprintf("   "+format, args...), " \n"))
}

// The outcomes of an attempt, as they are told.
const (
	answers    = "allowed"
	unresolved = "NXDOMAIN"
	refused    = "REFUSED"
	dropped    = "dropped"
)

// try has a sandbox fetch a page from a name or address, and tells what happened.
func (d *demo) try(box *lab.Sandbox, host string, port int, want, why string) {
	address := host
	if strings.Trim(host, "0123456789.") != "" {
		answer := box.Lookup(host)
		if len(answer.Addresses()) == 0 {
			if answer.Code() != want {
				d.t.Fatalf("%s: %s got %s, and should have been %s", box.UID, host, answer.Code(), want)
			}
			d.tell(box, lab.HostPort(host, port), want, why)
			return
		}
		address = answer.Addresses()[0]
	}
	switch want {
	case answers:
		box.Served(host, address, port)
	case dropped:
		box.Dropped(address, port)
	default:
		d.t.Fatalf("%s: %s resolved, and should have got %s", box.UID, host, want)
	}
	d.tell(box, lab.HostPort(host, port), want, why)
}

func (d *demo) tell(box *lab.Sandbox, target, outcome, why string) {
	d.say("%-8s -> %-19s %-9s %s", box.UID, target, outcome, why)
}
