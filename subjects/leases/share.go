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

	maxNamesPerAddress = 256
	maxNamesPerAlias   = 8
	maxAliasDepth      = 16

	// A book may run over by this much before it is cut back, so that finding
	// the stalest entries is not a cost of every lookup.
	overrun = 256
)

func (e *entry) weight() int {
	weight := len(e.held)
	for _, c := range e.claims {
		weight += 1 + len(c.via)
	}
	return weight
}

// evictionRank puts idle entries first, and last those that deny an address:
// a sandbox must not be able to push out its own denials.
func (e *entry) evictionRank() int {
	switch {
	case slices.ContainsFunc(e.claims, func(c claim) bool { return c.blocks }):
		return 2
	case e.busy:
		return 1
	}
	return 0
}

// makeRoom picks the addresses that have to go for an admission to fit.
func (b *Book) makeRoom(a *admission) (victims []netip.Addr) {
	count, weight := len(b.entries), b.weight+a.weight
	for addr := range a.claims {
		if b.entries[addr] == nil {
			count++
		}
	}
	if count <= MaxAddresses+overrun && weight <= maxWeight+4*overrun {
		return nil
	}

	type candidate struct {
		addr         netip.Addr
		rank, weight int
		used         int64
	}
	candidates := make([]candidate, 0, len(b.entries))
	b.mu.Lock()
	for addr, e := range b.entries {
		if a.claims[addr] == nil {
			candidates = append(candidates, candidate{addr, e.evictionRank(), e.weight(), e.used.UnixNano()})
		}
	}
	b.mu.Unlock()
	slices.SortFunc(candidates, func(x, y candidate) int { return cmp.Or(cmp.Compare(x.rank, y.rank), cmp.Compare(x.used, y.used)) })
	for _, c := range candidates {
		if count <= MaxAddresses && weight <= maxWeight {
			break
		}
		victims, count, weight = append(victims, c.addr), count-1, weight-c.weight
	}
	return victims
}

// makeRoomForAliases picks the aliases that end first.
func (b *Book) makeRoomForAliases(adding int) []policy.Name {
	excess := len(b.aliases) + adding - MaxAliases
	if excess <= overrun {
		return nil
	}
	targets := slices.SortedFunc(maps.Keys(b.aliases), func(x, y policy.Name) int {
		return byExpiry(slices.MaxFunc(b.aliases[x], byExpiry), slices.MaxFunc(b.aliases[y], byExpiry))
	})
	return targets[:min(excess, len(targets))]
}
