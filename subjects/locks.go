package subjects

import (
	"context"
	"net/netip"
	"sync"

	"fastlet-egress/subjects/state"
)

// keyLocks serialises the requests that concern one subject or one address, and
// lets all others run side by side. A request takes all its keys at once, so
// two cannot deadlock. The zero value is ready.
type keyLocks struct {
	mu   sync.Mutex                // guards held
	held map[lockKey]chan struct{} // closed on release
}

// lockKey is a UID or an address.
type lockKey struct {
	uid  string
	addr netip.Addr
}

// acquire waits until every key is free. It calls keys again after each wait,
// because the last holder may have moved the subject to another address.
func (l *keyLocks) acquire(ctx context.Context, keys func() []lockKey) (release func(), err error) {
	for {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		release, busy := l.try(keys)
		if busy == nil {
			return release, nil
		}
		select {
		case <-busy:
		case <-ctx.Done():
		}
	}
}

func (l *keyLocks) try(keys func() []lockKey) (release func(), busy <-chan struct{}) {
	l.mu.Lock()
	defer l.mu.Unlock()
	wanted := keys()
	for _, key := range wanted {
		if busy := l.held[key]; busy != nil {
			return nil, busy
		}
	}
	if l.held == nil {
		l.held = map[lockKey]chan struct{}{}
	}
	released := make(chan struct{})
	for _, key := range wanted {
		l.held[key] = released
	}
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		for _, key := range wanted {
			delete(l.held, key)
		}
		close(released)
	}, nil
}

// withSubjectAndAddr is withSubject that also locks an address, if it is valid, and the subject that has the address now.
func (r *Registry) withSubjectAndAddr(ctx context.Context, uid string, addr netip.Addr, do func(*state.Subject) error) error {
	release, err := r.locks.acquire(ctx, func() []lockKey {
		v, keys := r.view(), []lockKey{{uid: uid}}
		if s := v.Subject(uid); s != nil {
			keys = append(keys, lockKey{addr: s.Network.Addr})
		}
		if addr.IsValid() {
			keys = append(keys, lockKey{addr: addr})
			if holder := v.At(addr); holder != nil {
				keys = append(keys, lockKey{uid: holder.UID})
			}
		}
		return keys
	})
	if err != nil {
		return err
	}
	defer release()
	return do(r.view().Subject(uid))
}

// withSubject runs do under a subject's key lock. The subject is nil if it is absent.
func (r *Registry) withSubject(ctx context.Context, uid string, do func(*state.Subject) error) error {
	return r.withSubjectAndAddr(ctx, uid, netip.Addr{}, do)
}
