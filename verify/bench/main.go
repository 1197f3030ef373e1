// Bench measures the real binary in the lab, and prints a line for each row.
package main

import (
	"flag"
	"fmt"
	"io"
	"os"
	"regexp"
	"runtime"
	"slices"
	"time"

	"fastlet-egress/verify/lab"
)

// A row is one kind of work. Its first contender is ours; any others are
// references, which take their samples in turn with it.
type row struct {
	name       string
	unit       string
	contenders []contender
}

// A contender sets up a lab of its own, and returns what takes one sample.
type contender struct {
	name  string
	setUp func(lab.T, plan) (sample func() float64)
}

// plan is how hard to measure.
type plan struct {
	samples  int
	duration time.Duration // of one sample of a rate
	subjects int
}

func rows(p plan) []row {
	return []row{
		{"cached lookups", "a second", []contender{{"egress", cachedLookups}}},
		{"new-name lookups", "a second", []contender{{"egress", newNameLookups}}},
		{fmt.Sprint("bind and activate subject ", p.subjects), "ms", []contender{{"egress", activation}}},
		{"idle memory", "MiB", []contender{{"egress", idleMemory}}},
	}
}

func main() {
	var p plan
	only := regexp.MustCompile("")
	flag.IntVar(&p.samples, "samples", 9, "samples of each row, after one to warm up")
	flag.DurationVar(&p.duration, "duration", time.Second, "length of one sample of a rate")
	flag.IntVar(&p.subjects, "subjects", 250, "subjects in the pod")
	flag.TextVar(only, "rows", regexp.MustCompile(""), "measure only the rows that match this `regexp`")
	flag.Parse()
	selected := slices.DeleteFunc(rows(p), func(r row) bool { return !only.MatchString(r.name) })
	if p.samples < 1 || p.subjects < 1 || p.duration <= 0 || len(selected) == 0 || flag.NArg() > 0 {
		fmt.Fprintln(os.Stderr, "bench: numbers must be positive, -rows must match a row, and there are no arguments")
		os.Exit(2)
	}
	lab.Program("make bench", func(t lab.T) {
		fmt.Printf("%d cores, shared by the load, the lab and the daemon; %d samples a row\n\n", runtime.NumCPU(), p.samples)
		for _, r := range selected {
			if !lab.Scope(func(t lab.T) { report(os.Stdout, r, measure(t, r, p)) }) {
				t.Errorf("%s was not measured", r.name)
			}
		}
	})
}

// measure returns each contender's samples, sorted.
func measure(t lab.T, r row, p plan) [][]float64 {
	samplers := make([]func() float64, len(r.contenders))
	for i, c := range r.contenders {
		samplers[i] = c.setUp(t, p)
		samplers[i]()
	}
	samples := make([][]float64, len(samplers))
	for range p.samples {
		for i, sample := range samplers {
			samples[i] = append(samples[i], sample())
		}
	}
	for _, s := range samples {
		slices.Sort(s)
	}
	return samples
}

func report(out io.Writer, r row, samples [][]float64) {
	for i, s := range samples {
		fmt.Fprintf(out, "%-30s %-8s median %8s %-9s (%s to %s)",
			r.name, r.contenders[i].name, figure(median(s)), r.unit, figure(s[0]), figure(s[len(s)-1]))
		if i > 0 {
			fmt.Fprintf(out, "  ours is %.2f times this", median(samples[0])/median(s))
		}
		fmt.Fprintln(out)
	}
}

func median(sorted []float64) float64 { return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2 }

func figure(value float64) string {
	if value >= 100 {
		return fmt.Sprintf("%.0f", value)
	}
	return fmt.Sprintf("%.2f", value)
}
