// Bench measures the real binary in the lab, each kind of work beside the best
// program that does the same, and prints one table. docs/performance.md has the method.
package main

import (
	"flag"
	"fmt"
	"os"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"time"

	"fastlet-egress/verify/lab"
)

// plan is how hard to measure.
type plan struct {
	samples  int
	duration time.Duration // of one sample of a rate
	changes  int           // in one sample of the API's times

	subjects, leases int
	ruleLines        int // half ranges, half names
	idleConnections  int

	// oneSlot puts all subjects behind one routed veth. A bridge has at most 1,023
	// ports, and a machine's neighbour table about as many entries.
	oneSlot bool

	cgroups []string
}

func main() {
	p := plan{changes: 100, idleConnections: 400}
	only := regexp.MustCompile("")
	flag.IntVar(&p.samples, "samples", 7, "samples of each row, after one to warm up")
	flag.DurationVar(&p.duration, "duration", time.Second, "length of one sample of a rate")
	flag.IntVar(&p.subjects, "subjects", 250, "subjects in the pod")
	flag.IntVar(&p.leases, "leases", 25_000, "leases, over all subjects")
	flag.IntVar(&p.ruleLines, "rules", 200_000, "lines that are reloaded: half ranges, half names")
	flag.TextVar(only, "only", regexp.MustCompile(""), "run only the experiments whose name matches this `regexp`")
	grow := flag.Bool("grow", false, "compare ten times the load with the load itself, in place of the references")
	cgroups := flag.String("cgroups", "", "comma-separated cgroup `folders` to run the daemon in")
	flag.Parse()
	p.cgroups = strings.FieldsFunc(*cgroups, func(r rune) bool { return r == ',' })

	all := experiments(p)
	if *grow {
		all = growth(p)
	}
	selected := slices.DeleteFunc(slices.Clone(all), func(e experiment) bool { return !only.MatchString(e.name) })
	if min(p.samples, p.subjects, p.leases, p.ruleLines) < 1 || p.duration <= 0 || len(selected) == 0 || flag.NArg() > 0 {
		fmt.Fprintln(os.Stderr, "bench: numbers must be positive, there are no arguments, and -only must match one of:")
		for _, e := range all {
			fmt.Fprintln(os.Stderr, "\t"+e.name)
		}
		os.Exit(2)
	}
	lab.Program("make bench", func(t lab.T) {
		fmt.Printf("%d cores, shared by the load, the lab and both contenders. Median (lowest to highest) of %d samples.\n\n", runtime.NumCPU(), p.samples)
		fmt.Print(tableHead)
		for _, e := range selected {
			if !lab.Scope(func(t lab.T) { fmt.Print(e.report(e.measure(t, p.samples))) }) {
				t.Errorf("%s was not measured", e.name)
			}
		}
	})
}
