package subjects

import "fastlet-egress/nft"

// SkipToGeneration moves on to where next is due, in place of up to 65,535 changes.
func (r *Registry) SkipToGeneration(next nft.Generation) {
	r.issued.Add(uint32(next - 1 - nft.Generation(r.issued.Load())))
}
