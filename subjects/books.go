package subjects

import (
	"context"
	"maps"
	"time"

	"go.uber.org/zap"

	"fastlet-egress/internal/background"
	"fastlet-egress/subjects/leases"
	"fastlet-egress/subjects/state"
)

const (
	bookSavePeriod = time.Second
	bookRetryPause = 5 * time.Second

	// addressesPerPeriod spaces out the writes of a large book that keeps changing.
	addressesPerPeriod = 1000
)

// savedBook is what the disk has of a subject's book.
type savedBook struct {
	book      *leases.Book
	version   uint64
	notBefore time.Time // for the next write
	failed    bool
}

// saveBooks stores the lease books that have changed, once a period and once more when ctx ends.
func (r *Registry) saveBooks(ctx context.Context) {
	if r.cfg.StateInMemory {
		return // no later process could read them
	}
	saved := map[string]savedBook{}
	background.Every(ctx, bookSavePeriod, func() { r.saveChangedBooks(saved) })
	maps.DeleteFunc(saved, func(_ string, last savedBook) bool { return time.Now().Before(last.notBefore) }) // the last round cannot wait
	r.saveChangedBooks(saved)
}

func (r *Registry) saveChangedBooks(saved map[string]savedBook) {
	v := r.view()
	maps.DeleteFunc(saved, func(uid string, _ savedBook) bool { return !v.Subject(uid).Active() })
	for s := range v.Subjects() {
		last := saved[s.UID]
		if !s.Active() || time.Now().Before(last.notBefore) {
			continue
		}
		if version := s.Book.Version(); version == 0 || s.Book == last.book && version == last.version {
			continue
		}
		// The key lock keeps a book from being written after its subject's removal.
		release, busy := r.locks.try(func() []lockKey { return []lockKey{{uid: s.UID}} })
		if busy == nil {
			saved[s.UID] = r.saveBook(s.UID, last)
			release()
		}
	}
}

func bookHeader(fence state.Fence, leaseDigest string) leases.Header {
	return leases.Header{RuntimeInstanceID: fence.Incarnation, AttachmentID: fence.Attachment, Overlay: leaseDigest}
}

func (r *Registry) saveBook(uid string, last savedBook) savedBook {
	v := r.view()
	s := v.Subject(uid)
	if !s.Active() {
		return savedBook{}
	}
	version := s.Book.Version()
	addresses, _ := s.Book.Size()
	var err error
	if s.Book.Empty() {
		err = r.parts.Store.DeleteBook(uid)
	} else {
		err = r.parts.Store.SaveBook(uid, s.Book, bookHeader(s.Fence, v.Overlay.LeaseDigest))
	}
	next := time.Now().Add(time.Duration(addresses/addressesPerPeriod) * bookSavePeriod)
	if err == nil {
		return savedBook{book: s.Book, version: version, notBefore: next}
	}
	if !last.failed {
		r.parts.Log.Warn("cannot store a lease book; after a restart its leases would go at the next change", zap.String("subject", uid), zap.Error(err))
	}
	return savedBook{failed: true, notBefore: next.Add(bookRetryPause)}
}
