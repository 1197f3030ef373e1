package leases

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	"fastlet-egress/internal/policy"
)

// Answer is an upstream's reply on its way to the sandbox.
type Answer struct {
	policy.Resolution

	// Blocks marks the addresses of a denied name, which are to be denied too.
	Blocks bool
}

// Outcome is what became of an Answer.
type Outcome struct {
	policy.Lookup
	Err error
}

// Lookup judges a question. An alias can allow a name that only the default denies.
func (b *Book) Lookup(rules policy.Evaluator, name policy.Name, now time.Time) policy.Lookup {
	lookup := rules.Lookup(name)
	if lookup.Allowed || lookup.Reason != policy.ReasonDefault {
		return lookup
	}
	if slices.ContainsFunc(b.aliases.get(name).mappings, func(alias mapping) bool { return b.live(rules, alias, now) }) {
		lookup.Verdict = policy.Verdict{Allowed: true, Reason: policy.ReasonAlias}
	}
	return lookup
}

// judge decides an answer, and appends the chains by which it earns its addresses:
// its own chain, and one for each live alias that the asked name is the target of.
func (b *Book) judge(rules policy.Evaluator, answer Answer, now time.Time, chains []chain) (policy.Lookup, []chain) {
	if answer.Blocks {
		if rules.Blocks(answer.Name) {
			chains = append(chains, chain{name: answer.Name})
		}
		return policy.Lookup{}, chains
	}
	via := answer.Via()
	lookup := rules.Lookup(answer.Name)
	byDefault := lookup.Reason == policy.ReasonDefault
	if lookup.Verdict = rules.Through(lookup.Verdict, via); len(lookup.Servers) > 0 || lookup.Fault != nil {
		return lookup, chains // a tenant's own servers can say anything, so their word earns nothing
	}
	if lookup.Allowed {
		chains = append(chains, chain{answer.Name, via})
	}
	if !byDefault || lookup.Reason != policy.ReasonDefault {
		return lookup, chains
	}
	for _, alias := range b.aliases.get(answer.Name).mappings {
		if !b.live(rules, alias, now) {
			continue
		}
		whole := chain{alias.name, slices.Concat(alias.via, via)}
		// An alias lifts only the default, even if the name behind it is in allow.always.
		verdict := rules.Through(policy.Verdict{Allowed: true, Reason: policy.ReasonAlias}, via)
		if verdict.Allowed {
			verdict = rules.Chain(whole.name, whole.via)
		}
		if verdict.Allowed {
			chains = append(chains, whole)
			verdict = policy.Verdict{Allowed: true, Reason: policy.ReasonAlias}
		}
		if !lookup.Allowed {
			lookup.Verdict = verdict
		}
	}
	return lookup, chains
}

// aliasesOf yields the aliases that an answer's CNAMEs make along one chain.
func aliasesOf(answer Answer, c chain, yield func(mapping)) {
	if answer.Blocks {
		return
	}
	known := len(c.via) - len(answer.Chain)
	for i, hop := range answer.Chain {
		if depth := known + i + 1; depth <= maxAliasDepth {
			yield(mapping{chain: chain{c.name, c.via[:depth]}, expires: hop.Expires})
		}
	}
}

// slack is how much shorter than due a lease may be before a lookup renews it.
// Without it, every lookup of a name with TTL 0 would be a transaction.
func (b *Book) slack(rules policy.Evaluator) time.Duration {
	if rules.Policy.ExactLeases() {
		return 0
	}
	return min(time.Second, b.grace/8)
}

