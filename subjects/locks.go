package subjects

import (
	"context"
	"net/netip"
	"sync"
)

// keyLocks serialises the requests that concern one subject or one address, and
// lets all others run side by side. A request takes all its keys at once, so
// two cannot deadlock. The zero value is ready.
type keyLocks struct {
	mu   sync.Mutex
	held map[lockKey]chan struct{} // closed on release
}

// lockKey is a UID or an address.
type lockKey struct {
	uid  string
	addr netip.Addr
}

// acquire waits until all that keys returns is free. It calls keys again after
// each wait, since the holder may have changed what they are.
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

// withSubjectAndAddr also holds an address, if it is valid, and whoever has it now.
func (r *Registry) withSubjectAndAddr(ctx context.Context, uid string, addr netip.Addr, do func(*subject) error) error {
	release, err := r.locks.acquire(ctx, func() []lockKey {
		v, keys := r.view(), []lockKey{{uid: uid}}
		if s := v.byUID[uid]; s != nil {
			keys = append(keys, lockKey{addr: s.Network.Addr})
		}
		if addr.IsValid() {
			keys = append(keys, lockKey{addr: addr})
			if holder := v.byAddr[addr]; holder != nil {
				keys = append(keys, lockKey{uid: holder.uid})
			}
		}
		return keys
	})
	if err != nil {
		return err
	}
	defer release()
	return do(r.view().byUID[uid])
}

// withSubject runs do while it holds a subject, which is nil if it is absent.
func (r *Registry) withSubject(ctx context.Context, uid string, do func(*subject) error) error {
	return r.withSubjectAndAddr(ctx, uid, netip.Addr{}, do)
}
