package subjects

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"time"

	"go.uber.org/zap"

	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects/state"
)

// Binding is what the Fastlet says about a sandbox.
type Binding struct {
	UID             string
	Fence           state.Fence
	Name, Namespace string
	Network         state.Network // may be zero with a null input
	Input           *string       // the policy's text, or nil to take the policy away

	// Invalid says why the rest of the call cannot be used. Only UID, Fence and a valid Network.Addr count then.
	Invalid error
}

const nullInput = "null input"

// Bind and its dry run share these refusals.
var (
	errOtherNetwork    = refuse(ErrConflict, "attachment.network differs from the one bound under this fence")
	errNoNetwork       = refuse(ErrInvalid, "attachment.network: required under a new fence")
	errTooManySubjects = refuse(ErrConflict, "this pod already has its limit of %d subjects", state.MaxSubjects)
)

func (b Binding) digest() string {
	if b.Input == nil {
		return nullInput
	}
	sum := sha256.Sum256([]byte(*b.Input))
	return hex.EncodeToString(sum[:16])
}

func (b Binding) parse() (*policy.Policy, error) {
	if b.Invalid != nil || b.Input == nil {
		return nil, b.Invalid
	}
	input, err := policy.ParseLenient([]byte(*b.Input))
	if err != nil {
		return nil, fmt.Errorf("binding.input: %w", err)
	}
	return input, nil
}

// Bind registers a subject, or brings it in line with a new input. A new subject
// is denying until Activate. It returns warnings about the policy.
func (r *Registry) Bind(ctx context.Context, b Binding) (warnings []string, err error) {
	start := time.Now()
	err = r.withSubjectAndAddr(ctx, b.UID, b.Network.Addr, func(s *state.Subject) error {
		again := s != nil && s.Fence == b.Fence
		if !again {
			if err := r.removePredecessors(s, b); err != nil {
				return err
			}
		}
		input, err := b.parse()
		if err != nil {
			return refuse(ErrInvalid, "%v", err)
		}
		var result outcome
		if again {
			result, err = r.bindAgain(ctx, s, b, input)
		} else {
			result, err = r.bindAnew(ctx, s, b, input)
		}
		if err != nil {
			return err
		}
		v := r.view()
		now := v.Subject(b.UID)
		if now == nil {
			return nil
		}
		if now.Policy != nil {
			warnings = v.Rules(now.Policy).Warnings()
		}
		if s == nil || s.Policy != now.Policy {
			r.logWarnings(b.UID, warnings)
		}
		r.logf(b.UID, "SET_BINDING applied (state=%s) total=%dms denyFirstInstall=%dms policyCommit=%dms",
			stateOf(now), time.Since(start).Milliseconds(), result.kernel.Milliseconds(), result.disk.Milliseconds())
		return nil
	})
	return warnings, err
}

// bindAgain handles a binding under the fence that the subject already has.
func (r *Registry) bindAgain(ctx context.Context, s *state.Subject, b Binding, input *policy.Policy) (outcome, error) {
	if b.Network.Addr.IsValid() && b.Network != s.Network {
		return outcome{}, errOtherNetwork
	}
	next := s.Registration
	next.AwaitsReplay = false
	if input == nil && s.Input != nullInput {
		next.Record = state.Record{
			Portable: state.Portable{Fence: s.Fence},
			Local:    state.Local{Name: s.Name, Namespace: s.Namespace, Network: s.Network, Device: s.Device, Input: nullInput},
		}
		err := r.closeSubject(s, next)
		return outcome{}, errors.Join(err, r.deleteRecord(s.UID))
	}
	if err := r.takeInput(&next.Record, b, input); err != nil {
		return outcome{}, err
	}
	if next == s.Registration {
		return outcome{}, r.Status().Require(state.Serving)
	}
	return r.change(ctx, s, next)
}

// takeInput applies an input that differs from the last one seen. Over a record
// that has seen none, the input is only noted: the record came from a snapshot
// or a change at run time, and the input is the older of the two.
func (r *Registry) takeInput(record *state.Record, b Binding, input *policy.Policy) (err error) {
	previous := record.Input
	record.Input = b.digest()
	if previous == record.Input || previous == "" && record.Policy != nil {
		return nil
	}
	if input, err = r.resolve(input); err != nil {
		return refuse(ErrInvalid, "binding.input: %v", err)
	}
	record.Revise(input, false)
	return nil
}

// bindAnew handles a new UID, or a new fence for the subject old, which has been removed by now.
func (r *Registry) bindAnew(ctx context.Context, old *state.Subject, b Binding, input *policy.Policy) (outcome, error) {
	if !b.Network.Addr.IsValid() {
		if old != nil {
			return outcome{}, errNoNetwork
		}
		return outcome{}, r.deleteRecord(b.UID)
	}

	next := state.Registration{UID: b.UID, Quarantined: r.quarantined.has(b.UID)}
	if input == nil {
		next.Input = nullInput
	} else {
		if old == nil {
			next.Record = r.waitingRecord(b.UID, b.Fence)
		}
		if err := r.takeInput(&next.Record, b, input); err != nil {
			return outcome{}, err
		}
	}
	next.Fence, next.Name, next.Namespace, next.Network, next.Ready = b.Fence, b.Name, b.Namespace, b.Network, false

	if r.view().Len() >= state.MaxSubjects {
		return outcome{}, errTooManySubjects
	}
	if input == nil {
		if err := r.deleteRecord(b.UID); err != nil {
			return outcome{}, err
		}
	}
	if err := r.parts.Enforcer.AddSlotNet(b.Network.SlotNet()); err != nil {
		return outcome{}, err
	}
	if err := r.readDevice(&next); err != nil {
		return outcome{}, err
	}
	next.Vault = r.Vaults().load(&next)
	result, err := r.change(ctx, nil, next)
	if err == nil {
		r.unreadable.set(b.UID, false)
		r.logf(b.UID, "deny-first enforced for %s on %q", b.Network.Addr, b.Network.HostVeth)
	}
	return result, err
}

// removePredecessors removes the subject's earlier incarnation and the last tenant of
// its address. They go before anything that can fail, even before the input is
// checked, or the new sandbox would run under their policy.
func (r *Registry) removePredecessors(old *state.Subject, b Binding) (err error) {
	if holder := r.view().At(b.Network.Addr); holder != nil && holder.UID != b.UID {
		r.logf(holder.UID, "removed: subject s-%s has taken over %s", b.UID, b.Network.Addr)
		err = r.remove(holder)
	}
	if old != nil {
		err = errors.Join(err, r.remove(old))
	}
	return err
}

// waitingRecord returns the stored record of an absent subject, if it is for
// this fence. One that cannot be read stands for default deny, not for nothing:
// it may have been tighter than the input.
func (r *Registry) waitingRecord(uid string, fence state.Fence) state.Record {
	record, err := r.parts.Store.Load(uid)
	switch {
	case err == nil && record.Fence == fence:
		return record
	case err == nil || errors.Is(err, fs.ErrNotExist):
		return state.Record{}
	}
	r.parts.Log.Error("the stored policy cannot be read; denying by default until it is replaced",
		zap.String("subject", uid), zap.Error(err), zap.NamedError("keepingACopy", r.parts.Store.KeepUnreadable(uid)))
	return state.Record{Portable: state.Portable{Revision: 1, Policy: policy.DenyAll}, Local: state.Local{Degraded: true}}
}
