// Package budget keeps the process within its container's memory limit, and
// keeps one subject from using up what all subjects need.
//
// Whatever can grow is charged to an Account before it is allocated, and is
// refused if it does not fit. A Quota divides a resource between subjects.
package budget

import (
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
)

// Cost is the memory that something needs. The cgroup counts both parts, but the
// garbage collector sees only the heap, so it has to be told about the rest.
type Cost struct {
	Heap   Bytes // live objects, without any allowance for garbage
	Kernel Bytes // nftables objects and socket buffers
}

// Total is the sum of both parts.
func (c Cost) Total() Bytes { return c.Heap + c.Kernel }

// Plus adds two costs.
func (c Cost) Plus(other Cost) Cost { return Cost{c.Heap + other.Heap, c.Kernel + other.Kernel} }

// Times is the cost of n such things.
func (c Cost) Times(n int) Cost { return Cost{c.Heap * Bytes(n), c.Kernel * Bytes(n)} }

// Use is what an account pays for. Its text is a metric label.
type Use string

// The uses.
const (
	Rules    Use = "rules"    // the operator's rules and fleet configs, parsed and in the kernel
	Policies Use = "policies" // subjects, their policies and the stored tenant configs
	Leases   Use = "leases"   // lease books and their set elements
	Lookups  Use = "lookups"  // DNS queries in flight, DNS connections and the cache
	Relays   Use = "relays"   // the proxy's connections and their socket buffers
	Events   Use = "events"   // journals, and the queues of the log and the webhook
	Requests Use = "requests" // API requests that are being read or answered
)

// shares gives each use, in percent of the usable memory, the part that is kept
// for it alone and the most that it may take. What is kept lets an operator edit
// the rules while sandboxes are busy, and lets sandboxes work beside a large feed.
// The reserve is for subjects that hold little or nothing. However much a use holds,
// the other uses leave its reserve free, and so do its own quotas above their minimum.
var shares = map[Use]struct{ kept, reserve, most Bytes }{
	Rules:    {kept: 10, most: 75},
	Policies: {kept: 3, most: 35},
	Leases:   {kept: 4, reserve: 1, most: 35},
	Lookups:  {kept: 4, reserve: 2, most: 15},
	Relays:   {kept: 10, reserve: 9, most: 45},
	Events:   {kept: 1, most: 8},
	Requests: {kept: 0, most: 15},
}

// Uses lists every use, in alphabetical order.
func Uses() []Use { return slices.Sorted(maps.Keys(shares)) }

const (
	// baseline is what an idle process needs: its code, the runtime and the sockets.
	baseline = 24 * MiB

	// headroomPercent of the limit is left for garbage, and for errors in the estimates.
	headroomPercent = 18
)

// Usable is the part of a container's limit that accounts may hold.
func Usable(limit Bytes) Bytes { return max(limit-baseline-limit/100*headroomPercent, limit/4) }

// Budget is the memory of one process. It is safe for concurrent use, and starts no goroutine.
type Budget struct {
	limit, usable Bytes
	accounts      map[Use]*Account

	// setHeapLimit tells the garbage collector how much of the limit is left to it.
	setHeapLimit func(Bytes)

	// mu guards the fields below and each account's held and claim. No other lock is taken while it is held.
	mu          sync.Mutex
	committed   Bytes // the claims of all accounts
	kernel      Bytes // held by all accounts
	kernelKnown Bytes // what the last call of setHeapLimit allowed for
}

// New returns a budget for a container's limit. setHeapLimit may be nil.
func New(limit Bytes, setHeapLimit func(Bytes)) *Budget {
	b := &Budget{limit: limit, usable: Usable(limit), accounts: map[Use]*Account{}, setHeapLimit: setHeapLimit}
	for use, share := range shares {
		percent := b.usable / 100
		account := &Account{budget: b, use: use, kept: percent * share.kept, reserve: percent * share.reserve, most: percent * share.most}
		account.claim = account.kept
		b.accounts[use] = account
		b.committed += account.claim
	}
	b.tellCollector()
	return b
}

// Limit is the container's limit.
func (b *Budget) Limit() Bytes { return b.limit }

// Account returns the account for a use. A nil budget returns a nil account.
func (b *Budget) Account(use Use) *Account {
	if b == nil {
		return nil
	}
	return b.accounts[use]
}

