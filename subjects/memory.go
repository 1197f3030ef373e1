package subjects

import (
	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/policy"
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

// reserveMemory charges for a policy that a subject is about to get. Call settleCharge afterwards.
func (r *Registry) reserveMemory(uid string, p *policy.Policy) error {
	if err := r.memory.Raise(uid, r.parts.SubjectCost(p)); err != nil {
		return refuse(ErrConflict, "the subject and its policy do not fit: %v", err)
	}
	return nil
}

// settleCharge makes a subject's charge that of the policy that it has now. It needs the key lock.
func (r *Registry) settleCharge(uid string) {
	var cost budget.Cost
	if s := r.view().Subject(uid); s != nil {
		cost = r.parts.SubjectCost(s.Policy)
	}
	r.memory.Set(uid, cost)
}
