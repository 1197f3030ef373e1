package leases

import (
	"net/netip"
	"time"

	"fastlet-egress/internal/policy"
)

// terms works out what mappings earn under one revision of the rules, at one moment.
type terms struct {
	rules policy.Evaluator
	grace time.Duration
	now   time.Time

	// verdicts, unless nil, saves judging a chain again for each of its addresses.
	verdicts map[*chain]policy.Verdict
}

// terms is for a question about one address.
func (b *Book) terms(rules policy.Evaluator, now time.Time) terms {
	return terms{rules: rules, grace: b.grace, now: now}
}

// termsForMany is for a walk over many addresses.
func (b *Book) termsForMany(rules policy.Evaluator, now time.Time) terms {
	return terms{rules, b.grace, now, map[*chain]policy.Verdict{}}
}

// verdict judges a lookup along the chain. A lookup that would not go to our own resolvers counts as denied.
func (t terms) verdict(c *chain) policy.Verdict {
	verdict, known := t.verdicts[c]
	if known {
		return verdict
	}
	if lookup := t.rules.Lookup(c.name); len(lookup.Servers) == 0 && lookup.Fault == nil {
		verdict = t.rules.CheckCNAMEs(lookup.Verdict, c.via)
	}
	if t.verdicts != nil {
		t.verdicts[c] = verdict
	}
	return verdict
}

// until is when an address's mapping ends. Under ExactLeases that holds for TCP alone.
func (t terms) until(m mapping) time.Time {
	if m.blocks {
		return m.expires
	}
	return later(m.expires.Add(t.grace), m.renewed)
}

func (t terms) live(m mapping) bool { return !m.retired && t.until(m).After(t.now) }

func (t terms) aliasLive(alias mapping) bool {
	if t.rules.Policy.ExactLeases() {
		return alias.expires.After(t.now)
	}
	return t.live(alias)
}

// slack is how much shorter than due a lease may be before a lookup renews it.
// Without it, every lookup of a name with TTL 0 would be a transaction.
func (t terms) slack() time.Duration { return min(time.Second, t.grace/8) }

// endsWithTTL reports whether elements of this kind get neither grace nor renewal.
func (t terms) endsWithTTL(kind policy.LeaseKind) bool {
	return kind == policy.DenyAddress || t.rules.Policy.ExactLeases() && kind != kind.ForTCP()
}

// earns is what a mapping gives its address, as long as it is live.
func (t terms) earns(m mapping, addr netip.Addr) policy.Lease {
	if m.blocks {
		return policy.Lease{Blocked: t.rules.DeniesAddressesOf(m.name)}
	}
	return t.rules.LeaseFor(t.verdict(m.chain), addr)
}

// want notes the lease keys that a mapping needs now, and until when.
func (t terms) want(w wanted, m mapping, addr netip.Addr) {
	if !t.live(m) {
		return
	}
	for _, key := range t.rules.LeaseKeys(addr, t.earns(m, addr)) {
		if t.endsWithTTL(key.Kind) {
			if m.expires.After(t.now) {
				w.add(key, m.expires)
			}
			key.Kind = key.Kind.ForTCP()
		}
		w.add(key, t.until(m))
	}
}

// remembered is what the entry's names would earn if none had expired or been retired.
func (t terms) remembered(e *entry, addr netip.Addr) (lease policy.Lease) {
	for _, m := range e.mappings {
		if !m.blocks {
			lease = lease.Join(t.earns(m, addr))
		}
	}
	return lease
}
