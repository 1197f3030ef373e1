package subjects

import (
	"cmp"
	"context"
	"fmt"

	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects/state"
)

// Revision is a subject's policy at one revision.
type Revision struct {
	Number   uint64
	Policy   *policy.Policy
	Warnings []string

	// Previous is the policy that a change has replaced, if any.
	Previous *policy.Policy

	// Ended is about how many open TCP flows the change to this revision ended.
	Ended int
}

// Target is the subject of a request for a policy or a vault.
type Target struct {
	UID string

	// Incarnation, if set, must be the subject's runtimeInstanceId.
	Incarnation string

	// DryRun makes a change stop after its checks, and return what it would have returned.
	DryRun bool
}

func (t Target) check(s *state.Subject) error {
	switch {
	case s == nil:
		return refuse(ErrNotFound, "there is no subject %q", t.UID)
	case t.Incarnation != "" && t.Incarnation != s.Incarnation:
		return refuse(ErrPrecondition, "the sandbox has another incarnation")
	}
	return nil
}

func (t Target) checkPolicy(s *state.Subject) error {
	if err := t.check(s); err != nil || !s.Sealed {
		return err
	}
	return refuse(ErrConflict, "the policy is sealed for a snapshot")
}

// ErrNoPolicy refuses to read or edit the policy of a subject whose binding is null.
var ErrNoPolicy = refuse(ErrNotFound, "the subject has no policy")

// Policy returns a subject's own policy, without the operator's rules.
func (r *Registry) Policy(t Target) (Revision, error) {
	s := r.view().Subject(t.UID)
	if err := t.checkPolicy(s); err != nil {
		return Revision{}, err
	}
	if s.Policy == nil {
		return Revision{}, ErrNoPolicy
	}
	return Revision{Number: s.Revision, Policy: s.Policy}, nil
}

// Replacement is a new policy for a running subject.
type Replacement struct {
	Policy *policy.Policy

	// Edit, if set, makes the new policy out of the current one, which must exist. No other change
	// of the subject comes in between. If Edit returns the current policy, no revision is made.
	Edit func(current policy.Evaluator) (*policy.Policy, error)

	// Expected, if set, must be the current revision.
	Expected *uint64

	// MustExist refuses to give a policy to a subject that has none.
	MustExist bool

	// DropEstablished ends the open flows that the new policy forbids.
	DropEstablished bool
}

func (with Replacement) check(s *state.Subject) error {
	switch {
	case s.Policy == nil && (with.MustExist || with.Edit != nil):
		return ErrNoPolicy
	case with.Expected == nil:
	case s.Policy == nil:
		return refuse(ErrPrecondition, "expected revision %d, but the subject has no policy", *with.Expected)
	case *with.Expected != s.Revision:
		return refuse(ErrPrecondition, "expected revision %d, but it is %d", *with.Expected, s.Revision)
	}
	return nil
}

// Replace stores and enforces a policy. A subject that is not active keeps it for when it is.
func (r *Registry) Replace(ctx context.Context, t Target, with Replacement) (now Revision, created bool, err error) {
	err = r.withSubject(ctx, t.UID, func(s *state.Subject) (err error) {
		if err := t.checkPolicy(s); err != nil {
			return err
		}
		if err := with.check(s); err != nil {
			return err
		}
		created = s.Policy == nil
		if with.Edit != nil {
			if with.Policy, err = with.Edit(r.view().RulesOf(s)); err != nil {
				return err
			}
			if with.Policy == s.Policy && !with.DropEstablished {
				now = Revision{Number: s.Revision, Policy: s.Policy, Previous: s.Policy}
				return nil
			}
		}
		now, err = r.revise(ctx, s, with, t.DryRun)
		return err
	})
	return now, created, err
}

// revise gives a subject the next revision of its policy. It needs the key lock.
func (r *Registry) revise(ctx context.Context, s *state.Subject, with Replacement, dryRun bool) (Revision, error) {
	p, err := r.resolve(with.Policy)
	if err == nil {
		err = cmp.Or(p.CheckReplaces(s.Policy), r.checkBoundHosts(s, p))
	}
	if err != nil {
		return Revision{}, refuse(ErrInvalid, "policy: %v", err)
	}
	next := s.Registration
	next.Revise(p, with.DropEstablished)
	now := Revision{Number: next.Revision, Policy: p, Previous: s.Policy, Warnings: r.view().Rules(p).Warnings()}
	if dryRun {
		return now, r.checkMemory(&next)
	}
	result, err := r.change(ctx, s, next)
	if err != nil {
		return Revision{}, err
	}
	now.Ended = result.ended
	r.logWarnings(s.UID, now.Warnings)
	r.logPodPolicy("egress.updated", p)
	r.logf(s.UID, "policy replaced (revision=%d rules=%d dropEstablished=%t)", next.Revision, p.Len(), with.DropEstablished)
	return now, nil
}

// Rules returns the evaluator that a subject with this policy would have now.
func (r *Registry) Rules(p *policy.Policy) policy.Evaluator { return r.view().Rules(p) }

// Resolve returns the policy that a subject would get for p, or the reason why none could have it.
func (r *Registry) Resolve(p *policy.Policy) (*policy.Policy, error) {
	if err := p.CheckReplaces(nil); err != nil {
		return nil, err
	}
	return r.resolve(p)
}

// resolve is resolveConfig, and also checks what only the current overlay can tell.
func (r *Registry) resolve(p *policy.Policy) (*policy.Policy, error) {
	p, err := r.resolveConfig(p)
	if err != nil {
		return nil, err
	}
	rules := r.view().Rules(p)
	return p, cmp.Or(rules.CheckServers(), rules.CheckHTTPPorts())
}

// checkBoundHosts refuses a sidecar's policy that denies a host of its vault, as OpenSandbox's
// sidecar does. Behind a Fastlet the policy wins, and the binding then has no effect.
func (r *Registry) checkBoundHosts(s *state.Subject, p *policy.Policy) error {
	v := r.view()
	if !v.Pod.Sidecar || s.Vault.Current == nil {
		return nil
	}
	if _, err := s.Vault.Current.CheckPolicy(v.Rules(p)); err != nil {
		return fmt.Errorf("it conflicts with the credential vault: %w", err)
	}
	return nil
}

// resolveConfig returns the policy of the tenant config that p names, or else p.
func (r *Registry) resolveConfig(p *policy.Policy) (*policy.Policy, error) {
	if p.Dialect() != policy.ConfigRef {
		return p, nil
	}
	if named, known := r.parts.Configs.Policy(p.ConfigID()); known {
		return named, nil
	}
	return nil, fmt.Errorf("sandbox_config_id: there is no config %q", p.ConfigID())
}
