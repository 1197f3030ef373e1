package leases

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"

	"fastlet-egress/internal/policy"
)

// One subject's share. A sandbox chooses what it looks up, and with a wildcard
// or default allow it can find a server that answers whatever it likes.
const (
	MaxAddresses = 8192
	MaxAliases   = 4096

	// maxWeight bounds the names and kernel elements behind those addresses.
	maxWeight    = 6 * MaxAddresses
	maxAdmission = maxWeight / 2

	// maxAliasWeight bounds the names in the chains behind the aliases.
	maxAliasWeight = 6 * MaxAliases

	maxNamesPerAddress = 256
	maxNamesPerAlias   = 8
	maxAliasDepth      = 16

	// A book may run over by this much before it is cut back, so that finding
	// the stalest entries is not a cost of every lookup.
	overrun = 256
)

func weightOf(claims []claim) (weight int) {
	for _, c := range claims {
		weight += 1 + len(c.via)
	}
	return weight
}

func (e *entry) weight() int { return len(e.held) + weightOf(e.claims) }

// byStrength orders the claims on one address. A sandbox must not be able to
// push out its own denials, so those come last.
func byStrength(a, b claim) int {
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
	case slices.ContainsFunc(e.claims, func(c claim) bool { return c.blocks }):
		return 2
	case e.busy:
		return 1
	}
	return 0
}

// stalestFirst lists the addresses in the order in which they give way. It is for
// the writer, and sorts without mu, for which every sandbox's lookups may be waiting.
func (b *Book) stalestFirst() []netip.Addr {
	type candidate struct {
		addr netip.Addr
		rank int
		used int64
	}
	candidates := make([]candidate, 0, len(b.entries))
	b.mu.Lock()
	for addr, e := range b.entries {
		candidates = append(candidates, candidate{addr, e.evictionRank(), e.used.UnixMicro()})
	}
	b.mu.Unlock()
	slices.SortFunc(candidates, func(x, y candidate) int { return cmp.Or(x.rank-y.rank, cmp.Compare(x.used, y.used)) })
	addrs := make([]netip.Addr, len(candidates))
	for i, c := range candidates {
		addrs[i] = c.addr
	}
	return addrs
}

func overShare(addresses, weight int) bool {
	return addresses > MaxAddresses+overrun || weight > maxWeight+4*overrun
}

// makeRoom picks the addresses that have to go for an admission to fit.
func (b *Book) makeRoom(a *admission) (victims []netip.Addr) {
	count, weight := len(b.entries), b.weight+a.weight
	for addr := range a.claims {
		if b.entries[addr] == nil {
			count++
		}
	}
	if !overShare(count, weight) {
		return nil
	}
	for _, addr := range b.stalestFirst() {
		if count <= MaxAddresses && weight <= maxWeight {
			break
		}
		if a.claims[addr] == nil {
			victims, count, weight = append(victims, addr), count-1, weight-b.entries[addr].weight()
		}
	}
	return victims
}

// makeRoomForAliases picks the aliases that end first.
func (b *Book) makeRoomForAliases(adding []claim) (victims []policy.Name) {
	count, weight := len(b.aliases)+len(adding), b.aliasWeight+weightOf(adding)
	if count <= MaxAliases+overrun && weight <= maxAliasWeight+4*overrun {
		return nil
	}
	for _, target := range slices.SortedFunc(maps.Keys(b.aliases), func(x, y policy.Name) int {
		return byExpiry(slices.MaxFunc(b.aliases[x], byExpiry), slices.MaxFunc(b.aliases[y], byExpiry))
	}) {
		if count <= MaxAliases && weight <= maxAliasWeight {
			break
		}
		victims, count, weight = append(victims, target), count-1, weight-weightOf(b.aliases[target])
	}
	return victims
}
