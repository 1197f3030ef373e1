package subjects

import (
	"context"
	"errors"
	"slices"
	"time"

	"go.uber.org/zap"

	"fastlet-egress/subjects/leases"
	"fastlet-egress/subjects/store"
)

const (
	housekeepingPeriod = time.Second

	// A record with no subject waits for a late replay, or for the binding after
	// an import. Neither takes a day.
	orphanAge         = 24 * time.Hour
	orphanCheckPeriod = time.Hour

	// claimsPerPeriod spaces out the writes of a large book that keeps changing.
	claimsPerPeriod = 1000
)

// savedBook is what the disk has of a subject's book.
type savedBook struct {
	book      *leases.Book
	version   uint64
	notBefore time.Time
	failed    bool
}

// keepHouse does what can wait: it stores lease books and what the disk has refused, and
// deletes the records that could not be deleted or that nobody came for.
func (r *Registry) keepHouse(ctx context.Context) {
	saved := map[string]savedBook{}
	var orphansChecked time.Time
	every(ctx, housekeepingPeriod, func() {
		for _, uid := range r.marks.listUnstored() {
			_ = r.withSubject(ctx, uid, func(s *subject) error { return r.storeAgain(uid, s) }) // it stays listed if this fails
		}
		r.saveBooks(saved)
		for _, uid := range r.Store.Undeleted() {
			_ = r.withSubject(ctx, uid, func(*subject) error { // it stays listed if this fails
				if !slices.Contains(r.Store.Undeleted(), uid) {
					return nil
				}
				return r.Store.Delete(uid)
			})
		}
		if time.Since(orphansChecked) > orphanCheckPeriod {
			orphansChecked = time.Now()
			r.report("cannot delete old records", r.deleteOrphans(ctx))
		}
	})
}

// storeAgain keeps a later restart from lifting a quarantine, or from falling
// back on a binding's input that a change had replaced.
func (r *Registry) storeAgain(uid string, s *subject) error {
	err := r.storeQuarantine(uid)
	if s != nil && s.Policy != nil {
		err = errors.Join(err, r.Store.Save(uid, s.Record))
	}
	r.marks.setUnstored(uid, err != nil)
	return err
}

func (r *Registry) saveBooks(saved map[string]savedBook) {
	v := r.view()
	for uid := range saved {
		if !v.byUID[uid].isActive() {
			delete(saved, uid)
		}
	}
	for uid, s := range v.byUID {
		last := saved[uid]
		if !s.active() || time.Now().Before(last.notBefore) {
			continue
		}
		if version := s.book.Version(); version == 0 || s.book == last.book && version == last.version {
			continue
		}
		// Under the subject's lock, so that no book is written after its removal.
		release, busy := r.locks.try(func() []lockKey { return []lockKey{{uid: uid}} })
		if busy == nil {
			saved[uid] = r.saveBook(uid, last)
			release()
		}
	}
}

func (r *Registry) saveBook(uid string, last savedBook) savedBook {
	v := r.view()
	s := v.byUID[uid]
	if !s.isActive() {
		return savedBook{}
	}
	version, claims := s.book.Version(), s.book.Save()
	var err error
	if len(claims) == 0 {
		err = r.Store.DeleteBook(uid)
	} else {
		err = r.Store.SaveBook(uid, store.Book{Fence: s.Fence, Overlay: v.overlay.Digest, Claims: claims})
	}
	pause := time.Duration(len(claims)/claimsPerPeriod) * housekeepingPeriod
	if err == nil {
		return savedBook{book: s.book, version: version, notBefore: time.Now().Add(pause)}
	}
	if !last.failed {
		r.Log.Warn("cannot store a lease book; after a restart its leases would go at the next change", zap.String("subject", uid), zap.Error(err))
	}
	return savedBook{failed: true, notBefore: time.Now().Add(pause + 5*housekeepingPeriod)}
}

func (r *Registry) deleteOrphans(ctx context.Context) error {
	records, err := r.Store.Records()
	for uid, written := range records {
		if time.Since(written) < orphanAge {
			continue
		}
		err = errors.Join(err, r.withSubject(ctx, uid, func(s *subject) error {
			if s != nil {
				return nil
			}
			return r.deleteRecord(uid)
		}))
	}
	return err
}
