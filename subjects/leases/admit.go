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

// Lookup judges a question. If only the default denies it, an alias may lift that.
func (b *Book) Lookup(rules policy.Evaluator, name policy.Name, now time.Time) policy.Lookup {
	lookup := rules.Lookup(name)
	if lookup.Allowed || lookup.Reason != policy.ReasonDefault {
		return lookup
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if slices.ContainsFunc(b.aliases[name], func(alias claim) bool { return b.live(rules, alias, now) }) {
		lookup.Verdict = policy.Verdict{Allowed: true, Reason: policy.ReasonAlias}
	}
	return lookup
}

// judge decides an answer, and appends the paths by which it earns its addresses:
// its own, and those of the names whose alias it is.
func (b *Book) judge(rules policy.Evaluator, answer Answer, now time.Time, paths []path) (policy.Lookup, []path) {
	if answer.Blocks {
		if rules.Blocks(answer.Name) {
			paths = append(paths, path{name: answer.Name})
		}
		return policy.Lookup{}, paths
	}
	via := answer.Via()
	lookup := rules.Lookup(answer.Name)
	byDefault := lookup.Reason == policy.ReasonDefault
	if lookup.Verdict = rules.Through(lookup.Verdict, via); len(lookup.Servers) > 0 || lookup.Fault != nil {
		return lookup, paths // a tenant's own servers can say anything, so their word earns nothing
	}
	if lookup.Allowed {
		paths = append(paths, path{answer.Name, via})
	}
	if !byDefault || lookup.Reason != policy.ReasonDefault {
		return lookup, paths
	}
	for _, alias := range b.aliases[answer.Name] {
		if !b.live(rules, alias, now) {
			continue
		}
		whole := path{alias.name, slices.Concat(alias.via, via)}
		// An alias lifts only the default, even if the name behind it is in allow.always.
		verdict := rules.Through(policy.Verdict{Allowed: true, Reason: policy.ReasonAlias}, via)
		if verdict.Allowed {
			verdict = rules.Chain(whole.name, whole.via)
		}
		if verdict.Allowed {
			paths = append(paths, whole)
			verdict = policy.Verdict{Allowed: true, Reason: policy.ReasonAlias}
		}
		if !lookup.Allowed {
			lookup.Verdict = verdict
		}
	}
	return lookup, paths
}

// aliasesOf yields the aliases that an answer's CNAMEs make along one path.
func aliasesOf(answer Answer, p path, yield func(claim)) {
	if answer.Blocks {
		return
	}
	known := len(p.via) - len(answer.Chain)
	for i, hop := range answer.Chain {
		if depth := known + i + 1; depth <= maxAliasDepth {
			yield(claim{path: path{p.name, p.via[:depth]}, expires: hop.Expires})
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
	b.mu.Lock()
	defer b.mu.Unlock()
	var room [2]path
	lookup, paths := b.judge(rules, answer, now, room[:0])
	covered, slack := answer.Blocks || lookup.Allowed && lookup.Fault == nil, b.slack(rules)
	has := func(claims []claim, wanted claim) bool {
		at := findClaim(claims, wanted)
		return at >= 0 && !claims[at].retired && !claims[at].expires.Add(slack).Before(wanted.expires)
	}
	for _, p := range paths {
		for _, a := range answer.Addrs {
			e := b.entries[a.Addr]
			if e == nil || !has(e.claims, claim{path: p, expires: a.Expires, blocks: answer.Blocks}) {
				return false
			}
			e.used = now
		}
		aliasesOf(answer, p, func(alias claim) { covered = covered && has(b.aliases[alias.target()], alias) })
	}
	return covered
}

func (c claim) target() policy.Name { return c.via[len(c.via)-1] }

func findClaim(claims []claim, c claim) int {
	return slices.IndexFunc(claims, func(other claim) bool { return other.equal(c.path) && other.blocks == c.blocks })
}

// addClaim never shortens a live claim. When the list is full, the weakest gives way.
func addClaim(claims []claim, c claim, limit int) []claim {
	at := findClaim(claims, c)
	switch {
	case at >= 0 && !claims[at].retired:
		c.expires = later(c.expires, claims[at].expires)
	case at < 0 && len(claims) < limit:
		return append(claims, c)
	case at < 0:
		at = findClaim(claims, slices.MinFunc(claims, byStrength))
	}
	claims[at] = c
	return claims
}

// admission gathers what a run of answers adds.
type admission struct {
	claims   map[netip.Addr][]claim
	aliases  []claim
	openings map[policy.LeaseKey]time.Time
	weight   int
}

var errTooLarge = fmt.Errorf("the answers in flight would open more than %d leases at once", maxAdmission)

// Admit judges each answer and works out the leases and aliases that they earn.
func (b *Book) Admit(rules policy.Evaluator, answers []Answer, now time.Time) (Edit, []Outcome) {
	a := admission{claims: map[netip.Addr][]claim{}, openings: map[policy.LeaseKey]time.Time{}}
	outcomes := make([]Outcome, len(answers))
	for i, answer := range answers {
		var paths []path
		outcomes[i].Lookup, paths = b.judge(rules, answer, now, nil)
		outcomes[i].Err = b.gather(&a, rules, answer, paths, now)
	}

	edit := Edit{Grant: b.lacking(a.openings)}
	victims, staleAliases := b.makeRoom(&a), b.makeRoomForAliases(a.aliases)
	for _, addr := range victims {
		for _, h := range b.entries[addr].held {
			edit.Revoke = append(edit.Revoke, h.timed(addr))
		}
	}
	edit.EvictedLeases, edit.EvictedAliases = len(victims), len(staleAliases)

	edit.apply = func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.version++
		for _, addr := range victims {
			b.change(addr, func(e *entry) { *e = entry{} })
		}
		for _, target := range staleAliases {
			b.changeAliases(target, func([]claim) []claim { return nil })
		}
		b.record(&a, edit.Grant, now)
	}
	return edit, outcomes
}

func (b *Book) gather(a *admission, rules policy.Evaluator, answer Answer, paths []path, now time.Time) error {
	weight := 0
	for _, p := range paths {
		ports := 0
		for range rules.Name(p.name).Ports.Each {
			ports++
		}
		weight += len(answer.Addrs) * (1 + len(p.via) + max(1, ports))
	}
	if a.weight+weight > maxAdmission {
		return errTooLarge
	}
	a.weight += weight

	for _, p := range paths {
		aliasesOf(answer, p, func(alias claim) { a.aliases = append(a.aliases, alias) })
		for _, address := range answer.Addrs {
			c := claim{path: p, expires: address.Expires, blocks: answer.Blocks}
			a.claims[address.Addr] = append(a.claims[address.Addr], c)
			if b.live(rules, c, now) {
				b.want(a.openings, rules, c, address.Addr)
			}
		}
	}
	return nil
}

// want notes the openings that a live claim needs.
func (b *Book) want(openings map[policy.LeaseKey]time.Time, rules policy.Evaluator, c claim, addr netip.Addr) {
	for _, opening := range rules.LeaseKeys(addr, earns(rules, c, addr)) {
		openings[opening] = later(openings[opening], b.until(rules, c))
	}
}

// lacking lists the openings that the kernel does not hold for as long as they are wanted.
func (b *Book) lacking(wanted map[policy.LeaseKey]time.Time) (grants []Element) {
	for opening, until := range wanted {
		e := b.entries[opening.Addr]
		if at := e.holding(opening); at < 0 || e.held[at].until.Before(until) {
			grants = append(grants, Element{opening, until, at >= 0})
		}
	}
	return grants
}

func (b *Book) record(a *admission, granted []Element, now time.Time) {
	for addr, claims := range a.claims {
		b.change(addr, func(e *entry) {
			e.used = now
			for _, c := range claims {
				e.claims = addClaim(e.claims, c, maxNamesPerAddress)
			}
		})
	}
	for _, t := range granted {
		b.change(t.Addr, func(e *entry) { e.hold(t) })
	}
	for _, alias := range a.aliases {
		b.addAlias(alias)
	}
}
