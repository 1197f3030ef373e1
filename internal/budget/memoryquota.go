package budget

import "sync"

// MemoryQuota is a Quota in bytes under which each subject has one charge, which
// rises and falls. It is safe for concurrent use.
type MemoryQuota struct {
	account *Account
	bytes   *Quota

	mu      sync.Mutex // guards charges, and is taken before Quota.mu
	charges map[string]Cost
}

// NewMemoryQuota divides an account between subjects. The three amounts are those of Limits.
func NewMemoryQuota(account *Account, minimum, guaranteed, most Bytes) *MemoryQuota {
	limits := Limits{Minimum: int(minimum), Guaranteed: int(guaranteed), Max: int(most), Account: account, UnitCost: Cost{Heap: 1}}
	return &MemoryQuota{account: account, bytes: NewQuota(limits), charges: map[string]Cost{}}
}

// Raise makes a subject's charge at least cost, or returns an *ExceededError and leaves the charge as it was.
func (q *MemoryQuota) Raise(uid string, cost Cost) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	growth := cost.Total() - q.charges[uid].Total()
	if growth <= 0 {
		return nil
	}
	if q.bytes.Take(uid, int(growth)) != nil {
		exceeded := &ExceededError{Need: growth, Left: Bytes(q.bytes.Room(uid))}
		if q.account != nil {
			exceeded.Use, exceeded.Limit = q.account.use, q.account.budget.limit
		}
		return exceeded
	}
	q.record(uid, cost)
	return nil
}

// Set replaces a subject's charge, whatever the limits say. A zero cost forgets the subject.
func (q *MemoryQuota) Set(uid string, cost Cost) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.bytes.Force(uid, int(cost.Total()-q.charges[uid].Total()))
	q.record(uid, cost)
}

// Charged is a subject's charge.
func (q *MemoryQuota) Charged(uid string) Bytes { return Bytes(q.bytes.Held(uid)) }

// record needs mu. q.bytes has charged every byte as heap, so record tells the account which are the kernel's.
func (q *MemoryQuota) record(uid string, cost Cost) {
	moved := cost.Kernel - q.charges[uid].Kernel
	q.account.Force(Cost{Heap: -moved, Kernel: moved})
	q.charges[uid] = cost
	if cost.Total() == 0 {
		delete(q.charges, uid)
	}
}
