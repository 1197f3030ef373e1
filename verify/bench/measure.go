package main

import (
	"fmt"
	"slices"
	"strings"

	"fastlet-egress/verify/lab"
)

// An experiment takes samples from both contenders in turn, so that whatever
// else the machine does falls on both. There may be no reference.
type experiment struct {
	name            string
	ours, reference contender
	rows            []row
}

// A contender sets up a lab of its own.
type contender struct {
	name  string
	setUp func(lab.T) sampler
}

type sampler func() sample

type sample map[*quantity]float64

type quantity struct {
	unit         string
	moreIsBetter bool
}

type row struct {
	work     string
	quantity *quantity
	goal     goal
}

// goal is what we aim for. met gets our median, and how many times better it is than the reference's.
type goal struct {
	text string
	met  func(ours, advantage float64) bool
}

func times(factor float64) goal {
	return goal{fmt.Sprintf("%g×", factor), func(_, advantage float64) bool { return advantage >= factor }}
}

// noGoal is for a figure that is only reported.
var noGoal = goal{}

func atMost(limit float64) goal {
	return goal{fmt.Sprintf("≤ %g", limit), func(ours, _ float64) bool { return ours <= limit }}
}

func growsAtMost(factor float64) goal {
	return goal{fmt.Sprintf("%g×", 1/factor), func(_, advantage float64) bool { return advantage >= 1/factor }}
}

// results holds each quantity's samples, sorted.
type results map[*quantity][]float64

func (e experiment) measure(t lab.T, count int) (ours, reference results) {
	all := []results{{}, {}}
	samplers := []sampler{e.ours.setUp(t)}
	if e.reference.setUp != nil {
		samplers = append(samplers, e.reference.setUp(t))
	}
	for round := range count + 1 {
		for i, take := range samplers {
			for q, value := range take() {
				if round > 0 { // the first warms up
					all[i][q] = append(all[i][q], value)
					slices.Sort(all[i][q])
				}
			}
		}
	}
	return all[0], all[1]
}

const tableHead = "| Work | egress | Reference | Times better | Reach | |\n| --- | --- | --- | --- | --- | --- |\n"

func (e experiment) report(ours, reference results) string {
	var table strings.Builder
	for _, r := range e.rows {
		mine, theirs := ours[r.quantity], reference[r.quantity]
		var other, ratio string
		var advantage float64
		if len(theirs) > 0 {
			other = e.reference.name + ": " + spread(theirs, r.quantity)
			if advantage = median(theirs) / median(mine); r.quantity.moreIsBetter {
				advantage = 1 / advantage
			}
			if median(mine) > 0 && median(theirs) > 0 {
				ratio = fmt.Sprintf("%.2f", advantage)
			}
		}
		judged := median(mine)
		if r.quantity == lost {
			judged = slices.Max(mine) // one loss in any sample is a loss
		}
		var verdict string
		if r.goal.met != nil {
			verdict = map[bool]string{true: "met", false: "**missed**"}[r.goal.met(judged, advantage)]
		}
		fmt.Fprintf(&table, "| %s | %s | %s | %s | %s | %s |\n", r.work, spread(mine, r.quantity), other, ratio, r.goal.text, verdict)
	}
	return table.String()
}

func spread(sorted []float64, q *quantity) string {
	return fmt.Sprintf("%s %s (%s to %s)", figure(median(sorted)), q.unit, figure(sorted[0]), figure(sorted[len(sorted)-1]))
}

func median(sorted []float64) float64 { return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2 }

// percentile sorts the values, and returns the lowest that the given fraction of them do not exceed.
func percentile(values []float64, fraction float64) float64 {
	slices.Sort(values)
	return values[max(0, int(float64(len(values))*fraction+0.999)-1)]
}

func figure(value float64) string {
	switch {
	case value >= 100 || value == 0:
		return fmt.Sprintf("%.0f", value)
	case value >= 10:
		return fmt.Sprintf("%.1f", value)
	}
	return fmt.Sprintf("%.2f", value)
}
