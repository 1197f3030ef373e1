package leases

import (
	"cmp"
	"net/netip"
	"slices"

	"fastlet-egress/internal/policy"
)

// rank is the first criterion of eviction. Lower ranks go first.
type rank uint8

const (
	idle   rank = iota
	pooled      // it has carried TCP lately, so a client may come back without a lookup
	busy
	denial
)

func (e *entry) rank() rank {
	switch {
	case slices.ContainsFunc(e.mappings, func(m mapping) bool { return m.blocks }):
		return denial
	case e.busy:
		return busy
	case !e.lastTCP.IsZero():
		return pooled
	}
	return idle
}

// candidate is an address or, without one, an alias.
type candidate struct {
	addr  netip.Addr
	alias policy.Name
	rank  rank
	used  int64 // a copy, because lookups go on during the sort
}

// stalestFirst lists the book's addresses and aliases in the order in which they are evicted.
func (b *Book) stalestFirst() []candidate {
	candidates := make([]candidate, 0, b.addresses.len()+b.aliases.len())
	for addr, e := range b.addresses.all {
		candidates = append(candidates, candidate{addr: addr, rank: e.rank(), used: e.used.Load()})
	}
	for alias, e := range b.aliases.all {
		candidates = append(candidates, candidate{alias: alias, used: e.used.Load()})
	}
	slices.SortFunc(candidates, func(x, y candidate) int { return cmp.Or(cmp.Compare(x.rank, y.rank), cmp.Compare(x.used, y.used)) })
	return candidates
}

// evict removes the first candidates until the draft is within the limits on counts and, if memory
// is short, a sixteenth below what the subject has already. The margin serves the next lookups.
// It spares the entries that the draft has changed, and those ranked above highest.
func (d *draft) evict(candidates []candidate, highest rank) (addresses, aliases int) {
	quota, uid := d.book.quota, d.book.uid
	target := d.cost.Total()
	if quota.memory.Raise(uid, d.cost) != nil {
		target = max(quota.memory.Charged(uid), minimumBytes) / 16 * 15
	}
	for _, c := range candidates {
		short := d.cost.Total() > target
		tooManyAddresses, tooManyAliases := d.addresses.count > MaxAddresses, d.aliases.count > MaxAliases
		switch {
		case c.rank > highest, !short && !tooManyAddresses && !tooManyAliases:
			return addresses, aliases
		case c.addr.IsValid() && (short || tooManyAddresses) && d.addresses.changed[c.addr] == nil:
			d.addresses.put(c.addr, noEntry)
			addresses++
		case !c.addr.IsValid() && (short || tooManyAliases) && d.aliases.changed[c.alias] == nil:
			d.aliases.put(c.alias, noEntry)
			aliases++
		}
	}
	return addresses, aliases
}
