package main

import (
	"slices"
	"testing"
	"time"

	"fastlet-egress/verify/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

// The experiments have to work. How fast is not for a test to say.
func TestEveryRowIsMeasured(t *testing.T) {
	p := plan{duration: 250 * time.Millisecond, changes: 1, subjects: 2, leases: 4, ruleLines: 10, idleConnections: 50}
	for _, e := range slices.Concat(experiments(p), growth(p)[3:]) {
		if e.reference.name == "mitmproxy" {
			continue // only "make bench" installs it, and our side is the same as beside HAProxy
		}
		t.Run(e.name, func(t *testing.T) {
			t.Parallel()
			ours, _ := e.measure(t, 1)
			for _, r := range e.rows {
				mayBeZero := r.quantity == lost || r.quantity == memoryEach // a few connections can fit in free memory
				if got := ours[r.quantity]; len(got) != 1 || got[0] <= 0 && !mayBeZero {
					t.Errorf("%s: samples %v", r.work, got)
				}
			}
		})
	}
}

func TestReport(t *testing.T) {
	e := experiment{reference: contender{name: "other"}, rows: []row{
		{"time", elapsed, times(1)}, {"rate", rate, times(2)}, {"lost", lost, atMost(0)},
	}}
	got := e.report(results{elapsed: {1, 3, 200}, rate: {40}, lost: {0, 0, 1}}, results{elapsed: {1, 1, 3, 9}, rate: {20}})
	const want = "| time | 3.00 ms (1.00 to 200) | other: 2.00 ms (1.00 to 9.00) | 0.67 | 1× | **missed** |\n" +
		"| rate | 40.0 /s (40.0 to 40.0) | other: 20.0 /s (20.0 to 20.0) | 2.00 | 2× | met |\n" +
		"| lost | 0 lookups (0 to 1.00) |  |  | ≤ 0 | **missed** |\n"
	if got != want {
		t.Errorf("got\n%swant\n%s", got, want)
	}
}
