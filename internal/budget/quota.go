package budget

import (
	"cmp"
	"errors"
	"math"
	"sync"
)

// Limits say how a Quota divides its resource. The unit is the caller's choice:
// connections, ports, bytes.
type Limits struct {
	// Total is for all subjects together. Zero leaves it to the account.
	Total int

	// Minimum is what a subject may take even from the reserve, which is the last eighth of the total
	// and the account's own reserve. It has to cover one whole piece of work, or the reserve helps nobody.
	Minimum int

	// Guaranteed is what a subject may take while more than the reserve is free.
	Guaranteed int

	// Max is what a subject may borrow up to, while half of the total is free. Zero is no cap.
	Max int

	// Account, unless nil, is charged UnitCost for each unit. The total shrinks to what the account can pay for.
	Account  *Account
	UnitCost Cost
}

// The reasons for which a Quota refuses.
var (
	ErrSubjectLimit = errors.New("the subject has reached its limit")
	ErrPodBusy      = errors.New("the pod is too busy to give the subject more")
)

// reserveDivisor makes an eighth of the total the reserve for subjects that hold little or nothing.
const reserveDivisor = 8

// Quota counts what each subject holds of one resource. It is safe for concurrent use.
type Quota struct {
	limits Limits

	mu    sync.Mutex // guards the fields below, and is taken before Budget.mu
	held  map[string]int
	inUse int
}

// NewQuota returns a quota of which nothing is in use.
func NewQuota(limits Limits) *Quota { return &Quota{limits: limits, held: map[string]int{}} }

// Take gives the subject with this UID n more units, or none. It never waits.
func (q *Quota) Take(uid string, n int) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.limits.Max > 0 && q.held[uid]+n > q.limits.Max {
		return ErrSubjectLimit
	}
	if err := q.charge(uid, n); err != nil {
		return err
	}
	q.add(uid, n)
	return nil
}

// charge decides and pays under one hold of the budget's lock, so that two quotas
// of one account cannot both take the last memory above its reserve.
func (q *Quota) charge(uid string, n int) error {
	account := q.limits.Account
	if account != nil {
		account.budget.mu.Lock()
		defer account.budget.mu.Unlock()
	}
	room, total := q.room(uid)
	switch {
	case n > room:
		if account != nil && total != q.limits.Total {
			account.refusals.Add(1) // memory is what limits the total
		}
		return ErrPodBusy
	case account != nil:
		account.add(q.limits.UnitCost.Times(n))
	}
	return nil
}

// Room is how many more units a subject could take now.
func (q *Quota) Room(uid string) int {
	q.mu.Lock()
	defer q.mu.Unlock()
	if account := q.limits.Account; account != nil {
		account.budget.mu.Lock()
		defer account.budget.mu.Unlock()
	}
	room, _ := q.room(uid)
	return room
}

// room also returns the total for all subjects. It needs mu, and the budget's lock if there is an account.
func (q *Quota) room(uid string) (room, total int) {
	total, unreserved := cmp.Or(q.limits.Total, math.MaxInt), math.MaxInt
	if account, unit := q.limits.Account, q.limits.UnitCost.Total(); account != nil && unit > 0 {
		total = min(total, q.inUse+int(account.left()/unit))
		unreserved = q.inUse + int(account.besideReserve()/unit) // other quotas may share the account
	}
	unreserved = min(unreserved, total-total/reserveDivisor)

	most, held := cmp.Or(q.limits.Max, math.MaxInt), q.held[uid]
	within := func(forSubject, forAll int) int { return min(min(forSubject, most)-held, forAll-q.inUse) }
	minimum := within(max(q.limits.Minimum, 1), total)
	guaranteed := within(q.limits.Guaranteed, unreserved)
	borrowed := within(most, min(total/2, unreserved))
	return max(0, minimum, guaranteed, borrowed), total
}

// Force counts units that a subject has already, whatever the limits say.
func (q *Quota) Force(uid string, n int) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.limits.Account.Force(q.limits.UnitCost.Times(n))
	q.add(uid, n)
}

// Release gives back units that Take or Force has counted.
func (q *Quota) Release(uid string, n int) { q.Force(uid, -n) }

// Held is how many units a subject has.
func (q *Quota) Held(uid string) int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.held[uid]
}

// InUse is how many units all subjects have.
func (q *Quota) InUse() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.inUse
}

func (q *Quota) add(uid string, n int) {
	q.inUse += n
	q.held[uid] += n
	if q.held[uid] == 0 {
		delete(q.held, uid)
	}
}
