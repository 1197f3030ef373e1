package subjects

import (
	"context"
	"errors"
	"fmt"
	"time"

	"go.uber.org/zap"

	"fastlet-egress/subjects/store"
)

// Confirm checks that a subject is registered under a fence.
func (r *Registry) Confirm(ctx context.Context, uid string, fence store.Fence) error {
	return r.withSubject(ctx, uid, func(s *subject) error { return checkFence(s, fence) })
}

func checkFence(s *subject, fence store.Fence) error {
	switch {
	case s == nil:
		return refuse(ErrConflict, "the sandbox has no binding")
	case s.Fence != fence:
		return refuse(ErrConflict, "the sandbox is bound under another runtimeInstanceId or attachmentId")
	}
	return nil
}

// Activate puts a subject's recorded policy in force.
func (r *Registry) Activate(ctx context.Context, uid string, fence store.Fence) error {
	return r.withSubject(ctx, uid, func(s *subject) error {
		if err := checkFence(s, fence); err != nil {
			return err
		}
		if s.Policy == nil {
			return refuse(ErrConflict, "the sandbox has no policy")
		}
		start, next := time.Now(), s.registration
		next.Ready, next.unreplayed = true, false
		if _, err := r.change(ctx, s, next); err != nil {
			return err
		}
		if next.quarantined {
			r.logf(uid, "data-plane-ready, but quarantined")
		} else {
			r.logf(uid, "data-plane-ready, policy active applyPolicy=%dms", time.Since(start).Milliseconds())
		}
		return nil
	})
}

// Remove takes a subject away, unless it is bound under another fence. The
// Fastlet asks only once, so neither a caller that has gone nor an error stops it.
func (r *Registry) Remove(uid string, fence store.Fence) error {
	return r.withSubject(context.Background(), uid, func(s *subject) (err error) {
		switch {
		case s == nil:
			err = errors.Join(r.deleteRecord(uid), r.health.repairFailure()) // an earlier try may not hold yet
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

func (r *Registry) remove(s *subject) error {
	_, err := r.shut(s, nil)
	return errors.Join(err, r.deleteRecord(s.uid))
}

func (r *Registry) deleteRecord(uid string) error {
	r.marks.setUnreadable(uid, false)
	return r.Store.Delete(uid)
}

// park takes a subject out of the kernel and leaves its record for a later binding.
func (r *Registry) park(s *subject, why string) {
	_, err := r.shut(s, nil)
	if record := s.Record; record.Policy != nil {
		record.Ready, record.Network = false, store.Network{}
		err = errors.Join(err, r.Store.Save(s.uid, record), r.Store.DeleteBook(s.uid))
	}
	r.Log.Warn(fmt.Sprintf("subject s-%s: closed: %s", s.uid, why), zap.String("subject", s.uid), zap.Error(err))
}
