package budget

import "testing"

func TestGarbageIsBoundedByTheLiveHeap(t *testing.T) {
	for live, want := range map[Bytes]int{0: 300, 8 * MiB: 200, 16 * MiB: 100, 25 * MiB: 60, 100 * MiB: 50} {
		if got := collectorPercent(live); got != want {
			t.Errorf("a live heap of %s gets %d%%, want %d%%", live, got, want)
		}
	}
}
