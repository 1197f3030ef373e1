package main

import (
	"fmt"
	"net/http"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"fastlet-egress/verify/lab"
)

// restart counts from the exec after a SIGKILL to the first healthy reply.
func restart(t lab.T, p plan) sampler {
	l := startPod(t, p)
	boxes := l.crowd(p.subjects)
	return func() sample {
		l.Egress.Kill()
		took := milliseconds(func() {
			l.Egress.Launch()
			for deadline := time.Now().Add(time.Minute); l.API.Get("/healthz").Status != http.StatusOK; time.Sleep(time.Millisecond) {
				if time.Now().After(deadline) {
					t.Fatalf("egress did not start")
				}
			}
		})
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
		for _, box := range boxes {
			box.RemoveBinding().OK()
		}
		l.Egress.Restart()
		for _, box := range boxes {
			box.Activate(typicalPolicy)
		}
		each := max(1, p.leases/len(boxes))
		var asking errgroup.Group
		asking.SetLimit(askersAtOnce)
		took := milliseconds(func() {
			for _, a := range askers {
				asking.Go(func() error {
					for range each {
						if name := fmt.Sprintf("n%d.%s", asked.Add(1), allowedZone); !a.ask(name, lab.Patience) {
							return fmt.Errorf("%s got no address", name)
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
