package subjects

import (
	"context"
	"errors"
	"fmt"

	"fastlet-egress/subjects/state"
)

// Quarantine closes a subject and ends its flows, whatever its policy. The UID
// stays closed through changes, replays, rebinds and restarts until Release.
func (r *Registry) Quarantine(uid string) error {
	ctx := context.Background() // like a removal, it must not depend on its caller
	return r.withSubject(ctx, uid, func(s *state.Subject) error {
		if err := r.CheckQuarantine(uid); err != nil {
			return err
		}
		r.quarantined.set(uid, true)
		var err error
		if s != nil {
			next := s.Registration
			next.Quarantined = true
			err = r.closeSubject(s, next)
		}
		if stored := r.storeQuarantine(uid); stored != nil {
			err = errors.Join(err, fmt.Errorf("the subject is closed, but its marker file could not be written yet: %w", stored))
		}
		if s != nil {
			_ = r.parts.Enforcer.AwaitPurge(ctx, s.Network.Addr) // the rules stop its flows even if conntrack is slow
		}
		r.logf(uid, "quarantined")
		return err
	})
}

// storeQuarantine needs the subject's key lock. If the disk refuses, runMaintenance tries again.
func (r *Registry) storeQuarantine(uid string) (err error) {
	if r.quarantined.has(uid) {
		err = errors.Join(r.parts.Store.DeleteBook(uid), r.parts.Store.SetQuarantined(uid, true))
	}
	if err != nil {
		r.unstored.set(uid, true)
	}
	return err
}

// Release ends a quarantine. The subject's current policy comes into force, with no leases.
func (r *Registry) Release(ctx context.Context, uid string) error {
	return r.withSubject(ctx, uid, func(s *state.Subject) error {
		if !r.quarantined.has(uid) {
			return r.CheckRelease(uid)
		}
		if err := r.parts.Store.SetQuarantined(uid, false); err != nil {
			return fmt.Errorf("deleting the quarantine marker file: %w", err)
		}
		if s != nil {
			next := s.Registration
			next.Quarantined = false
			if _, err := r.change(ctx, s, next); err != nil {
				return errors.Join(err, r.storeQuarantine(uid))
			}
		}
		r.quarantined.set(uid, false)
		r.logf(uid, "released from quarantine")
		return nil
	})
}
