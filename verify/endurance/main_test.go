// Package endurance holds the daemon to its promises over thousands of changes.
//
// SOAK=1 makes every run longer, and SEED picks another sequence of changes.
package endurance

import (
	"math/rand/v2"
	"os"
	"strconv"
	"testing"

	"fastlet-egress/verify/lab"
)

// The race detector would double the time of these tests, slow the flood and
// distort the heap figures. The other packages look for races.
func TestMain(m *testing.M) { lab.MainWithoutRace(m) }

// counted is how often a test does something: quick times, or soak times under SOAK.
func counted(quick, soak int) int {
	if os.Getenv("SOAK") == "1" {
		return soak
	}
	return quick
}

func seeded(t *testing.T) *rand.Rand {
	t.Helper()
	var seed uint64
	if text := os.Getenv("SEED"); text != "" {
		var err error
		if seed, err = strconv.ParseUint(text, 10, 64); err != nil {
			t.Fatalf("SEED: %v", err)
		}
	}
	return rand.New(rand.NewPCG(seed, 0))
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
