package dns

import (
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

func TestAFloodShrinksItsOwnQuotaWhileItLasts(t *testing.T) {
	now := time.Unix(1, 0)
	q := newQuota(queryLimits(Config{QueriesPerSubject: 256}), prometheus.NewCounter(prometheus.CounterOpts{Name: "refused"}), func() time.Time { return now })
	granted := func(uid string, tries int) (count int) {
		for range tries {
			if q.take(uid) {
				count++
			}
		}
		for range count {
			q.release(uid)
		}
		return count
	}
	for i, step := range []struct {
		after       time.Duration
		uid         string
		tries, want int
	}{
		{0, "burst", 1000, 256}, {0, "burst", 300, 256},
		{0, "flood", 3000, 256}, {0, "flood", 300, 16}, {0, "quiet", 300, 256},
		{floodWindow, "flood", 3000, 16}, {floodWindow, "flood", 100, 16}, {floodWindow, "flood", 300, 256},
		{0, "flood", 3000, 256}, {time.Hour, "flood", 300, 256},
	} {
		now = now.Add(step.after)
		if got := granted(step.uid, step.tries); got != step.want {
			t.Errorf("step %d: %s got %d places, want %d", i, step.uid, got, step.want)
		}
	}
}
