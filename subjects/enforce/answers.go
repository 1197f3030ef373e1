package enforce

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects/leases"
	"fastlet-egress/subjects/state"
)

// Leased reports whether an answer is allowed and the kernel already holds all
// the leases that it earns. It never waits.
func (e *Enforcer) Leased(asker policy.Subject, answer leases.Answer) bool {
	v := e.View()
	s := v.StillActive(asker)
	return s != nil && v.RulesOf(s) == asker.Rules && e.writer.health.status().Level >= state.Enforcing &&
		s.Book.Covers(asker.Rules, answer, time.Now())
}

// pendingAnswers holds the groups that can still take answers, by activation.
type pendingAnswers struct {
	mu     sync.Mutex // guards groups, and each group's askers and answers while it is in groups
	groups map[uint64]*answerGroup
}

// answerGroup is the answers of one subject that wait for the writer. They share
// one job, so a busy sandbox has no more jobs in a transaction than a quiet one.
type answerGroup struct {
	job
	askers   []policy.Subject
	answers  []leases.Answer
	outcomes []leases.Outcome
}

// Admit judges an answer under the rules that are in force by now, and returns
// once the kernel holds its leases.
func (e *Enforcer) Admit(ctx context.Context, asker policy.Subject, answer leases.Answer) (policy.Lookup, error) {
	e.answers.mu.Lock()
	group := e.answers.groups[asker.Activation]
	if group == nil {
		group = &answerGroup{job: job{uid: asker.UID, operation: opLease}}
		group.plan = func(v *state.View) (step, error) {
			e.answers.closeGroup(asker.Activation, group)
			return e.planner.admit(v, group), nil
		}
		e.answers.groups[asker.Activation] = group
		e.writer.queue.push(&group.job)
	}
	mine := len(group.answers)
	group.askers, group.answers = append(group.askers, asker), append(group.answers, answer)
	e.answers.mu.Unlock()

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

// closeGroup makes later answers start a new group.
func (p *pendingAnswers) closeGroup(activation uint64, group *answerGroup) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.groups[activation] == group {
		delete(p.groups, activation)
	}
}

var errServersChanged = errors.New("the subject's resolvers changed while it was waiting for an answer")

func (p *planner) admit(v *state.View, group *answerGroup) step {
	group.outcomes = make([]leases.Outcome, len(group.answers))
	s := v.StillActive(group.askers[0])
	if s == nil {
		return step{}
	}
	rules, now := v.RulesOf(s), time.Now()
	var answers []leases.Answer
	var outcomes []*leases.Outcome
	for i, answer := range group.answers {
		// An answer from one resolver must not be trusted as if another had given it.
		if then := group.askers[i].Rules; then != rules && !slices.Equal(then.Lookup(answer.Name).Servers, rules.Lookup(answer.Name).Servers) {
			group.outcomes[i].Err = errServersChanged
			continue
		}
		answers, outcomes = append(answers, answer), append(outcomes, &group.outcomes[i])
	}
	edit, judged := s.Book.Admit(rules, answers, now)
	result := p.leaseStep(s, edit)
	isLeased := func(a policy.TimedAddr) bool { return len(rules.LeaseKeys(a.Addr, s.Book.Lease(a.Addr, now))) > 0 }
	for i, outcome := range judged {
		if outcome.Err == nil && outcome.Allowed {
			outcome.Err = outcome.Fault
		}
		*outcomes[i] = outcome
		// Under default deny even an answer with no address counts, so that an AAAA question fails with the name's A question.
		needsLease := !s.Policy.DefaultAllow() || slices.ContainsFunc(answers[i].Addrs, isLeased)
		result.reliesOnKernel = result.reliesOnKernel || outcome.Allowed && len(outcome.Servers) == 0 && needsLease
	}
	return result
}
