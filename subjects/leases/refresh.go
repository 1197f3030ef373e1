package leases

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"time"

	"fastlet-egress/internal/policy"
)

const (
	// poolIdleTime is for how long after its last TCP flow an address is refreshed.
	poolIdleTime = time.Hour

	// lastTCPStep keeps an open flow from changing its entry, and the book's file, in every period.
	lastTCPStep = time.Minute
)

func (e *entry) noteUse(use Use, now time.Time) {
	e.busy = use != Unused
	switch {
	case use >= ClosedTCP && now.Sub(e.lastTCP) >= lastTCPStep:
		e.lastTCP = now
	case !e.carriedTCP(now):
		e.lastTCP = time.Time{}
	}
}

func (e *entry) carriedTCP(now time.Time) bool { return now.Sub(e.lastTCP) < poolIdleTime+lastTCPStep }

// refreshable reports whether a background lookup may extend the mapping.
func (t terms) refreshable(e *entry, m mapping) bool {
	return e.carriedTCP(t.now) && !m.retired && !m.blocks && (t.live(m) || t.due(t.until(m)))
}

func (t terms) awaitsRefresh(e *entry, m mapping) bool {
	return t.refreshable(e, m) && t.due(t.until(m))
}

// needsLease reports whether a connection to addr by the mapping's name could fail once the mapping has ended.
func (t terms) needsLease(m mapping, addr netip.Addr) bool {
	return len(t.rules.LeaseKeys(addr, t.earns(m, addr))) > 0 || t.verdict(m.chain).HTTPOnly
}

// Question is a lookup for the daemon to make on a subject's behalf.
type Question struct {
	Name policy.Name
	IPv6 bool
}

// DueForRefresh lists the lookups that would keep an idle connection pool working: those of
// the names whose lease is about to end, and whose address has carried TCP in the last hour.
// The most recently used come first. Call it after each Renew, and Admit each answer with Refreshes set.
func (b *Book) DueForRefresh(rules policy.Evaluator, now time.Time) []Question {
	t := b.termsForMany(rules, now)
	lastUse := map[Question]time.Time{}
	for addr, e := range b.addresses.all {
		if !e.carriedTCP(now) {
			continue
		}
		// A name has several mappings if its CNAMEs have changed, and the latest counts.
		ends := map[policy.Name]time.Time{}
		for _, m := range e.mappings {
			if t.refreshable(e, m) && t.needsLease(m, addr) {
				ends[m.name] = later(ends[m.name], t.until(m))
			}
		}
		for name, until := range ends {
			if question := (Question{name, addr.Is6()}); t.due(until) {
				lastUse[question] = later(lastUse[question], e.lastTCP)
			}
		}
	}
	return slices.SortedFunc(maps.Keys(lastUse), func(x, y Question) int {
		return cmp.Or(lastUse[y].Compare(lastUse[x]), cmp.Compare(x.Name, y.Name))
	})
}

// refresh extends the leases of the answer's addresses that its name holds already. It counts as a
// renewal, not as a lookup, so under ExactLeases it opens nothing but TCP.
func (a *admission) refresh(answer Answer, c *chain) {
	w := wanted{}
	for _, address := range answer.Addrs {
		old := a.addresses.get(address.Addr)
		at := slices.IndexFunc(old.mappings, func(m mapping) bool { return m.name == c.name && a.refreshable(old, m) })
		if at < 0 {
			continue
		}
		// A cached answer may have little of its TTL left, so the lease gets at least what a renewal gives.
		m := mapping{chain: c, expires: old.mappings[at].expires, renewed: later(address.Expires.Add(a.grace), a.renewedUntil())}
		e := old.clone()
		e.addMapping(m, maxNamesPerAddress)
		a.want(w, m, address.Addr)
		e.extend(w)
		a.addresses.put(address.Addr, e)
	}
}
