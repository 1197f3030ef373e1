package budget

import (
	"runtime"
	"runtime/debug"
	"runtime/metrics"
)

// Go lets garbage grow as large as the live heap. For a small heap that means many collections
// a second, and for a large one it nearly doubles the process's size.
const (
	leastGarbage      = 16 * MiB
	garbagePercent    = 50 // of the live heap
	mostGarbageFactor = 3  // the runtime also scales its smallest heap, of 4 MiB, by the percentage
)

// TuneCollector sets the garbage collector's percentage after each collection, for the
// rest of the process's life. The budget's limit on the heap still comes first.
func TuneCollector() { tuneCollector(0) }

func tuneCollector(current int) {
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(live)
	percent := collectorPercent(Bytes(live[0].Value.Uint64()))
	if percent != current { // setting it stops the world
		debug.SetGCPercent(percent)
	}
	// Nothing refers to this object, so the next collection runs its cleanup.
	runtime.AddCleanup(new(*int), tuneCollector, percent)
}

// collectorPercent is rounded down to tens, so that it seldom changes.
func collectorPercent(live Bytes) int {
	percent := int(100 * leastGarbage / max(live, 1))
	return min(max(percent/10*10, garbagePercent), 100*mostGarbageFactor)
}
