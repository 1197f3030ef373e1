package main

import (
	"fmt"
	"math"
	"slices"
	"strings"
)

type row struct {
	work     string
	quantity *quantity
	goal     goal

	// baseline, if set, takes the reference's place. It is another quantity of our own samples.
	baseline     *quantity
	baselineName string
}

func newRow(work string, q *quantity, g goal) row { return row{work: work, quantity: q, goal: g} }

func (r row) against(name string, baseline *quantity) row {
	r.baselineName, r.baseline = name, baseline
	return r
}

// goal is what we aim for. met gets our samples, and how many times better they are than the reference's.
type goal struct {
	text     string
	relative bool
	met      func(ours []float64, advantage float64) bool
}

// noGoal is for a figure that is only reported.
var noGoal = goal{}

func times(factor float64) goal {
	return goal{fmt.Sprintf("%g×", math.Round(100*factor)/100), true, func(_ []float64, advantage float64) bool { return advantage >= factor }}
}

func atMost(limit float64) goal {
	return goal{fmt.Sprintf("≤ %g", limit), false, func(ours []float64, _ float64) bool { return median(ours) <= limit }}
}

// neverAbove is atMost for every sample.
func neverAbove(limit float64) goal {
	return goal{fmt.Sprintf("≤ %g", limit), false, func(ours []float64, _ float64) bool { return slices.Max(ours) <= limit }}
}

const tableHead = "| Work | egress | Reference | Times better | egress at 500m and 256 MiB | Reach | |\n| --- | --- | --- | --- | --- | --- | --- |\n"

func (e experiment) report(got results) string {
	judged := got[egressColumn]
	if e.contenders[egressColumn] == nil {
		judged = got[poolColumn]
	}
	var table strings.Builder
	for _, r := range e.rows {
		ours := judged.values[r.quantity]
		name, theirs, other := e.reference, got[referenceColumn].values[r.quantity], got[referenceColumn].cell(r.quantity)
		if r.baseline != nil {
			name, theirs, other = r.baselineName, judged.values[r.baseline], judged.cell(r.baseline)
		}
		if other != "" {
			other = name + ": " + other
		}
		advantage, compared := advantageOf(ours, theirs, r.quantity)
		var ratio string
		if compared {
			ratio = fmt.Sprintf("%.2f", advantage)
		}
		var verdict string
		switch {
		case r.goal.met == nil:
		case len(ours) == 0 || r.goal.relative && !compared:
			verdict = "**not measured**"
		case r.goal.met(ours, advantage):
			verdict = "met"
		default:
			verdict = "**missed**"
		}
		fmt.Fprintf(&table, "| %s | %s | %s | %s | %s | %s | %s |\n",
			r.work, got[egressColumn].cell(r.quantity), other, ratio, got[poolColumn].cell(r.quantity), r.goal.text, verdict)
	}
	return table.String()
}

// advantageOf is the median of the ratios within a round, as the machine's speed drifts between rounds.
func advantageOf(ours, theirs []float64, q *quantity) (advantage float64, compared bool) {
	if len(ours) == 0 || len(ours) != len(theirs) || min(slices.Min(ours), slices.Min(theirs)) <= 0 {
		return 0, false
	}
	ratios := make([]float64, len(ours))
	for round := range ratios {
		ratios[round] = theirs[round] / ours[round]
		if q.moreIsBetter {
			ratios[round] = 1 / ratios[round]
		}
	}
	return median(ratios), true
}

func (s series) cell(q *quantity) string {
	values := s.values[q]
	switch {
	case s.failed:
		return "**failed**"
	case len(values) == 0:
		return ""
	case slices.Min(values) == slices.Max(values):
		return figure(values[0]) + " " + q.unit
	}
	return fmt.Sprintf("%s %s (%s to %s)", figure(median(values)), q.unit, figure(slices.Min(values)), figure(slices.Max(values)))
}

func median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

// percentile returns the lowest value that the given fraction of the values do not exceed.
func percentile(values []float64, fraction float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return sorted[max(0, int(float64(len(sorted))*fraction+0.999)-1)]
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
