package main

import (
	"fmt"
	"net/http"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"fastlet-egress/verify/lab"
)

// timeRestart counts from the exec after a SIGKILL to the first healthy reply.
func (l *pod) timeRestart() (ms float64) {
	l.Egress.Kill()
	return milliseconds(func() {
		l.Egress.Launch()
		l.await("egress is healthy", func() bool { return l.API.Get("/healthz").Status == http.StatusOK })
	})
}

// await is Lab.Eventually for what is timed: it looks every millisecond, and has patience for a large load.
func (l *pod) await(what string, holds func() bool) {
	for deadline := time.Now().Add(3 * time.Minute); !holds(); time.Sleep(time.Millisecond) {
		if !l.Egress.Running() || time.Now().After(deadline) {
			l.t.Fatalf("egress has ended, or it took too long until: %s", what)
		}
	}
}

func restart(t lab.T, p plan) sampler {
	l := startPod(t, p)
	boxes := l.crowd(p.subjects)
	return func() sample {
		took := l.timeRestart()
		if active := l.Metric("egress_subjects", `state="active"`); int(active) != len(boxes) {
			t.Fatalf("%.0f of %d subjects were adopted", active, len(boxes))
		}
		return sample{elapsed: took}
	}
}

// idleMemory is the resident size of a new daemon that only the Fastlet's probes reach.
func idleMemory(t lab.T, p plan) sampler {
	l := startPod(t, p)
	l.Fastlet(time.Second)
	return func() sample {
		l.Egress.Restart()
		time.Sleep(p.duration)
		return sample{memory: l.mebibytes("VmRSS")}
	}
}

// loadedMemory gives every lease a name and an address of its own, in a new daemon with new subjects.
func loadedMemory(t lab.T, p plan) sampler {
	const askersAtOnce = 64
	l := startPod(t, p)
	boxes := l.crowd(p.subjects)
	askers := make([]asker, len(boxes))
	for i, box := range boxes {
		askers[i] = l.asker(box)
	}
	var asked atomic.Int64
	return func() sample {
		if asked.Load() > 0 {
			for _, box := range boxes {
				box.RemoveBinding().OK()
			}
			l.Egress.Restart()
			for _, box := range boxes {
				box.Activate(typicalPolicy)
			}
		}
		each := max(1, p.leases/len(boxes))
		var asking errgroup.Group
		asking.SetLimit(askersAtOnce)
		took := milliseconds(func() {
			for _, a := range askers {
				asking.Go(func() error {
					for range each {
						if err := a.ask(fmt.Sprintf("n%d.%s", asked.Add(1), allowedZone)); err != nil {
							return err
						}
					}
					return nil
				})
			}
			l.must(asking.Wait())
		})
		time.Sleep(2 * p.duration) // the books are stored within a second
		if held := l.Metric("egress_leases"); int(held) != each*len(boxes) {
			t.Fatalf("%.0f leases are held, want %d", held, each*len(boxes))
		}
		return sample{memory: l.mebibytes("VmRSS"), elapsed: took}
	}
}
