package cpu

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"testing/fstest"
	"testing/synctest"
	"time"
)

var halfACore = Limit{50 * time.Millisecond, 100 * time.Millisecond}

func TestReadLimit(t *testing.T) {
	const v1 = "sys/fs/cgroup/cpu/"
	for name, c := range map[string]struct {
		files map[string]string
		want  Limit
	}{
		"v2":           {map[string]string{"proc/self/cgroup": "0::/a\n", "sys/fs/cgroup/a/cpu.max": "50000 100000\n"}, halfACore},
		"v2, no limit": {map[string]string{"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "max 100000\n"}, Limit{}},
		"v1, mounted at the top": {map[string]string{
			"proc/self/cgroup": "3:cpuset:/b\n2:cpu,cpuacct:/a\n0::/\n", v1 + "cpu.cfs_quota_us": "50000\n", v1 + "cpu.cfs_period_us": "100000\n",
		}, halfACore},
		"v1, no limit": {map[string]string{"proc/self/cgroup": "1:cpu:/\n", v1 + "cpu.cfs_quota_us": "-1\n", v1 + "cpu.cfs_period_us": "100000\n"}, Limit{}},
		"no cgroups":   {},
	} {
		root := fstest.MapFS{}
		for path, text := range c.files {
			root[path] = &fstest.MapFile{Data: []byte(text)}
		}
		if got := ReadLimit(root); got != c.want {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}

func TestWithoutALimitNothingWaits(t *testing.T) {
	p := NewPacer(Limit{})
	if p.Charge("a", time.Hour) != 0 || p.Wait(t.Context(), "a", time.Hour) != nil || p.Yield(t.Context()) != nil {
		t.Error("work had to wait")
	}
}

// One simulated core serves the flooders whenever they need not wait, and a quiet subject every 10 ms.
func TestFloodersWaitAndTheQuietSubjectDoesNot(t *testing.T) {
	const step, length = 200 * time.Microsecond, 5 * time.Second
	for _, flooders := range []int{1, 4} {
		var now, used, usedBeforePeriod time.Duration
		p := newPacer(halfACore, func() time.Time { return time.Unix(0, int64(now)) }, func() time.Duration { return used })
		due := make([]time.Duration, flooders)
		for ; now < length; now += step {
			if now%halfACore.Period == 0 {
				if used-usedBeforePeriod > halfACore.Quota && now > halfACore.Period { // the first spends the savings
					t.Fatalf("%d flooders: the period before %v took %v", flooders, now, used-usedBeforePeriod)
				}
				usedBeforePeriod = used
			}
			if now%(10*time.Millisecond) == 0 {
				used += step
				if wait := p.Charge("quiet", step); wait != 0 {
					t.Fatalf("%d flooders: at %v the quiet subject waits %v", flooders, now, wait)
				}
			} else if i := int(now/step) % flooders; due[i] <= now {
				used += step
				due[i] = now + p.Charge(fmt.Sprint("noisy", i), step/2)
			}
		}
		if got := float64(used) / float64(length); got < 0.95*targetInCompany*halfACore.Cores() {
			t.Errorf("%d flooders: only %.2f cores were used", flooders, got)
		}
	}
}

// They share one core evenly, and their estimates are a fifth of the truth. So none starts out past its guarantee.
func TestManyFloodersWithLowEstimatesStayBelowTheLimit(t *testing.T) {
	const flooders, work, length = 30, 3 * time.Millisecond, time.Minute
	var now, used time.Duration
	p := newPacer(halfACore, func() time.Time { return time.Unix(0, int64(now)) }, func() time.Duration { return used })
	due := make([]time.Duration, flooders)
	for now < length {
		i := slices.Index(due, slices.Min(due))
		now = max(now, due[i]) + work
		used += work
		due[i] = now + p.Charge(fmt.Sprint("noisy", i), work/5)
	}
	if got := float64(used) / float64(now); got > 1.1*targetInCompany*halfACore.Cores() || p.Noisy() != flooders {
		t.Errorf("%.2f cores were used, and %d subjects count as noisy", got, p.Noisy())
	}
	if wait := p.Charge("quiet", 100*time.Microsecond); wait != 0 {
		t.Errorf("a quiet subject waits %v", wait)
	}
	if wait := p.backgroundWait(); wait > 10*time.Millisecond {
		t.Errorf("a step of a reload waits %v", wait)
	}
}

func TestAReloadPaysItsWholeDebtBesideABusySubject(t *testing.T) {
	var now, used time.Duration
	p := newPacer(halfACore, func() time.Time { return time.Unix(0, int64(now)) }, func() time.Duration { return used })
	p.backgroundWait()
	now, used = 30*time.Millisecond, 60*time.Millisecond // one long step, and the garbage collector
	if wait := p.Charge("busy", 2*time.Millisecond); wait != 0 {
		t.Errorf("a subject within its guarantee waits %v", wait)
	}
	if wait := p.backgroundWait(); wait < halfACore.Period/2 {
		t.Errorf("the next step waits %v", wait)
	}
}

func TestWaitAndYieldSleepOffTheProcessesDebt(t *testing.T) {
	for name, wait := range map[string]func(*Pacer, context.Context) error{
		"Yield": (*Pacer).Yield,
		"Wait":  func(p *Pacer, ctx context.Context) error { return p.Wait(ctx, "a", time.Second) },
	} {
		synctest.Test(t, func(t *testing.T) {
			var used time.Duration
			p := newPacer(halfACore, time.Now, func() time.Duration { return used })
			if err := p.Yield(t.Context()); err != nil {
				t.Fatal(err)
			}
			time.Sleep(sampleInterval)
			used += time.Second
			ended, cancel := context.WithCancel(t.Context())
			cancel()
			if wait(p, ended) == nil {
				t.Errorf("%s outlasted its context", name)
			}
			began := time.Now()
			if err := wait(p, t.Context()); err != nil || time.Since(began) != halfACore.Period {
				t.Errorf("%s took %v (%v), want one period", name, time.Since(began), err)
			}
		})
	}
}
