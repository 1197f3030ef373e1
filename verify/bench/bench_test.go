package main

import (
	"regexp"
	"slices"
	"testing"
	"time"

	"fastlet-egress/verify/lab"
)

func TestMain(m *testing.M) { lab.MainWithoutRace(m) }

// The experiments have to work. How fast is not for a test to say.
func TestEveryRowIsMeasured(t *testing.T) {
	p := plan{duration: 20 * time.Millisecond, lives: 1, subjects: 2, leases: 4, ruleLines: 10, feedEntries: 10, idleConnections: 2, requests: 2 * connectionsAtOnce}
	unlimited := regexp.MustCompile("egress|reference")
	// Only "make bench" installs mitmproxy. The other experiments here repeat the code of one that is run.
	repeats := regexp.MustCompile("mitmproxy|lookups-denied|quiet-(alone|cached|tcp|download|handshakes|requests)|relay-download")
	for _, e := range slices.Concat(experiments(p), growth(p)[3:]) {
		if repeats.MatchString(e.name) {
			continue
		}
		t.Run(e.name, func(t *testing.T) {
			t.Parallel()
			e.rounds = rounds{counted: 1}
			if e.contenders[egressColumn] == nil {
				e.contenders[egressColumn] = p.contender(e.method) // cgroups need root
			}
			got := e.measure(unlimited)
			if got.failed() {
				t.Fatal("a contender failed")
			}
			for _, r := range e.rows {
				if values := got[egressColumn].values[r.quantity]; len(values) != 1 {
					t.Errorf("%s: samples %v", r.work, values)
				}
			}
		})
	}
}

func TestAFailedContenderLeavesTheOthersToBeReported(t *testing.T) {
	giving := func(samples ...sample) contender {
		return func(t lab.T) sampler {
			return func() (next sample) {
				if len(samples) == 0 {
					t.Fatalf("this failure is part of the test")
				}
				next, samples = samples[0], samples[1:]
				return next
			}
		}
	}
	e := experiment{
		reference: "other", rounds: rounds{warmUp: 1, counted: 3},
		contenders: [columnCount]contender{
			giving(sample{elapsed: 999}, sample{elapsed: 1, rate: 40, lost: 0, editTime: 1}, sample{elapsed: 200, rate: 40, lost: 1, editTime: 1}, sample{elapsed: 3, rate: 40, lost: 0, editTime: 1}),
			giving(nil, sample{elapsed: 2, rate: 20}, sample{elapsed: 2, rate: 20}, sample{elapsed: 2, rate: 20}),
			giving(nil, sample{elapsed: 1}),
		},
		rows: []row{
			newRow("time", elapsed, times(1)), newRow("rate", rate, times(2)), newRow("lost", lost, neverAbove(0)),
			newRow("edit", editTime, times(3)).against("load", elapsed), newRow("absent", memory, atMost(1)),
		},
	}
	const want = "| time | 3.00 ms (1.00 to 200) | other: 2.00 ms | 0.67 | **failed** | 1× | **missed** |\n" +
		"| rate | 40.0 /s | other: 20.0 /s | 2.00 | **failed** | 2× | met |\n" +
		"| lost | 0 lookups (0 to 1.00) |  |  | **failed** | ≤ 0 | **missed** |\n" +
		"| edit | 1.00 ms | load: 3.00 ms (1.00 to 200) | 3.00 | **failed** | 3× | met |\n" +
		"| absent |  |  |  | **failed** | ≤ 1 | **not measured** |\n"
	if got := e.report(e.measure(regexp.MustCompile(""))); got != want {
		t.Errorf("got\n%swant\n%s", got, want)
	}
}
