package subjects

import (
	"context"
	"sync"
	"time"

	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects/leases"
)

const (
	// seedTime is how long an address stays denied that no sandbox has asked about.
	seedTime = 30 * time.Second

	blockWorkers   = 8
	maxBlockQueue  = 2 * policy.MaxRules
	blockLookupMax = 10 * time.Second
)

// blockQueue holds the denied names whose addresses are to be looked up and
// denied too. It is best effort: what does not fit is dropped.
type blockQueue struct {
	mu      sync.Mutex
	waiting map[blockRequest]bool
	asked   []blockRequest // by sandboxes; these go first
	seeds   []blockRequest
	wake    wakeup
}

type blockRequest struct {
	uid  string
	name policy.Name // empty for all the subject's
	seed bool
}

func newBlockQueue() blockQueue {
	return blockQueue{waiting: map[blockRequest]bool{}, wake: newWakeup()}
}

// seed asks for every such name of a subject.
func (q *blockQueue) seed(uid string) { q.add(blockRequest{uid: uid, seed: true}) }

// refresh asks for one that the sandbox has shown interest in.
func (q *blockQueue) refresh(uid string, name policy.Name) { q.add(blockRequest{uid: uid, name: name}) }

func (q *blockQueue) add(request blockRequest) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.waiting[request] || len(q.waiting) >= maxBlockQueue {
		return
	}
	q.waiting[request] = true
	if request.seed {
		q.seeds = append(q.seeds, request)
	} else {
		q.asked = append(q.asked, request)
	}
	q.wake.notify()
}

func (q *blockQueue) take() (request blockRequest, ok bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, list := range []*[]blockRequest{&q.asked, &q.seeds} {
		if len(*list) > 0 {
			request, *list = (*list)[0], (*list)[1:]
			delete(q.waiting, request)
			q.wake.notify() // for the next worker
			return request, true
		}
	}
	return request, false
}

func (r *Registry) lookUpBlockedNames(ctx context.Context) {
	var workers sync.WaitGroup
	for range blockWorkers {
		workers.Go(func() {
			for ctx.Err() == nil {
				if request, ok := r.blocks.take(); ok {
					r.block(ctx, request)
					continue
				}
				select {
				case <-ctx.Done():
				case <-r.blocks.wake:
				}
			}
		})
	}
	workers.Wait()
}

func (r *Registry) block(ctx context.Context, request blockRequest) {
	v := r.view()
	s := v.byUID[request.uid]
	if !s.isActive() {
		return
	}
	asker := v.public(s)
	if request.name == "" {
		for _, name := range asker.Rules.BlockedNames() {
			r.blocks.add(blockRequest{s.uid, name, true})
		}
		return
	}
	if !asker.Rules.Blocks(request.name) {
		return
	}

	ctx, cancel := context.WithTimeout(ctx, blockLookupMax)
	defer cancel()
	r.blockFamily(ctx, s, asker, request, false)
	if v.pod.Sidecar {
		r.blockFamily(ctx, s, asker, request, true)
	}
}

func (r *Registry) blockFamily(ctx context.Context, s *subject, asker policy.Subject, request blockRequest, ipv6 bool) {
	found, err := r.Resolver.Addresses(ctx, request.name, ipv6)
	if err != nil {
		return
	}
	answer := leases.Answer{Resolution: policy.Resolution{Name: request.name}, Blocks: true}
	for _, address := range found.Addrs {
		if request.seed {
			address.Expires = time.Now().Add(seedTime)
		}
		answer.Addrs = append(answer.Addrs, address)
	}
	if !s.book.Covers(asker.Rules, answer, time.Now()) {
		_, _ = r.admit(ctx, asker, answer) // the writer reports a failure
	}
}
