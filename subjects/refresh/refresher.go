// Package refresh makes the daemon's own background lookups. It finds the addresses
// of the names that a policy denies, so that they are denied too. And it keeps the
// leases of idle connection pools alive, for as long as DNS gives the same addresses.
package refresh

import (
	"context"
	"time"

	"fastlet-egress/internal/background"
	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/policy"
	"fastlet-egress/internal/resolver"
	"fastlet-egress/subjects/leases"
	"fastlet-egress/subjects/state"
)

const (
	// unaskedTime is how long an address stays denied if no sandbox has asked for its name.
	unaskedTime = 30 * time.Second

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

// Refresher queues lookups and makes them. It is best effort: what does not fit
// a subject's quota is left out. It is safe for concurrent use.
type Refresher struct {
	enforcer Enforcer
	resolver Resolver
	period   time.Duration
	queue    *queue
}

// purpose is why a name is looked up.
type purpose uint8

const (
	denyAll     purpose = iota // stands for a denyUnasked of each name that the policy denies
	denyUnasked                // the policy has just come into force
	denyAsked                  // the sandbox has asked for the name
	keepLease
)

type request struct {
	uid     string
	purpose purpose
	leases.Question
}

// New returns a refresher with an empty queue, which is charged to memory.
func New(enforcer Enforcer, resolver Resolver, leaseGrace time.Duration, memory *budget.Account) *Refresher {
	return &Refresher{enforcer: enforcer, resolver: resolver, period: leases.RenewalPeriod(leaseGrace), queue: newQueue(memory)}
}

// DenyAllNames queues every name whose addresses a subject's policy denies.
func (r *Refresher) DenyAllNames(uid string) { r.queue.add(request{uid: uid, purpose: denyAll}) }

// DenyName queues such a name that the sandbox has just asked for.
func (r *Refresher) DenyName(uid string, name policy.Name) { r.addName(uid, denyAsked, name) }

func (r *Refresher) addName(uid string, purpose purpose, name policy.Name) {
	r.queue.add(request{uid, purpose, leases.Question{Name: name}})
	if r.enforcer.View().Pod.Sidecar {
		r.queue.add(request{uid, purpose, leases.Question{Name: name, IPv6: true}})
	}
}

// Run starts a goroutine for each lookup, and returns once ctx has ended and all have stopped.
func (r *Refresher) Run(ctx context.Context) {
	background.Run(ctx, r.findIdleLeases, func(ctx context.Context) { r.queue.run(ctx, r.serve) })
}

func (r *Refresher) findIdleLeases(ctx context.Context) {
	background.Every(ctx, r.period, func() {
		v := r.enforcer.View()
		for s := range v.Subjects() {
			if !s.Active() {
				continue
			}
			for _, question := range s.Book.DueForRefresh(v.RulesOf(s), time.Now()) {
				r.queue.add(request{s.UID, keepLease, question})
			}
		}
	})
}

func (r *Refresher) serve(ctx context.Context, req request) {
	v := r.enforcer.View()
	s := v.Subject(req.uid)
	if !s.Active() {
		return
	}
	// The rules may have changed while the request waited, and a name that they deny must reach no resolver.
	switch rules := v.RulesOf(s); {
	case req.purpose == denyAll:
		for _, name := range rules.BlockedNames() {
			r.addName(req.uid, denyUnasked, name)
		}
	case req.purpose == keepLease && s.Book.Lookup(rules, req.Name, time.Now()).Allowed, req.purpose != keepLease && rules.DeniesAddressesOf(req.Name):
		r.lookUp(ctx, v.Public(s), req)
	}
}

func (r *Refresher) lookUp(ctx context.Context, asker policy.Subject, req request) {
	ctx, cancel := context.WithTimeout(resolver.WithSubject(ctx, req.uid), lookupTimeout)
	defer cancel()
	found, err := r.resolver.Addresses(ctx, req.Name, req.IPv6)
	if err != nil {
		return
	}
	if req.purpose == keepLease {
		_, _ = r.enforcer.Admit(ctx, asker, leases.Answer{Resolution: found, Refreshes: true}) // the enforcer reports a failure
		return
	}
	answer := leases.Answer{Resolution: policy.Resolution{Name: req.Name}, Blocks: true}
	for _, address := range found.Addrs {
		if req.purpose == denyUnasked {
			address.Expires = time.Now().Add(unaskedTime)
		}
		answer.Addrs = append(answer.Addrs, address)
	}
	if !r.enforcer.Leased(asker, answer) {
		_, _ = r.enforcer.Admit(ctx, asker, answer)
	}
}
