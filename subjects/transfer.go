package subjects

import (
	"context"
	"errors"
	"fmt"
	"io/fs"

	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects/state"
	"fastlet-egress/subjects/store"
)

// Transfer names a subject and the file that its policy travels through.
type Transfer struct {
	UID   string
	Fence state.Fence
	Path  string
}

// readFailure turns the error of reading the transfer's file into what the caller is told.
func (t Transfer) readFailure(err error) error {
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return refuse(ErrNotFound, "snapshot.path: there is no file %q", t.Path)
	case errors.Is(err, store.ErrUnreadable):
		return refuse(ErrInvalid, "snapshot.path: %v", err)
	}
	return fmt.Errorf("reading the snapshot: %w", err)
}

// transfer runs do on a checked path, with a subject that is absent or under the right fence.
func (r *Registry) transfer(ctx context.Context, t Transfer, do func(*state.Subject, store.Snapshot) error) error {
	snapshot, err := store.NewSnapshot(t.Path, r.cfg.StateDir, r.parts.Vaults.Dir)
	if err != nil {
		return refuse(ErrInvalid, "%v", err)
	}
	return r.withSubject(ctx, t.UID, func(s *state.Subject) error {
		if err := checkFence(s, t.Fence); s != nil && err != nil {
			return err
		}
		return do(s, snapshot)
	})
}

// Export writes a subject's policy to a snapshot. Sealing it then keeps a change
// from being acknowledged that the snapshot would not carry.
func (r *Registry) Export(ctx context.Context, t Transfer, seal bool) error {
	return r.transfer(ctx, t, func(s *state.Subject, snapshot store.Snapshot) (err error) {
		record := r.recordOf(s, t)
		if record.Policy == nil {
			err = snapshot.Clear()
		} else {
			err = snapshot.Write(record.Portable)
		}
		if err != nil {
			return fmt.Errorf("writing the snapshot: %w", err)
		}
		if s != nil && seal {
			next := s.Registration
			next.Sealed = true
			if _, err := r.change(ctx, s, next); err != nil {
				return err
			}
		}
		r.logf(t.UID, "policy exported (revision=%d sealed=%t)", record.Revision, s != nil && seal)
		return nil
	})
}

// recordOf also finds the record of a subject that waits for its replay. Leaving
// that out of a snapshot would bring back the policy that the sandbox began with.
func (r *Registry) recordOf(s *state.Subject, t Transfer) state.Record {
	if s != nil {
		return s.Record
	}
	return r.waitingRecord(t.UID, t.Fence)
}

// Import takes a subject's policy from a snapshot and unseals it. It may come
// before the binding, and then wins over the binding's input.
func (r *Registry) Import(ctx context.Context, t Transfer) error {
	return r.transfer(ctx, t, func(s *state.Subject, snapshot store.Snapshot) error {
		record := r.recordOf(s, t)
		imported, err := snapshot.Read()
		var refused error
		switch {
		case errors.Is(err, store.ErrUnreadable):
			// Otherwise the sandbox would resume on its binding input, which may be wider than what was lost.
			refused = refuse(ErrInvalid, "snapshot.path: %v; the sandbox is denied by default", err)
			record.Revise(policy.DenyAll, false)
			record.Degraded = true
		case err != nil:
			return t.readFailure(err)
		case imported.Revision >= record.Revision || record.Degraded:
			record.Portable, record.Degraded, record.DropEstablished = imported, false, false
		}
		record.Fence, record.Sealed = t.Fence, false

		if s == nil {
			err = r.parts.Store.Save(t.UID, record)
		} else {
			next := s.Registration
			next.Record = record
			_, err = r.change(ctx, s, next)
		}
		if err != nil {
			return err
		}
		r.unreadable.set(t.UID, false)
		if refused == nil {
			r.logf(t.UID, "policy imported (revision=%d)", record.Revision)
		}
		return refused
	})
}
