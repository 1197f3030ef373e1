package chain

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"fastlet-egress/internal/background"
	"fastlet-egress/internal/policy"
)

const (
	refreshPeriod = 10 * time.Second
	lookupTimeout = 5 * time.Second

	// closedFor is how long an address stays closed after the last answer that had
	// it, because a resolver may give only some of a name's addresses at a time.
	closedFor = 10 * time.Minute

	maxAddresses = 256
)

// Lookup asks one resolver. A name that has no address is no error.
type Lookup func(context.Context, policy.Name) ([]netip.Addr, error)

// Addresses follows the chained proxy's addresses. Sandboxes must not reach any of them: the
// proxy may let the pod's address go anywhere. Closed and Current are safe for concurrent use.
type Addresses struct {
	name    policy.Name
	lookups []Lookup

	// These belong to the goroutine that calls Resolve, and then Run.
	answers  [][]netip.Addr // of each lookup: the last that was no error
	lastSeen map[netip.Addr]time.Time

	closed, current atomic.Pointer[[]netip.Addr]
}

// Resolve finds the proxy's addresses through every lookup. It fails if none gives an address.
func Resolve(ctx context.Context, endpoint Endpoint, lookups ...Lookup) (*Addresses, error) {
	a := &Addresses{name: endpoint.Name, lookups: lookups, answers: make([][]netip.Addr, len(lookups)), lastSeen: map[netip.Addr]time.Time{}}
	if endpoint.Addr.IsValid() {
		a.closed.Store(&[]netip.Addr{endpoint.Addr})
		a.current.Store(a.closed.Load())
		return a, nil
	}
	if err := a.refresh(ctx, func() error { return nil }); err != nil {
		return nil, err
	}
	return a, nil
}

// Closed returns, in order, the addresses that sandboxes must not reach. The slice is shared.
func (a *Addresses) Closed() []netip.Addr { return *a.closed.Load() }

// Current returns the addresses to dial. The slice is shared.
func (a *Addresses) Current() []netip.Addr { return *a.current.Load() }

// Run looks the name up again and again until ctx ends. After each time, it calls
// enforce, which must put Closed into force, before Current gains an address.
func (a *Addresses) Run(ctx context.Context, enforce func() error, failed func(error)) {
	if a.name == "" {
		return
	}
	background.Every(ctx, refreshPeriod, func() {
		if err := a.refresh(ctx, enforce); err != nil && ctx.Err() == nil {
			failed(err)
		}
	})
}

// refresh changes nothing if there is no address at all.
func (a *Addresses) refresh(ctx context.Context, enforce func() error) error {
	err := a.lookUp(ctx)
	var current []netip.Addr
	for _, addr := range slices.Concat(a.answers...) {
		if addr = addr.Unmap(); !slices.Contains(current, addr) && len(current) < maxAddresses {
			current = append(current, addr)
		}
	}
	if len(current) == 0 {
		return errors.Join(fmt.Errorf("%s has no address", a.name), err)
	}
	closed := a.remember(current, time.Now())
	a.closed.Store(&closed)
	if err := enforce(); err != nil {
		return fmt.Errorf("closing the addresses of %s to sandboxes: %w", a.name, err)
	}
	a.current.Store(&current)
	return nil
}

func (a *Addresses) lookUp(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	errs := make([]error, len(a.lookups))
	var running sync.WaitGroup
	for i, lookup := range a.lookups {
		running.Go(func() {
			var answer []netip.Addr
			if answer, errs[i] = lookup(ctx, a.name); errs[i] == nil {
				a.answers[i] = answer
			}
		})
	}
	running.Wait()
	return errors.Join(errs...)
}

// remember returns the addresses that are to be closed now.
func (a *Addresses) remember(current []netip.Addr, now time.Time) []netip.Addr {
	for _, addr := range current {
		a.lastSeen[addr] = now
	}
	newestFirst := slices.SortedFunc(maps.Keys(a.lastSeen), func(x, y netip.Addr) int { return a.lastSeen[y].Compare(a.lastSeen[x]) })
	for i, addr := range newestFirst {
		if i >= maxAddresses || now.Sub(a.lastSeen[addr]) > closedFor {
			delete(a.lastSeen, addr)
		}
	}
	return slices.SortedFunc(maps.Keys(a.lastSeen), netip.Addr.Compare)
}
