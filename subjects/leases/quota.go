package leases

import (
	"cmp"
	"net/netip"
	"slices"

	"fastlet-egress/internal/policy"
)

// One subject's quota. A sandbox chooses what it looks up, and with a wildcard
// or default allow it can find a server that answers whatever it likes.
const (
	MaxAddresses = 8192
	MaxAliases   = 4096

	// maxItems bounds the names and lease elements behind those addresses.
	maxItems     = 6 * MaxAddresses
	maxAdmission = maxItems / 2

	// maxAliasItems bounds the names in the chains behind the aliases.
	maxAliasItems = 6 * MaxAliases

	maxNamesPerAddress = 256
	maxNamesPerAlias   = 8
	maxAliasDepth      = 16

	// A book may run over by this much before it is cut back, so that finding
	// the stalest entries is not a cost of every lookup.
	overrun = 256
)

// items counts the entry's names and elements.
func (e *entry) items() int {
	items := len(e.elements)
	for _, m := range e.mappings {
		items += 1 + len(m.via)
	}
	return items
}

// byStrength orders the mappings of one address. A sandbox must not be able to
// push out its own denials, so those come last.
func byStrength(a, b mapping) int {
	switch {
	case a.blocks == b.blocks:
		return byExpiry(a, b)
	case a.blocks:
		return 1
	}
	return -1
}

// evictionRank puts idle entries first, and last those that deny an address.
func (e *entry) evictionRank() int {
	switch {
	case slices.ContainsFunc(e.mappings, func(m mapping) bool { return m.blocks }):
		return 2
	case e.busy:
		return 1
	}
	return 0
}

// stalestFirst lists the keys in the order in which their entries are evicted.
func (x *index[K]) stalestFirst() []K {
	type candidate struct {
		key  K
		rank int
		used int64 // a copy, because lookups go on during the sort
	}
	candidates := make([]candidate, 0, x.len())
	for key, e := range x.all {
		candidates = append(candidates, candidate{key, e.evictionRank(), e.used.Load()})
	}
	slices.SortFunc(candidates, func(a, b candidate) int { return cmp.Or(a.rank-b.rank, cmp.Compare(a.used, b.used)) })
	keys := make([]K, len(candidates))
	for i, c := range candidates {
		keys[i] = c.key
	}
	return keys
}

func overQuota(addresses, items int) bool {
	return addresses > MaxAddresses+overrun || items > maxItems+4*overrun
}

// makeRoom picks the addresses that have to go for an admission to fit.
func (b *Book) makeRoom(a *admission) (victims []netip.Addr) {
	count, items := b.addresses.len(), b.addresses.items+a.items
	for addr := range a.addresses {
		if !b.Knows(addr) {
			count++
		}
	}
	if !overQuota(count, items) {
		return nil
	}
	for _, addr := range b.addresses.stalestFirst() {
		if count <= MaxAddresses && items <= maxItems {
			break
		}
		if a.addresses[addr] == nil {
			victims, count, items = append(victims, addr), count-1, items-b.addresses.get(addr).items()
		}
	}
	return victims
}

// makeRoomForAliases picks the aliases that end first.
func (b *Book) makeRoomForAliases(adding []mapping) (victims []policy.Name) {
	count, items := b.aliases.len()+len(adding), b.aliases.items+(&entry{mappings: adding}).items()
	if count <= MaxAliases+overrun && items <= maxAliasItems+4*overrun {
		return nil
	}
	for _, target := range b.aliases.stalestFirst() {
		if count <= MaxAliases && items <= maxAliasItems {
			break
		}
		victims, count, items = append(victims, target), count-1, items-b.aliases.get(target).items()
	}
	return victims
}
