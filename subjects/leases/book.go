// Package leases is a subject's lease book: which names earned which addresses,
// which CNAME targets it may ask for, and what the kernel holds because of that.
//
// It does no I/O and reads no clock. A change is first worked out as an Edit,
// and applied to the book only once the kernel has accepted it.
package leases

import (
	"net/netip"
	"slices"
	"sync"
	"time"

	"fastlet-egress/internal/policy"
)

// Book is safe for many readers beside one writer, who alone makes Edits and
// applies each before making the next.
type Book struct {
	grace time.Duration

	mu      sync.Mutex // the writer needs it only to write, or to read entry.used
	entries map[netip.Addr]*entry
	aliases map[policy.Name][]claim // by target; the last of via is that target
	weight  int                     // of all entries
	version uint64

	aliasWeight int
}

// entry is all that is known about one address.
type entry struct {
	claims []claim
	held   []holding
	used   time.Time // when a lookup last gave this address
	busy   bool      // a flow to it was open at the last look
}

// path is a name that was asked for, and the CNAME targets that it led through.
type path struct {
	name policy.Name
	via  []policy.Name
}

func (p path) equal(other path) bool { return p.name == other.name && slices.Equal(p.via, other.via) }

type claim struct {
	path
	expires time.Time // when the TTL runs out; grace comes on top
	blocks  bool      // the name is denied, and so is this address

	// A retired claim earns nothing. It stays while a flow to the address is
	// open, so that the flow can be judged again by its name.
	retired bool
}

// holding is an opening that the kernel has, or had until a moment ago.
type holding struct {
	kind  policy.LeaseKind
	port  uint16
	until time.Time
}

// Element is an opening and when it ends.
type Element struct {
	policy.LeaseKey
	Until time.Time
	Held  bool // the kernel may have it already
}

// Edit is a change that the kernel has yet to accept.
type Edit struct {
	Grant, Revoke []Element

	// What had to go to keep the book within its share.
	EvictedLeases, EvictedAliases int

	apply func()
}

// Apply writes the edit into its book.
func (e Edit) Apply() {
	if e.apply != nil {
		e.apply()
	}
}

// NewBook returns an empty book whose leases outlast their TTL by grace.
func NewBook(grace time.Duration) *Book {
	return &Book{grace: grace, entries: map[netip.Addr]*entry{}, aliases: map[policy.Name][]claim{}}
}

func (b *Book) until(rules policy.Evaluator, c claim) time.Time {
	if c.blocks || rules.Policy.ExactLeases() {
		return c.expires
	}
	return c.expires.Add(b.grace)
}

func (b *Book) live(rules policy.Evaluator, c claim, now time.Time) bool {
	return !c.retired && b.until(rules, c).After(now)
}

// earns is what a claim gives its address under these rules, were it live.
func earns(rules policy.Evaluator, c claim, addr netip.Addr) policy.Lease {
	if c.blocks {
		return policy.Lease{Blocked: rules.Blocks(c.name)}
	}
	return rules.Earns(rules.Chain(c.name, c.via), addr)
}

func (h holding) timed(addr netip.Addr) Element {
	return Element{policy.LeaseKey{Addr: addr, Kind: h.kind, Port: h.port}, h.until, true}
}

func (e *entry) holding(o policy.LeaseKey) int {
	if e == nil {
		return -1
	}
	return slices.IndexFunc(e.held, func(h holding) bool { return h.kind == o.Kind && h.port == o.Port })
}

func (e *entry) hold(t Element) {
	if at := e.holding(t.LeaseKey); at >= 0 {
		e.held[at].until = t.Until
	} else {
		e.held = append(e.held, holding{t.Kind, t.Port, t.Until})
	}
}

// change edits an entry, making it if need be. The caller holds mu.
func (b *Book) change(addr netip.Addr, edit func(*entry)) {
	e := b.entries[addr]
	if e == nil {
		e = &entry{}
		b.entries[addr] = e
	}
	b.weight -= e.weight()
	edit(e)
	b.weight += e.weight()
	if len(e.claims)+len(e.held) == 0 {
		delete(b.entries, addr)
	}
}

