package main

import (
	"strings"
	"testing"
	"time"

	"fastlet-egress/verify/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

// The rows have to work. How fast is not for a test to say.
func TestEveryRowMeasures(t *testing.T) {
	p := plan{samples: 1, duration: 50 * time.Millisecond, subjects: 3}
	for _, r := range rows(p) {
		t.Run(r.name, func(t *testing.T) {
			t.Parallel()
			for _, samples := range measure(t, r, p) {
				if len(samples) != 1 || samples[0] <= 0 {
					t.Errorf("samples: %v", samples)
				}
			}
		})
	}
}

func TestReport(t *testing.T) {
	var out strings.Builder
	report(&out, row{"work", "ms", []contender{{name: "egress"}, {name: "other"}}}, [][]float64{{1, 3, 200}, {1, 1, 3, 9}})
	const want = "work egress median 3.00 ms (1.00 to 200) work other median 2.00 ms (1.00 to 9.00) ours is 1.50 times this"
	if got := strings.Join(strings.Fields(out.String()), " "); got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
}