// Covers reports whether the answer is allowed and would add nothing to the book.
func (b *Book) Covers(rules policy.Evaluator, answer Answer, now time.Time) bool {
	var room [2]chain
	lookup, chains := b.judge(rules, answer, now, room[:0])
	covered, slack := answer.Blocks || lookup.Allowed && lookup.Fault == nil, b.slack(rules)
	has := func(e *entry, wanted mapping) bool {
		at := e.findMapping(wanted)
		return at >= 0 && !e.mappings[at].retired && !e.mappings[at].expires.Add(slack).Before(wanted.expires)
	}
	for _, c := range chains {
		for _, a := range answer.Addrs {
			e := b.addresses.get(a.Addr)
			if !has(e, mapping{chain: c, expires: a.Expires, blocks: answer.Blocks}) {
				return false
			}
			e.used.Store(now.UnixMicro())
		}
		aliasesOf(answer, c, func(alias mapping) { covered = covered && has(b.aliases.get(alias.target()), alias) })
	}
	return covered
}

// admission gathers what a run of answers adds.
type admission struct {
	addresses map[netip.Addr]*entry // the entries as they will be
	aliases   []mapping
	wanted    map[policy.LeaseKey]time.Time
	items     int
}

var errTooLarge = fmt.Errorf("the answers in flight would open more than %d leases at once", maxAdmission)

// Admit judges each answer and works out the leases and aliases that they earn.
func (b *Book) Admit(rules policy.Evaluator, answers []Answer, now time.Time) (Edit, []Outcome) {
	a := admission{addresses: map[netip.Addr]*entry{}, wanted: map[policy.LeaseKey]time.Time{}}
	outcomes := make([]Outcome, len(answers))
	for i, answer := range answers {
		var chains []chain
		outcomes[i].Lookup, chains = b.judge(rules, answer, now, nil)
		outcomes[i].Err = b.gather(&a, rules, answer, chains, now)
	}

	var edit Edit
	for key, until := range a.wanted {
		edit.Grant = a.addresses[key.Addr].extend(key, until, edit.Grant)
	}
	victims, staleAliases := b.makeRoom(&a), b.makeRoomForAliases(a.aliases)
	for _, addr := range victims {
		edit.Revoke = append(edit.Revoke, b.addresses.get(addr).elements...)
	}
	edit.EvictedLeases, edit.EvictedAliases = len(victims), len(staleAliases)

	edit.apply = func() {
		for _, addr := range victims {
			b.addresses.put(addr, noEntry)
		}
		for _, target := range staleAliases {
			b.aliases.put(target, noEntry)
		}
		for addr, e := range a.addresses {
			e.used.Store(now.UnixMicro())
			b.addresses.put(addr, e)
		}
		for _, alias := range a.aliases {
			b.addAlias(alias)
		}
		b.version.Add(1)
	}
	return edit, outcomes
}

func (b *Book) gather(a *admission, rules policy.Evaluator, answer Answer, chains []chain, now time.Time) error {
	items := 0
	for _, c := range chains {
		ports := 0
		for range rules.Name(c.name).Ports.Each {
			ports++
		}
		items += len(answer.Addrs) * (1 + len(c.via) + max(1, ports))
	}
	if a.items+items > maxAdmission {
		return errTooLarge
	}
	a.items += items

	for _, c := range chains {
		aliasesOf(answer, c, func(alias mapping) { a.aliases = append(a.aliases, alias) })
		for _, address := range answer.Addrs {
			if a.addresses[address.Addr] == nil {
				a.addresses[address.Addr] = b.addresses.get(address.Addr).clone()
			}
			m := mapping{chain: c, expires: address.Expires, blocks: answer.Blocks}
			a.addresses[address.Addr].addMapping(m, maxNamesPerAddress)
			if b.live(rules, m, now) {
				b.want(a.wanted, rules, m, address.Addr)
			}
		}
	}
	return nil
}

// want notes the lease keys that a live mapping needs, and until when.
func (b *Book) want(wanted map[policy.LeaseKey]time.Time, rules policy.Evaluator, m mapping, addr netip.Addr) {
	for _, key := range rules.LeaseKeys(addr, earns(rules, m, addr)) {
		wanted[key] = later(wanted[key], b.until(rules, m))
	}
}
