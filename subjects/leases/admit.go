package leases

import (
	"fmt"
	"slices"
	"sync"
	"time"

	"fastlet-egress/internal/policy"
)

// maxAdmission bounds the mappings and elements that one call of Admit goes through,
// and so the time for which one subject's answers hold up the writer.
const maxAdmission = 3 * MaxAddresses

var errTooLarge = fmt.Errorf("the answers in flight would open more than %d leases at once", maxAdmission)

// Outcome is what became of an Answer. With an error it has earned nothing, and must not reach the sandbox.
type Outcome struct {
	policy.Lookup
	Err error
}

// admission is one call of Admit.
type admission struct {
	*draft
	terms
	work int // towards maxAdmission

	stalestFirst                  func() []candidate // sorts at its first call
	evictionFailed                bool
	evictedLeases, evictedAliases int
}

// Admit judges each answer and works out the leases and aliases that they earn.
// What the quota cannot pay for evicts the book's own stalest entries, or else fails.
func (b *Book) Admit(rules policy.Evaluator, answers []Answer, now time.Time) (Edit, []Outcome) {
	a := admission{draft: b.draft(), terms: b.termsForMany(rules, now), stalestFirst: sync.OnceValue(b.stalestFirst)}
	outcomes := make([]Outcome, len(answers))
	for i, answer := range answers {
		var chains []chain
		outcomes[i].Lookup, chains = b.judge(a.terms, answer, nil)
		outcomes[i].Err = a.admit(answer, chains)
	}
	edit := a.edit(now)
	edit.EvictedLeases, edit.EvictedAliases = a.evictedLeases, a.evictedAliases
	return edit, outcomes
}

func (a *admission) admit(answer Answer, chains []chain) error {
	work := 0
	for _, c := range chains {
		work += len(answer.Addrs) * (1 + max(1, a.rules.Name(c.name).Ports.LeaseElements()))
	}
	if a.work+work > maxAdmission {
		return errTooLarge
	}
	a.work += work

	for _, c := range chains {
		if answer.Refreshes {
			a.refresh(answer, &c)
		} else {
			a.add(answer, &c)
		}
	}
	if err := a.makeRoom(answer); err != nil {
		a.rollBack()
		return fmt.Errorf("no room for the leases: %w", err)
	}
	a.keep()
	return nil
}

func (a *admission) add(answer Answer, c *chain) {
	w := wanted{}
	for _, address := range answer.Addrs {
		m := mapping{chain: c, expires: address.Expires, blocks: answer.Blocks}
		e := a.addresses.get(address.Addr).clone()
		e.addMapping(m, maxNamesPerAddress)
		a.want(w, m, address.Addr)
		e.extend(w)
		e.touch(a.now)
		a.addresses.put(address.Addr, e)
	}
	aliasesOf(answer, *c, func(alias chain, expires time.Time) {
		shared := c
		if len(alias.via) < len(c.via) {
			shared = &chain{alias.name, slices.Clone(alias.via)} // a slice of c.via would keep all its names alive
		}
		e := a.aliases.get(alias.target()).clone()
		e.addMapping(mapping{chain: shared, expires: expires}, maxNamesPerAlias)
		e.touch(a.now)
		a.aliases.put(alias.target(), e)
	})
}

// makeRoom has the quota pay for the draft, after evictions if need be.
func (a *admission) makeRoom(answer Answer) error {
	err := a.reserve()
	// Evicting a whole book and putting it back is too slow to repeat for every answer.
	if err == nil || a.evictionFailed {
		return err
	}
	highest := busy // a sandbox must not be able to push out its own denials
	if answer.Blocks {
		highest = denial
	}
	addresses, aliases := a.evict(a.stalestFirst(), highest)
	if err := a.reserve(); err != nil {
		a.evictionFailed = true
		return err
	}
	a.evictedLeases += addresses
	a.evictedAliases += aliases
	return nil
}
