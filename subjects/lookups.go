package subjects

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"time"

	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects/leases"
)

// Active returns the active subject at an address.
func (r *Registry) Active(source netip.Addr) (policy.Subject, bool) {
	v := r.view()
	if s := v.at(source); s.isActive() {
		return v.public(s), true
	}
	return policy.Subject{}, false
}

// Ask judges a DNS question from source. Aliases count only for questions about addresses.
func (r *Registry) Ask(source netip.Addr, name policy.Name, wantsAddress bool) (policy.Subject, policy.Lookup) {
	v := r.view()
	s := v.at(source)
	if !s.isActive() {
		return policy.Subject{}, policy.Lookup{}
	}
	asker := v.public(s)
	if !wantsAddress {
		return asker, asker.Rules.Lookup(name)
	}
	lookup := s.book.Lookup(asker.Rules, name, time.Now())
	if lookup.Reason == policy.ReasonRule && !lookup.Allowed && asker.Rules.Blocks(name) {
		r.blocks.refresh(s.uid, name)
	}
	return asker, lookup
}

// Leased reports whether an answer is allowed and the kernel already holds all that it earns.
func (r *Registry) Leased(asker policy.Subject, answer policy.Resolution) bool {
	v := r.view()
	s := v.same(asker)
	return s != nil && v.rules(s.Policy) == asker.Rules && r.health.enforcementError() == nil &&
		s.book.Covers(asker.Rules, leases.Answer{Resolution: answer}, time.Now())
}

var errServersChanged = errors.New("the subject's resolvers changed while it was waiting for an answer")

// Admit judges an answer under the rules that are in force by now, and returns
// once the kernel holds its leases.
func (r *Registry) Admit(ctx context.Context, asker policy.Subject, answer policy.Resolution) (policy.Lookup, error) {
	if r.Leased(asker, answer) {
		if lookup := asker.Rules.Lookup(answer.Name); lookup.Allowed {
			return lookup, nil
		}
	}
	return r.admit(ctx, asker, leases.Answer{Resolution: answer})
}

// answerGroup is the answers of one subject that wait for the writer. They share
// one job, so a busy sandbox costs a round no more than a quiet one.
type answerGroup struct {
	job
	askers   []policy.Subject
	answers  []leases.Answer
	outcomes []leases.Outcome
}

func (r *Registry) admit(ctx context.Context, asker policy.Subject, answer leases.Answer) (policy.Lookup, error) {
	q := &r.queue
	q.mu.Lock()
	group := q.answers[asker.Activation]
	if group == nil {
		group = &answerGroup{job: job{uid: asker.UID, operation: opLease}}
		group.plan = func(v *view) (step, error) { return r.planAnswers(v, group), nil }
		q.answers[asker.Activation] = group
		q.push(&group.job)
	}
	mine := len(group.answers)
	group.askers, group.answers = append(group.askers, asker), append(group.answers, answer)
	q.mu.Unlock()

	select {
	case <-ctx.Done():
		return policy.Lookup{}, ctx.Err()
	case <-group.done:
	}
	if group.err != nil {
		return policy.Lookup{}, group.err
	}
	return group.outcomes[mine].Lookup, group.outcomes[mine].Err
}

func (r *Registry) planAnswers(v *view, group *answerGroup) step {
	r.queue.mu.Lock()
	if binding := group.askers[0].Activation; r.queue.answers[binding] == group {
		delete(r.queue.answers, binding) // later answers start a new group
	}
	r.queue.mu.Unlock()

	group.outcomes = make([]leases.Outcome, len(group.answers))
	s := v.same(group.askers[0])
	if s == nil {
		return step{}
	}
	rules := v.rules(s.Policy)
	var answers []leases.Answer
	var places []int
	for i, answer := range group.answers {
		// What one resolver said must not pass for the word of another.
		if then := group.askers[i].Rules; then != rules && !slices.Equal(then.Lookup(answer.Name).Servers, rules.Lookup(answer.Name).Servers) {
			group.outcomes[i].Err = errServersChanged
			continue
		}
		answers, places = append(answers, answer), append(places, i)
	}
	edit, outcomes := s.book.Admit(rules, answers, time.Now())
	for i, outcome := range outcomes {
		if group.outcomes[places[i]] = outcome; outcome.Err == nil && outcome.Allowed {
			group.outcomes[places[i]].Err = outcome.Fault
		}
	}
	return step{change: s.leaseChange(edit), after: func() {
		edit.Apply()
		r.metrics.evictions.WithLabelValues("lease").Add(float64(edit.EvictedLeases))
		r.metrics.evictions.WithLabelValues("alias").Add(float64(edit.EvictedAliases))
	}}
}

// Lease is what a subject's lookups have earned an address, for a new connection.
func (r *Registry) Lease(of policy.Subject, addr netip.Addr) policy.Lease {
	if s := r.view().same(of); s != nil {
		return s.book.Lease(addr, time.Now())
	}
	return policy.Lease{}
}

// Remembered is Lease for a connection that is already open.
func (r *Registry) Remembered(of policy.Subject, addr netip.Addr) policy.Lease {
	if s := r.view().same(of); s != nil {
		return s.book.Remembered(of.Rules, addr, time.Now())
	}
	return policy.Lease{}
}
