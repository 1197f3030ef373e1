// Demo shows the real binary policing two sandboxes in the lab. It fails if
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
	} {
		fmt.Fprintf(out, "\n%d. %s\n\n", i+1, scene.title)
		scene.play()
	}
	fmt.Fprintln(out, "\nAll of that was real packets in throwaway namespaces. Try it yourself: make shell")
}

func (d *demo) say(format string, args ...any) { fmt.Fprintf(d.out, "   "+format+"\n", args...) }

// The outcomes of an attempt, as they are told.
const (
	answers    = "allowed"
	unresolved = "NXDOMAIN"
	dropped    = "dropped"
)

// try has a sandbox fetch a page from a name or address, and tells what happened.
func (d *demo) try(box *lab.Sandbox, host string, port int, want, why string) {
	got := attempt(box, host, port)
	d.say("%-8s -> %-19s %-9s %s", box.UID, lab.HostPort(host, port), got, why)
	if got != want {
		d.t.Fatalf("that should have been %q", want)
	}
}

func attempt(box *lab.Sandbox, host string, port int) string {
	address := host
	if strings.Trim(host, "0123456789.") != "" {
		answer := box.Lookup(host)
		if len(answer.Addresses()) == 0 {
			return answer.Code()
		}
		address = answer.Addresses()[0]
	}
	if outcome := box.TCP(address, port); outcome != lab.Passes {
		return string(outcome)
	}
	box.Get("https://" + lab.HostPort(host, port)).OK(host)
	return answers
}
