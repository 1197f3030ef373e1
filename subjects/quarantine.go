package subjects

import (
	"cmp"
	"context"
	"errors"
	"fmt"
)

// Quarantine closes a subject and ends its flows, whatever its policy. The UID
// stays closed through changes, replays, rebinds and restarts until Release.
func (r *Registry) Quarantine(uid string) error {
	ctx := context.Background() // like a removal, it must not depend on its caller
	return r.withSubject(ctx, uid, func(s *subject) error {
		if s == nil && !r.marks.isQuarantined(uid) {
			// The list counts an unreadable record too, and takes no text of the caller's for a path.
			records, err := r.Store.Records()
			if _, waiting := records[uid]; !waiting {
				return cmp.Or(err, refuse(ErrNotFound, "there is no subject %q", uid))
			}
		}
		r.marks.setQuarantined(uid, true)
		var swept <-chan struct{}
		var err error
		if s != nil {
			next := s.registration
			next.quarantined = true
			if swept, err = r.shut(s, &next); err == nil {
				err = r.health.repairFailure() // an earlier try may not hold yet
			}
		}
		if stored := r.storeQuarantine(uid); stored != nil {
			err = errors.Join(err, fmt.Errorf("the subject is closed, but a restart would reopen it: %w", stored))
		}
		r.awaitSweep(ctx, swept)
		r.logf(uid, "quarantined")
		return err
	})
}

// storeQuarantine needs the subject's lock. What it cannot store, keepHouse tries again.
func (r *Registry) storeQuarantine(uid string) (err error) {
	if r.marks.isQuarantined(uid) {
		err = errors.Join(r.Store.DeleteBook(uid), r.Store.SetQuarantined(uid, true))
	}
	if err != nil {
		r.marks.setUnstored(uid, true)
	}
	return err
}

// Release ends a quarantine. The subject's current policy comes into force, with no leases.
func (r *Registry) Release(ctx context.Context, uid string) error {
	return r.withSubject(ctx, uid, func(s *subject) error {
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
				return errors.Join(err, r.storeQuarantine(uid))
			}
		}
		r.marks.setQuarantined(uid, false)
		r.logf(uid, "released from quarantine")
		return nil
	})
}
