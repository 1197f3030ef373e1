package refresh

import (
	"context"
	"sync"

	"fastlet-egress/internal/background"
	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/policy"
)

// requestCost is a waiting request. Its name belongs to a policy or a lease book.
var requestCost = budget.Cost{Heap: 160}

// queue keeps each subject's requests apart, so that a subject with many names,
// or with names whose servers never answer, delays only its own lookups.
type queue struct {
	waiting, running *budget.Quota
	wake             background.Wakeup

	mu       sync.Mutex // guards subjects, and is taken before the quotas' locks
	subjects map[string]*subjectQueue
}

type subjectQueue struct {
	queued       map[request]bool
	urgent, rest []request
}

func newQueue(memory *budget.Account) *queue {
	return &queue{
		waiting: budget.NewQuota(budget.Limits{Total: 4 * policy.MaxRules, Minimum: 16, Guaranteed: 256, Max: policy.MaxRules, Account: memory, UnitCost: requestCost}),
		running: budget.NewQuota(budget.Limits{Total: 128, Guaranteed: 2, Max: 8}),
		wake:    background.NewWakeup(), subjects: map[string]*subjectQueue{},
	}
}

// add never waits.
func (q *queue) add(req request) {
	q.mu.Lock()
	defer q.mu.Unlock()
	s := q.subjects[req.uid]
	if s == nil {
		s = &subjectQueue{queued: map[request]bool{}}
	}
	if s.queued[req] || q.waiting.Take(req.uid, 1) != nil {
		return
	}
	q.subjects[req.uid], s.queued[req] = s, true
	if req.purpose == denyUnasked {
		s.rest = append(s.rest, req)
	} else {
		s.urgent = append(s.urgent, req)
	}
	q.wake.Notify()
}

// run calls serve for each request, on a goroutine of its own, until ctx ends.
func (q *queue) run(ctx context.Context, serve func(context.Context, request)) {
	var lookups sync.WaitGroup
	defer lookups.Wait()
	for {
		select {
		case <-ctx.Done():
			return
		case <-q.wake:
		}
		for _, req := range q.takeOneOfEach() {
			lookups.Go(func() {
				serve(ctx, req)
				q.running.Release(req.uid, 1)
				q.wake.Notify()
			})
			q.wake.Notify() // the subject may have more
		}
	}
}

// takeOneOfEach takes the next request of each subject that may run one more. The
// map's order is random, so no subject is always last.
func (q *queue) takeOneOfEach() (taken []request) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for uid, s := range q.subjects {
		if q.running.Take(uid, 1) != nil {
			continue
		}
		list := &s.urgent
		if len(*list) == 0 {
			list = &s.rest
		}
		req := (*list)[0]
		*list, taken = (*list)[1:], append(taken, req)
		q.waiting.Release(uid, 1)
		delete(s.queued, req)
		if len(s.queued) == 0 {
			delete(q.subjects, uid)
		}
	}
	return taken
}