// kernelStep is how far the kernel's part may move before the collector is told
// again. Telling it stops the world, so not every new socket should.
const kernelStep = 4 * MiB

// tellCollector needs mu.
func (b *Budget) tellCollector() {
	upToDate := b.kernel < b.kernelKnown && b.kernelKnown-b.kernel <= 3*kernelStep
	if b.setHeapLimit == nil || upToDate {
		return
	}
	b.kernelKnown = b.kernel + kernelStep
	// The collector's limit leaves out the program's code, and it may overshoot.
	b.setHeapLimit(max(b.limit-b.kernelKnown-baseline-b.limit/16, b.limit/8))
}

// Account is the memory that one use holds. A nil account has no limit.
type Account struct {
	budget              *Budget
	use                 Use
	kept, reserve, most Bytes

	held     Bytes
	claim    Bytes // what the other accounts have to leave to this one
	refusals atomic.Uint64
}

const unlimited Bytes = 1 << 60

// ExceededError says that something did not fit.
type ExceededError struct {
	Use               Use
	Need, Left, Limit Bytes
}

func (e *ExceededError) Error() string {
	return fmt.Sprintf("not enough memory: it needs %s, and %s is left for %s within the limit of %s", e.Need, e.Left, e.Use, e.Limit)
}

// Take charges a cost, or returns an *ExceededError and charges nothing. It never waits.
func (a *Account) Take(cost Cost) error { return a.Resize(Cost{}, cost) }

// TakeBesideReserve is Take for what no quota counts and a small subject does not need.
func (a *Account) TakeBesideReserve(cost Cost) error {
	if a == nil {
		return nil
	}
	a.budget.mu.Lock()
	defer a.budget.mu.Unlock()
	return a.addWithin(max(a.besideReserve(), 0), cost)
}

// Resize replaces one charge with another. A charge that does not grow always fits.
func (a *Account) Resize(from, to Cost) error {
	if a == nil {
		return nil
	}
	a.budget.mu.Lock()
	defer a.budget.mu.Unlock()
	return a.addWithin(a.left(), to.Plus(from.Times(-1)))
}

// addWithin needs the budget's lock, as do left, besideReserve, ceiling and add.
func (a *Account) addWithin(left Bytes, growth Cost) error {
	if growth.Total() > left {
		a.refusals.Add(1)
		return &ExceededError{Use: a.use, Need: growth.Total(), Left: left, Limit: a.budget.limit}
	}
	a.add(growth)
	return nil
}

// Force charges for what exists already and cannot be refused.
func (a *Account) Force(cost Cost) {
	if a == nil {
		return
	}
	a.budget.mu.Lock()
	defer a.budget.mu.Unlock()
	a.add(cost)
}

// Release gives back what Take or Force has charged.
func (a *Account) Release(cost Cost) { a.Force(cost.Times(-1)) }

// Left is how much more the account could take now.
func (a *Account) Left() Bytes {
	if a == nil {
		return unlimited
	}
	a.budget.mu.Lock()
	defer a.budget.mu.Unlock()
	return a.left()
}

// Most is how much the account could hold if the others held nothing.
func (a *Account) Most() Bytes {
	if a == nil {
		return unlimited
	}
	return a.most
}

// Held is how much the account has taken.
func (a *Account) Held() Bytes {
	if a == nil {
		return 0
	}
	a.budget.mu.Lock()
	defer a.budget.mu.Unlock()
	return a.held
}

func (a *Account) left() Bytes { return max(a.ceiling()-a.held, 0) }

// besideReserve is what is left above the reserve, or above an eighth of the account if that is more.
// It is negative while the reserve is in use.
func (a *Account) besideReserve() Bytes {
	ceiling := a.ceiling()
	return ceiling - max(a.reserve, ceiling/reserveDivisor) - a.held
}

// ceiling is how much the account may hold beside what the others claim.
func (a *Account) ceiling() Bytes {
	unclaimed := max(a.budget.usable-a.budget.committed, 0)
	return min(a.claim+unclaimed, a.most)
}

func (a *Account) add(cost Cost) {
	b := a.budget
	a.held += cost.Total()
	// A reserve that is in use is made whole only from unclaimed memory, never from another account's reserve.
	claim := max(min(a.held+a.reserve, a.ceiling()), a.held, a.kept)
	b.committed += claim - a.claim
	a.claim = claim
	b.kernel += cost.Kernel
	b.tellCollector()
}
