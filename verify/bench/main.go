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
	"time"

	"fastlet-egress/verify/lab"
)

// plan is how hard to measure.
type plan struct {
	samples  int
	duration time.Duration // of one sample of a rate
	lives    int           // of a subject, in one sample of the API's times

	subjects, leases int
	ruleLines        int // half ranges, half names
	feedEntries      int // half addresses, half names
	idleConnections  int

	// requests, unless zero, ends a sample of h2load in place of the duration. It is for
	// tests: h2load never stops if a short duration is over before it has connected.
	requests int

	// oneSlot puts all subjects behind one routed veth. A bridge has at most 1,023
	// ports, and a machine's neighbour table about as many entries.
	oneSlot bool

	// limited runs the daemon under poolLimits.
	limited bool
}

func main() {
	p := plan{lives: 30, idleConnections: 400}
	only, columns := regexp.MustCompile(""), regexp.MustCompile("")
	flag.IntVar(&p.samples, "samples", 5, "samples of most rows; slow rows take fewer, and short ones more")
	flag.DurationVar(&p.duration, "duration", time.Second, "length of one sample of a rate")
	flag.IntVar(&p.subjects, "subjects", 250, "subjects in the pod")
	flag.IntVar(&p.leases, "leases", 25_000, "leases, over all subjects")
	flag.IntVar(&p.ruleLines, "rules", 200_000, "lines that are reloaded: half ranges, half names")
	flag.IntVar(&p.feedEntries, "entries", 1_000_000, "entries of the largest feeds: half addresses, half names")
	flag.TextVar(only, "only", regexp.MustCompile(""), "run only the experiments whose name matches this `regexp`")
	flag.TextVar(columns, "columns", regexp.MustCompile(""), "measure only the columns that match this `regexp`: egress, reference, pool")
	grow := flag.Bool("grow", false, "compare ten times the load with the load itself, in place of the references")
	flag.Parse()

	all := experiments(p)
	if *grow {
		all = growth(p)
	}
	selected := slices.DeleteFunc(slices.Clone(all), func(e experiment) bool { return !only.MatchString(e.name) })
	if min(p.samples, p.subjects, p.leases, p.ruleLines, p.feedEntries) < 1 || p.duration <= 0 || len(selected) == 0 || flag.NArg() > 0 {
		fmt.Fprintln(os.Stderr, "bench: numbers must be positive, there are no arguments, and -only must match one of:")
		for _, e := range all {
			fmt.Fprintln(os.Stderr, "\t"+e.name)
		}
		os.Exit(2)
	}
	lab.Program("make bench", func(t lab.T) {
		began := time.Now()
		fmt.Printf("%d cores, shared by the load, the lab and the contenders. Each cell is a median (lowest to highest).\n\n", runtime.NumCPU())
		fmt.Print(tableHead)
		for _, e := range selected {
			got := e.measure(columns)
			fmt.Print(e.report(got))
			if got.failed() {
				t.Errorf("%s was not measured in full", e.name)
			}
		}
		fmt.Printf("\nThe run took %v.\n", time.Since(began).Round(time.Second))
	})
}
