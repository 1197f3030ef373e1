package refresh

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects/leases"
)

func TestSlowNamesDelayOnlyTheirOwnSubject(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		memory := budget.New(256*budget.MiB, nil).Account(budget.Lookups)
		q := newQueue(memory)
		add := func(uid string, count int) {
			for n := range count {
				q.add(request{uid, denyUnasked, leases.Question{Name: policy.Name(fmt.Sprint(n, ".test"))}})
			}
			synctest.Wait()
		}
		answer := make(chan struct{})
		var quietServed atomic.Int64
		go q.run(t.Context(), func(_ context.Context, req request) {
			if req.uid == "quiet" {
				quietServed.Add(1)
			} else {
				<-answer
			}
		})
		for n := range 20 {
			add(fmt.Sprint("noisy", n), 3000)
		}
		if add("quiet", 100); quietServed.Load() != 100 {
			t.Errorf("%d of the quiet subject's 100 names were looked up", quietServed.Load())
		}
		close(answer)
		synctest.Wait()
		if memory.Held() != 0 || q.running.InUse() != 0 {
			t.Errorf("%s and %d lookups are still held", memory.Held(), q.running.InUse())
		}
	})
}
