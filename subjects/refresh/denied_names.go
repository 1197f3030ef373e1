// Package refresh makes the daemon's own background lookups: it finds the
// addresses of the names that a policy denies, so that they are denied too.
package refresh

import (
	"context"
	"slices"
	"sync"
	"time"

	"fastlet-egress/internal/background"
	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects/leases"
	"fastlet-egress/subjects/state"
)

const (
	// unaskedTime is how long an address stays denied if no sandbox has asked for its name.
	unaskedTime = 30 * time.Second

	workers       = 8
	maxWaiting    = 2 * policy.MaxRules
	lookupTimeout = 10 * time.Second
)

// Resolver looks up names.
type Resolver interface {
	Addresses(ctx context.Context, name policy.Name, ipv6 bool) (policy.Resolution, error)
}

// Enforcer puts answers into the kernel. *enforce.Enforcer is one.
type Enforcer interface {
	View() *state.View
	Leased(policy.Subject, leases.Answer) bool
	Admit(context.Context, policy.Subject, leases.Answer) (policy.Lookup, error)
}

// Refresher queues lookups and makes them. It is best effort: what does not fit the queue is left out.
type Refresher struct {
	enforcer Enforcer
	resolver Resolver
	wake     background.Wakeup

	mu      sync.Mutex // guards the fields below
	waiting map[request]bool
	asked   []request // by sandboxes; these go first
	unasked []request
}

type request struct {
	uid   string
	name  policy.Name // empty for all the names that the subject's policy denies
	asked bool
}

// New returns a refresher with an empty queue.
func New(enforcer Enforcer, resolver Resolver) *Refresher {
	return &Refresher{enforcer: enforcer, resolver: resolver, wake: background.NewWakeup(), waiting: map[request]bool{}}
}

// DenyAllNames queues every name whose addresses a subject's policy denies.
func (r *Refresher) DenyAllNames(uid string) { r.add(request{uid: uid}) }

// DenyName queues such a name that the sandbox has just asked for.
func (r *Refresher) DenyName(uid string, name policy.Name) { r.add(request{uid, name, true}) }

func (r *Refresher) add(req request) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.waiting[req] || len(r.waiting) >= maxWaiting {
		return
	}
	r.waiting[req] = true
	if req.asked {
		r.asked = append(r.asked, req)
	} else {
		r.unasked = append(r.unasked, req)
	}
	r.wake.Notify()
}

func (r *Refresher) take() (req request, ok bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, list := range []*[]request{&r.asked, &r.unasked} {
		if len(*list) > 0 {
			req, *list = (*list)[0], (*list)[1:]
			delete(r.waiting, req)
			r.wake.Notify() // for the next worker
			return req, true
		}
	}
	return req, false
}

// Run starts the workers, and returns once ctx has ended and they have stopped.
func (r *Refresher) Run(ctx context.Context) {
	background.Run(ctx, slices.Repeat([]func(context.Context){r.work}, workers)...)
}

func (r *Refresher) work(ctx context.Context) {
	for ctx.Err() == nil {
		if req, ok := r.take(); ok {
			r.serve(ctx, req)
			continue
		}
		select {
		case <-ctx.Done():
		case <-r.wake:
		}
	}
}

func (r *Refresher) serve(ctx context.Context, req request) {
	v := r.enforcer.View()
	s := v.Subject(req.uid)
	if !s.Active() {
		return
	}
	asker := v.Public(s)
	if req.name == "" {
		for _, name := range asker.Rules.BlockedNames() {
			r.add(request{uid: s.UID, name: name})
		}
		return
	}
	if !asker.Rules.Blocks(req.name) {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	r.denyAddresses(ctx, asker, req, false)
	if v.Pod.Sidecar {
		r.denyAddresses(ctx, asker, req, true)
	}
}

func (r *Refresher) denyAddresses(ctx context.Context, asker policy.Subject, req request, ipv6 bool) {
	found, err := r.resolver.Addresses(ctx, req.name, ipv6)
	if err != nil {
		return
	}
	answer := leases.Answer{Resolution: policy.Resolution{Name: req.name}, Blocks: true}
	for _, address := range found.Addrs {
		if !req.asked {
			address.Expires = time.Now().Add(unaskedTime)
		}
		answer.Addrs = append(answer.Addrs, address)
	}
	if !r.enforcer.Leased(asker, answer) {
		_, _ = r.enforcer.Admit(ctx, asker, answer) // the enforcer reports a failure
	}
}
