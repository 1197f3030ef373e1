package subjects

import (
	"fastlet-egress/internal/budget"
	"fastlet-egress/subjects/state"
)

// A policy of a few rules fits the minimum, so a new sandbox and a lockdown can
// use the reserve. The guarantee covers some hundreds of rules.
const (
	minimumPolicyBytes    = 96 * budget.KiB
	guaranteedPolicyBytes = 256 * budget.KiB
)

func newPolicyQuota(account *budget.Account) *budget.MemoryQuota {
	return budget.NewMemoryQuota(account, minimumPolicyBytes, guaranteedPolicyBytes, 0)
}

func (r *Registry) costOf(s *state.Registration) budget.Cost {
	cost := r.parts.SubjectCost(s.Policy)
	if s.Vault.Current != nil {
		cost.Heap += budget.Bytes(s.Vault.Current.HeapBytes())
	}
	return cost
}

// reserveMemory charges for the policy and vault that a subject is about to have. Call settleCharge afterwards.
func (r *Registry) reserveMemory(next *state.Registration) error {
	if err := r.memory.Raise(next.UID, r.costOf(next)); err != nil {
		return refuse(ErrConflict, "the subject, its policy and its vault do not fit: %v", err)
	}
	return nil
}

// settleCharge makes a subject's charge that of what it has now. It needs the key lock.
func (r *Registry) settleCharge(uid string) {
	var cost budget.Cost
	if s := r.view().Subject(uid); s != nil {
		cost = r.costOf(&s.Registration)
	}
	r.memory.Set(uid, cost)
}
