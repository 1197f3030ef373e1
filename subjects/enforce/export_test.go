package enforce

import "fastlet-egress/nft"

// SkipToGeneration moves on to where next is due, in place of up to 65,535 changes.
func (e *Enforcer) SkipToGeneration(next nft.Generation) {
	issued := &e.planner.generations.issued
	issued.Add(uint32(next - 1 - nft.Generation(issued.Load())))
}
