package subjects

import (
	"context"
	"errors"
	"io/fs"
	"time"

	"fastlet-egress/internal/background"
	"fastlet-egress/subjects/state"
)

const (
	maintenancePeriod = time.Second

	// An orphan is a record or vault with no subject. It waits for a late replay, or for
	// the binding that follows an import, and neither takes a day.
	orphanLifetime    = 24 * time.Hour
	orphanCheckPeriod = time.Hour
)

// runMaintenance tries again the writes and deletions that the disk has refused.
// A UID stays on the list until that succeeds.
func (r *Registry) runMaintenance(ctx context.Context) {
	background.Every(ctx, maintenancePeriod, func() {
		for _, uid := range r.unstored.list() {
			_ = r.withSubject(ctx, uid, func(s *state.Subject) error { return r.storeAgain(uid, s) })
		}
	})
}

// storeAgain keeps a later restart from lifting a quarantine, or from falling
// back on a binding's input that a change had replaced, or from finding a deleted record.
func (r *Registry) storeAgain(uid string, s *state.Subject) error {
	err := r.storeQuarantine(uid)
	if s != nil && s.Policy != nil {
		err = errors.Join(err, r.parts.Store.Save(uid, s.Record))
	} else if _, missing := r.parts.Store.Load(uid); errors.Is(missing, fs.ErrNotExist) {
		err = errors.Join(err, r.parts.Store.Delete(uid))
	}
	if r.parts.Vaults.Store.AwaitsDeletion(uid) {
		err = errors.Join(err, r.parts.Vaults.Store.Forget(uid))
	}
	r.unstored.set(uid, err != nil)
	return err
}

// orphan is one version of a record, and when this process first saw it without a subject.
type orphan struct{ written, firstSeen time.Time }

// deleteOrphans counts an orphan's lifetime from when this process first saw it. The
// file's age says nothing: a sandbox may have had one policy for days before a restart.
func (r *Registry) deleteOrphans(ctx context.Context) {
	var known map[string]orphan
	for wait := time.Duration(0); background.Sleep(ctx, wait); wait = orphanCheckPeriod {
		records, err := r.storedUIDs()
		found := map[string]orphan{}
		for uid, written := range records {
			o := known[uid]
			if !o.written.Equal(written) {
				o = orphan{written, time.Now()}
			}
			err = errors.Join(err, r.withSubject(ctx, uid, func(s *state.Subject) error {
				if s == nil && time.Since(o.firstSeen) >= orphanLifetime {
					return r.deleteFiles(uid)
				} else if s == nil {
					found[uid] = o
				}
				return nil
			}))
		}
		known = found
		r.logFailure("cannot delete old records", err)
	}
}

// storedUIDs lists the UIDs that have a record or a vault, and when their latest file was written.
func (r *Registry) storedUIDs() (map[string]time.Time, error) {
	records, recordsErr := r.parts.Store.Records()
	vaults, vaultsErr := r.parts.Vaults.Store.List()
	for uid, written := range vaults {
		if written.After(records[uid]) {
			records[uid] = written
		}
	}
	return records, errors.Join(recordsErr, vaultsErr)
}
