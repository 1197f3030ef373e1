package lab

import (
	"os"
	"slices"
	"strings"
)

// These variables list optional kernel features, by their names in DISABLE_KERNEL_FEATURES.
const (
	// disableVar is passed on to every daemon, which must then do without the features.
	disableVar = "LAB_DISABLE"
	// missingVar says what the kernel really lacks. The daemon has to find that out by itself.
	missingVar = "LAB_MISSING"
)

// Lacks reports whether this run is meant to do without an optional kernel feature, such as "log".
func Lacks(feature string) bool {
	return slices.Contains(strings.Split(os.Getenv(disableVar)+","+os.Getenv(missingVar), ","), feature)
}

// Needs skips a test of optional kernel features in a run that is meant to do
// without one of them. Every other run expects the kernel to have them.
func Needs(t T, features ...string) {
	t.Helper()
	for _, feature := range features {
		if Lacks(feature) {
			t.Skipf("this run does without the kernel feature %s", feature)
		}
	}
}
