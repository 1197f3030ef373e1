package model

import (
	"fmt"
	"net/netip"
	"slices"
)

// claim says that a name led to an address or, without one, to the last of via.
type claim struct {
	name string
	via  []string
	addr netip.Addr

	droppedAt int  // the step that took the lease away, or zero
	nameless  bool // the kernel has the lease, but a restart has lost its name
}

func (c claim) String() string { return fmt.Sprint(c.name, c.via, c.addr) }

func (c claim) live() bool { return c.droppedAt == 0 }

// aliasOf is the name that a live alias lets its subject ask for.
func (c claim) aliasOf() string {
	if !c.live() || c.addr.IsValid() {
		return ""
	}
	return c.via[len(c.via)-1]
}

// book is the reference's lease book. Nothing in it expires, as runs are short.
type book []claim

// verdict is that of the name behind a claim, under the rules of today.
func (r reference) verdict(c claim) nameVerdict {
	v := r.through(r.question(c.name), c.via)
	v.allowed = v.allowed && v.by != byTenant
	return v
}

// lease is what the book gives a flow. One that is open also counts the names
// that were dropped after a step.
func (b book) lease(r reference, f flow, droppedAfter int) (held lease) {
	for _, c := range b {
		if c.addr == f.to.Addr() && (c.live() || c.droppedAt > droppedAfter) {
			earned := r.earns(r.verdict(c), f)
			held.always, held.own = held.always || earned.always, held.own || earned.own
		}
	}
	return held
}

func (r reference) stillAllows(c claim) bool {
	return r.verdict(c).allowed && !r.overlay.denied().cover(c.addr)
}

// fullName is the name under which the proxy judges a flow: a short one gets the search domain through which it was leased.
func (b book) fullName(r reference, f flow) string {
	leased := func(name string) bool {
		return slices.ContainsFunc(b, func(c claim) bool {
			return c.live() && c.name == name && c.addr == f.to.Addr() && r.verdict(c).allowed && r.leasable(c.addr)
		})
	}
	if short := r.name(f.name); f.name == "" || leased(f.name) || !short.allowed && short.by != byDefault {
		return f.name
	}
	for _, domain := range r.search {
		if leased(f.name + "." + domain) {
			return f.name + "." + domain
		}
	}
	return f.name
}

// reply is the answer to a lookup.
type reply struct {
	code  string
	addrs []netip.Addr
	by    string

	secret bool // no upstream may see the name
}

// lookUp returns the reply to a question for addresses, and what it adds to the book.
func (b book) lookUp(r reference, name string, ipv6 bool) (reply, book) {
	denial := "NXDOMAIN"
	if r.policy.dialect == allowOut {
		denial = "REFUSED"
	}
	asked := r.question(name)
	var roots book // the names on whose behalf the answer earns leases
	for _, c := range b {
		if asked.by == byDefault && c.aliasOf() == name {
			roots = append(roots, c)
		}
	}
	switch {
	case asked.allowed:
		roots = append(roots, claim{name: name})
	case len(roots) > 0:
		asked = nameVerdict{allowed: true, by: byAlias}
	default:
		return reply{code: denial, by: asked.by, secret: true}, nil
	}

	source := r.zone
	switch {
	case asked.by == byTenant && !slices.ContainsFunc(r.policy.servers, r.mayAskServer):
		return reply{code: "SERVFAIL", by: byTenant, secret: true}, nil
	case asked.by == byTenant:
		source, roots = r.tenantZone, nil
	}
	via, addrs := source.resolve(name, ipv6)
	if !r.through(asked, via).allowed {
		return reply{code: denial, by: byChain}, nil
	}
	if ipv6 && !r.sidecar {
		return reply{code: "NOERROR", by: "no IPv6"}, nil // but only once the A lookup is allowed
	}
	var earned book
	for _, root := range roots {
		whole := slices.Concat(root.via, via)
		for i := range via {
			earned = append(earned, claim{name: root.name, via: whole[:len(root.via)+i+1]})
		}
		for _, addr := range addrs {
			earned = append(earned, claim{name: root.name, via: whole, addr: addr})
		}
	}
	return reply{code: "NOERROR", addrs: addrs, by: asked.by}, earned
}

func (b book) with(earned book) book {
	for _, c := range earned {
		b = append(slices.DeleteFunc(b, c.sameAs), c)
	}
	return b
}

// uncrowded leaves out the aliases that have had too many names behind them to keep all.
func (b book) uncrowded(all book) book {
	const namesPerAlias = 8
	names := map[string]int{}
	for _, c := range all {
		names[c.aliasOf()]++
	}
	return slices.DeleteFunc(b, func(c claim) bool { return c.aliasOf() != "" && names[c.aliasOf()] > namesPerAlias })
}

func (c claim) sameAs(other claim) bool {
	return c.name == other.name && c.addr == other.addr && slices.Equal(c.via, other.via)
}

// changed is the book after a change to the rules r.
func (b book) changed(r reference, dropAll bool, step int) book {
	b = slices.DeleteFunc(b, func(c claim) bool { return c.nameless })
	for i, c := range b {
		if c.live() && (dropAll || !r.stillAllows(c)) {
			b[i].droppedAt = step
		}
	}
	return b
}

// forgotten is the least that a kill leaves of a book that was not stored: the kernel's leases.
func (b book) forgotten() book {
	b = slices.DeleteFunc(b, func(c claim) bool { return !c.live() || !c.addr.IsValid() })
	for i := range b {
		b[i].nameless = true
	}
	return b
}

// outdated is the most that it leaves: a stored book from before some leases were dropped.
func (b book) outdated(r reference) book {
	for i, c := range b {
		if r.verdict(c).allowed {
			b[i].droppedAt = 0
		}
	}
	return b
}
