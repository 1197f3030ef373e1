package subjects

import (
	"context"
	"errors"
	"fmt"
)

// Quarantine closes a subject and ends its flows, whatever its policy. The UID
// stays closed through changes, replays, rebinds and restarts until Release.
func (r *Registry) Quarantine(uid string) error {
	ctx := context.Background() // like a removal, it must not depend on its caller
	return r.with(ctx, uid, func(s *subject) error {
		if _, waiting := r.Store.Load(uid); s == nil && waiting != nil && !r.marks.isQuarantined(uid) {
			return refuse(ErrNotFound, "there is no subject %q", uid)
		}
		r.marks.setQuarantined(uid, true)
		var swept <-chan struct{}
		var err error
		if s != nil {
			next := s.registration
			next.quarantined = true
			swept, err = r.shut(s, &next)
		}
		if stored := errors.Join(r.Store.SetQuarantined(uid, true), r.Store.DeleteBook(uid)); stored != nil {
			err = errors.Join(err, fmt.Errorf("the subject is closed, but a restart would reopen it: %w", stored))
		}
		r.awaitSweep(ctx, swept)
		r.logf(uid, "quarantined")
		return err
	})
}

// Release ends a quarantine. The subject's current policy comes into force, with no leases.
func (r *Registry) Release(ctx context.Context, uid string) error {
	return r.with(ctx, uid, func(s *subject) error {
		if !r.marks.isQuarantined(uid) {
			if s == nil {
				return refuse(ErrNotFound, "there is no subject %q", uid)
			}
			return nil
		}
		if err := r.Store.SetQuarantined(uid, false); err != nil {
			return fmt.Errorf("deleting the quarantine mark: %w", err)
		}
		if s != nil {
			next := s.registration
			next.quarantined = false
			if _, err := r.change(ctx, s, next); err != nil {
				return errors.Join(err, r.Store.SetQuarantined(uid, true))
			}
		}
		r.marks.setQuarantined(uid, false)
		r.logf(uid, "released from quarantine")
		return nil
	})
}
