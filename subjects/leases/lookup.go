package leases

import (
	"slices"
	"time"

	"fastlet-egress/internal/policy"
)

// Answer is an upstream's reply on its way to the sandbox, or to a lookup of the daemon's own.
type Answer struct {
	policy.Resolution

	// Blocks is set for the addresses of a denied name, which are to be denied too.
	Blocks bool

	// Refreshes is set for the answer to a Question from DueForRefresh. It extends
	// the leases that the name has already, and earns no address and no alias.
	Refreshes bool
}

// Lookup judges a question. An alias can allow a name that only the default denies.
func (b *Book) Lookup(rules policy.Evaluator, name policy.Name, now time.Time) policy.Lookup {
	lookup := rules.Lookup(name)
	if lookup.Allowed || lookup.Reason != policy.ReasonDefault {
		return lookup
	}
	if slices.ContainsFunc(b.aliases.get(name).mappings, b.terms(rules, now).aliasLive) {
		lookup.Verdict = policy.Verdict{Allowed: true, Reason: policy.ReasonAlias}
	}
	return lookup
}

// judge decides an answer, and appends the chains by which it earns its addresses:
// its own chain, and one for each live alias that the asked name is the target of.
func (b *Book) judge(t terms, answer Answer, chains []chain) (policy.Lookup, []chain) {
	rules := t.rules
	if answer.Blocks {
		if rules.DeniesAddressesOf(answer.Name) {
			chains = append(chains, chain{name: answer.Name})
		}
		return policy.Lookup{}, chains
	}
	via := answer.Via()
	lookup := rules.Lookup(answer.Name)
	byDefault := lookup.Reason == policy.ReasonDefault
	lookup.Verdict = rules.CheckCNAMEs(lookup.Verdict, via)
	if len(lookup.Servers) > 0 || lookup.Fault != nil {
		return lookup, chains // a tenant's own servers can say anything, so their word earns nothing
	}
	if lookup.Allowed {
		chains = append(chains, chain{answer.Name, via})
	}
	if !byDefault || lookup.Reason != policy.ReasonDefault || answer.Refreshes {
		return lookup, chains
	}
	for _, alias := range b.aliases.get(answer.Name).mappings {
		if !t.aliasLive(alias) {
			continue
		}
		whole := chain{alias.name, slices.Concat(alias.via, via)}
		// An alias lifts only the default, even if the name behind it is in allow.always.
		verdict := rules.CheckCNAMEs(policy.Verdict{Allowed: true, Reason: policy.ReasonAlias}, via)
		if verdict.Allowed {
			verdict = rules.LookupViaCNAMEs(whole.name, whole.via)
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

// aliasesOf yields the aliases that an answer's CNAMEs make along one chain, and when each expires.
func aliasesOf(answer Answer, c chain, yield func(chain, time.Time)) {
	if answer.Blocks {
		return
	}
	known := len(c.via) - len(answer.Chain)
	for i, hop := range answer.Chain {
		if depth := known + i + 1; depth <= maxAliasDepth {
			yield(chain{c.name, c.via[:depth]}, hop.Expires)
		}
	}
}

// Covers reports whether the answer is allowed and would add nothing to the book.
func (b *Book) Covers(rules policy.Evaluator, answer Answer, now time.Time) bool {
	if answer.Refreshes {
		return false
	}
	t := b.terms(rules, now)
	var room [2]chain
	lookup, chains := b.judge(t, answer, room[:0])
	covered := answer.Blocks || lookup.Allowed && lookup.Fault == nil
	for _, c := range chains {
		for _, a := range answer.Addrs {
			if !t.covers(b.addresses.get(a.Addr), &c, a.Expires, answer.Blocks) {
				return false
			}
		}
		aliasesOf(answer, c, func(alias chain, expires time.Time) {
			covered = covered && t.covers(b.aliases.get(alias.target()), &alias, expires, false)
		})
	}
	return covered
}

// covers reports whether the entry has a mapping of the chain that lasts long enough, and then counts it as used.
func (t terms) covers(e *entry, c *chain, expires time.Time, blocks bool) bool {
	at := e.findMapping(c, blocks)
	if at < 0 || e.mappings[at].retired {
		return false
	}
	m := e.mappings[at]
	if t.rules.Policy.ExactLeases() && expires.After(t.now) && m.expires.Before(expires) {
		return false
	}
	if t.until(m).Add(t.slack()).Before(t.until(mapping{expires: expires, blocks: blocks})) {
		return false
	}
	e.touch(t.now)
	return true
}
