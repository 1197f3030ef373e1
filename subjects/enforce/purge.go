package enforce

import (
	"context"
	"net/netip"

	"fastlet-egress/nft"
	"fastlet-egress/subjects/state"
)

// maxUnpurgedTenants is how many departed tenants of one address may have entries in conntrack.
// Each may have filled its quota of flows, so past this number an activation waits.
const maxUnpurgedTenants = 64

func tenancyOf(s *state.Subject) nft.Tenancy {
	return nft.Tenancy{Source: s.Network.Addr, Zone: nft.Zone(s.Zone)}
}

// Purge has every flow of a subject that is no longer active ended, in the background.
func (e *Enforcer) Purge(s *state.Subject) { e.sweeper.purge(tenancyOf(s)) }

// AwaitPurge returns once the flows from an address that Purge was asked to end are gone.
func (e *Enforcer) AwaitPurge(ctx context.Context, source netip.Addr) error {
	e.sweeper.mu.Lock()
	swept := e.sweeper.purges[nft.Tenancy{Source: source}] // each purge of the address renews this one
	e.sweeper.mu.Unlock()
	if swept == nil {
		return nil
	}
	e.sweeper.purgeWaiters.Add(1)
	defer e.sweeper.purgeWaiters.Add(-1)
	e.sweeper.hurry.Notify()
	return e.sweeper.await(ctx, swept)
}

// AwaitAddress returns once a subject may be activated at an address without getting the packets of an
// earlier tenant's flows. That is at once if the subject can have a conntrack zone of its own.
func (e *Enforcer) AwaitAddress(ctx context.Context, source netip.Addr) error {
	if e.planner.hasZones && e.sweeper.unpurgedAt(source) < maxUnpurgedTenants {
		return nil
	}
	return e.AwaitPurge(ctx, source)
}

// purge has a coming pass end all flows of the tenancies.
func (s *sweeper) purge(tenancies ...nft.Tenancy) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, t := range tenancies {
		s.purges[t] = s.next
		// A slot's queries are in the default zone while the slot is not active.
		s.purges[nft.Tenancy{Source: t.Source}] = s.next
	}
	s.wake.Notify()
}

// unpurgedAt counts the tenancies of an address that may still have entries.
func (s *sweeper) unpurgedAt(source netip.Addr) (count int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for t := range s.purges {
		if t.Source == source {
			count++
		}
	}
	return count
}

// cleanZone returns a zone in which an address has no entries, and which no purge is about to empty.
// It prefers the default zone, which costs a packet nothing and needs no rule.
func (s *sweeper) cleanZone(source netip.Addr) nft.Zone {
	s.mu.Lock()
	defer s.mu.Unlock()
	var zone nft.Zone
	for s.purges[nft.Tenancy{Source: source, Zone: zone}] != nil {
		// Zones are used in turn, so that whoever reads conntrack does not take one tenant for another.
		s.zonesIssued++
		zone = nft.FirstZone + s.zonesIssued%(nft.LastZone-nft.FirstZone+1)
	}
	return zone
}