// changeAliases edits the claims on one target. The caller holds mu.
func (b *Book) changeAliases(target policy.Name, edit func([]claim) []claim) {
	b.aliasWeight -= weightOf(b.aliases[target])
	claims := edit(b.aliases[target])
	b.aliasWeight += weightOf(claims)
	if b.aliases[target] = claims; len(claims) == 0 {
		delete(b.aliases, target)
	}
}

func (b *Book) addAlias(alias claim) {
	b.changeAliases(alias.target(), func(claims []claim) []claim { return addClaim(claims, alias, maxNamesPerAlias) })
}

// Lease returns what the kernel holds for addr.
func (b *Book) Lease(addr netip.Addr, now time.Time) policy.Lease {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.entries[addr].heldLease(addr, now)
}

func (e *entry) heldLease(addr netip.Addr, now time.Time) (lease policy.Lease) {
	if e == nil {
		return lease
	}
	for _, h := range e.held {
		if h.until.After(now) {
			lease = lease.Join(h.timed(addr).Lease())
		}
	}
	return lease
}

// Remembered is Lease for a flow that is already open. It also counts names
// whose lease has run out or was dropped, as long as the rules still allow them.
func (b *Book) Remembered(rules policy.Evaluator, addr netip.Addr, now time.Time) policy.Lease {
	b.mu.Lock()
	defer b.mu.Unlock()
	e := b.entries[addr]
	return e.heldLease(addr, now).Join(e.remembered(rules, addr))
}

func (e *entry) remembered(rules policy.Evaluator, addr netip.Addr) (lease policy.Lease) {
	if e == nil {
		return lease
	}
	for _, c := range e.claims {
		if !c.blocks {
			lease = lease.Join(earns(rules, c, addr))
		}
	}
	return lease
}

// Held lists all that the kernel may hold.
func (b *Book) Held() (held []Element) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for addr, e := range b.entries {
		for _, h := range e.held {
			held = append(held, h.timed(addr))
		}
	}
	return held
}

// Knows reports whether the book has anything on addr.
func (b *Book) Knows(addr netip.Addr) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.entries[addr] != nil
}

// Size is the number of addresses and of aliases in the book.
func (b *Book) Size() (addresses, aliases int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return len(b.entries), len(b.aliases)
}

// Name returns the name that most lately led to addr.
func (b *Book) Name(addr netip.Addr) (policy.Name, bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if e := b.entries[addr]; e != nil && len(e.claims) > 0 {
		return slices.MaxFunc(e.claims, byExpiry).name, true
	}
	return "", false
}

func byExpiry(a, b claim) int { return a.expires.Compare(b.expires) }

// Summary is one leased address, for people.
type Summary struct {
	Addr  netip.Addr
	Names []policy.Name // none for a lease that was adopted without them
	Lease policy.Lease
	Until time.Time
}

// List returns the leases in force, by address.
func (b *Book) List(rules policy.Evaluator, now time.Time) (list []Summary) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for addr, e := range b.entries {
		s := Summary{Addr: addr, Lease: e.heldLease(addr, now)}
		for _, h := range e.held {
			if h.kind != policy.GraceForOpenFlows {
				s.Until = later(s.Until, h.until)
			}
		}
		for _, c := range e.claims {
			if b.live(rules, c, now) {
				s.Names, s.Lease = append(s.Names, c.name), s.Lease.Join(earns(rules, c, addr))
				s.Until = later(s.Until, b.until(rules, c))
			}
		}
		if s.Until.After(now) {
			slices.Sort(s.Names)
			s.Names = slices.Compact(s.Names)
			list = append(list, s)
		}
	}
	slices.SortFunc(list, func(a, b Summary) int { return a.Addr.Compare(b.Addr) })
	return list
}

func later(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}
