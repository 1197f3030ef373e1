package subjects

import (
	"context"
	"errors"
	"fmt"
	"time"

	"go.uber.org/zap"

	"fastlet-egress/subjects/state"
)

// Confirm checks that a subject is registered under a fence.
func (r *Registry) Confirm(ctx context.Context, uid string, fence state.Fence) error {
	return r.withSubject(ctx, uid, func(s *state.Subject) error { return checkFence(s, fence) })
}

func checkFence(s *state.Subject, fence state.Fence) error {
	switch {
	case s == nil:
		return refuse(ErrConflict, "the sandbox has no binding")
	case s.Fence != fence:
		return refuse(ErrConflict, "the sandbox is bound under another runtimeInstanceId or attachmentId")
	}
	return nil
}

func checkActivation(s *state.Subject, fence state.Fence) error {
	if err := checkFence(s, fence); err != nil {
		return err
	}
	if s.Policy == nil {
		return refuse(ErrConflict, "the sandbox has no policy")
	}
	return nil
}

// Activate puts a subject's recorded policy in force.
func (r *Registry) Activate(ctx context.Context, uid string, fence state.Fence) error {
	return r.withSubject(ctx, uid, func(s *state.Subject) error {
		if err := checkActivation(s, fence); err != nil {
			return err
		}
		start, next := time.Now(), s.Registration
		next.Ready, next.AwaitsReplay = true, false
		if _, err := r.change(ctx, s, next); err != nil {
			return err
		}
		if next.Quarantined {
			r.logf(uid, "data-plane-ready, but quarantined")
		} else {
			r.logf(uid, "data-plane-ready, policy active applyPolicy=%dms", time.Since(start).Milliseconds())
		}
		return nil
	})
}

// Remove takes a subject away, unless it is bound under another fence. The
// Fastlet asks only once, so neither a caller that has gone nor an error stops it.
func (r *Registry) Remove(uid string, fence state.Fence) error {
	return r.withSubject(context.Background(), uid, func(s *state.Subject) (err error) {
		switch {
		case s == nil:
			err = errors.Join(r.deleteFiles(uid), r.Status().Require(state.Serving)) // an earlier try may not hold yet
		case s.Fence == fence:
			err = r.remove(s)
		default:
			r.logf(uid, "REMOVE_BINDING ignored: it is for another incarnation")
			return nil
		}
		if err == nil {
			r.logf(uid, "REMOVE_BINDING complete")
		}
		return err
	})
}

// remove deletes the record only after the kernel has had its try at closing the subject.
func (r *Registry) remove(s *state.Subject) error {
	err := r.unregister(s)
	return errors.Join(err, r.deleteFiles(s.UID))
}

// deleteFiles deletes all that is stored about a UID, except a quarantine.
func (r *Registry) deleteFiles(uid string) error {
	return errors.Join(r.deleteRecord(uid), r.Vaults().forget(uid))
}

func (r *Registry) deleteRecord(uid string) error {
	r.unreadable.set(uid, false)
	err := r.parts.Store.Delete(uid)
	if err != nil {
		r.unstored.set(uid, true)
	}
	return err
}

// park takes a subject out of the kernel and leaves its record for a later binding.
func (r *Registry) park(s *state.Subject, why string) {
	err := r.unregister(s)
	if record := s.Record; record.Policy != nil {
		record.Ready, record.Network = false, state.Network{}
		err = errors.Join(err, r.parts.Store.Save(s.UID, record), r.parts.Store.DeleteBook(s.UID))
	}
	r.parts.Log.Warn(fmt.Sprintf("subject s-%s: closed: %s", s.UID, why), zap.String("subject", s.UID), zap.Error(err))
}
