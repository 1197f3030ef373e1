package subjects

import (
	"context"
	"errors"
	"time"

	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects/state"
)

// outcome is how long the parts of a change took, and how many TCP connections it ended.
type outcome struct {
	disk, kernel time.Duration
	ended        int // includes those that other changes ended meanwhile
}

// change stores a subject's next state, then enforces it. If the kernel refuses,
// the record is put back. The caller holds the key lock; prev is nil for a new subject.
func (r *Registry) change(ctx context.Context, prev *state.Subject, next state.Registration) (result outcome, err error) {
	opens := next.Active() && !prev.Active()
	if opens {
		// The new policy might allow a flow of the address's last tenant, and this one would then get its packets.
		if err := r.parts.Enforcer.AwaitAddress(ctx, next.Network.Addr); err != nil {
			return result, err
		}
	}

	if prev == nil || prev.Policy != next.Policy {
		if err := r.reserveMemory(&next); err != nil {
			return result, err
		}
		defer r.settleCharge(next.UID)
	}

	start := time.Now()
	saves := next.Policy != nil && (prev == nil || prev.Record != next.Record)
	if saves {
		if err := r.parts.Store.Save(next.UID, next.Record); err != nil {
			return result, err
		}
	}
	result.disk = time.Since(start)
	rejudge, err := r.parts.Enforcer.Put(next)
	result.kernel = time.Since(start) - result.disk
	if err != nil {
		// A new subject's record stays: a record alone opens nothing, and it may hold an import.
		if saves && prev != nil {
			err = errors.Join(err, r.restoreRecord(prev))
		}
		return result, err
	}

	if next.Active() && (opens || prev.Portable != next.Portable) {
		r.parts.OnPolicy(next.UID)
		result.ended = r.resetUnread(&next)
	}
	if rejudge {
		result.ended += r.parts.Relays.Rejudge(next.Network.Addr)
		result.ended += r.parts.Enforcer.Sweep(ctx)
	}
	return result, nil
}

func (r *Registry) resetUnread(s *state.Registration) (ended int) {
	if !s.Active() || !s.Policy.HasHTTPRules() {
		return 0
	}
	return r.parts.Relays.ResetUnread(s.Network.Addr)
}

// restoreRecord keeps a policy that the kernel refused from coming into force at the next start.
func (r *Registry) restoreRecord(prev *state.Subject) error {
	if prev.Policy == nil {
		return r.deleteRecord(prev.UID)
	}
	if r.parts.Store.Save(prev.UID, prev.Record) == nil {
		return nil
	}
	// With no record, a restart keeps the subject closed until it is replayed.
	r.unstored.set(prev.UID, true)
	return errors.Join(errors.New("the previous record could not be put back, and was deleted"), r.deleteRecord(prev.UID))
}

// closeSubject gives a subject a registration that is not active, and ends all its
// connections. An error means "not yet". The caller sees to the record afterwards.
func (r *Registry) closeSubject(prev *state.Subject, next state.Registration) error {
	r.announceClosing(prev)
	err := r.parts.Enforcer.Close(next)
	r.endConnections(prev)
	r.settleCharge(prev.UID)
	return err
}

// unregister is closeSubject for a subject that is to be absent.
func (r *Registry) unregister(s *state.Subject) error {
	r.announceClosing(s)
	err := r.parts.Enforcer.Remove(s.UID)
	r.endConnections(s)
	r.settleCharge(s.UID)
	r.parts.OnDeparture(s.UID)
	return err
}

func (r *Registry) announceClosing(s *state.Subject) {
	if s.Active() {
		r.parts.OnClosing(s)
	}
}

func (r *Registry) endConnections(s *state.Subject) {
	// Relays go first, because their resets need the conntrack entries to reach the sandbox.
	r.parts.Relays.Rejudge(s.Network.Addr)
	if s.Active() {
		r.parts.Enforcer.Purge(s)
	}
}

// Reload puts a new overlay in force. If it fails, the old one stays. Calls must not overlap.
func (r *Registry) Reload(ctx context.Context, overlay *policy.Overlay) error {
	rejudge, err := r.parts.Enforcer.Reload(ctx, overlay)
	if err != nil {
		return err
	}
	for s := range r.view().Subjects() {
		r.resetUnread(&s.Registration) // a name that has left allow.always may fall to an HTTP rule
	}
	if len(rejudge) == 0 {
		return nil
	}
	for _, source := range rejudge {
		r.parts.Relays.Rejudge(source)
	}
	r.parts.Enforcer.Sweep(ctx)
	return nil
}
