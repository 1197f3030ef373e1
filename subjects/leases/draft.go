package leases

import (
	"maps"
	"net/netip"
	"slices"
	"time"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/policy"
)

// draft is a book as it will be after an edit, and what it will then cost. The book
// itself stays as it is until commit.
type draft struct {
	book      *Book
	addresses draftIndex[netip.Addr]
	aliases   draftIndex[policy.Name]

	cost       budget.Cost
	chainUsers map[*chain]int // the difference from the book's
	undo       []func()       // takes back each put since the last call of keep
}

type draftIndex[K comparable] struct {
	draft   *draft
	index   *index[K]
	changed map[K]*entry
	count   int
}

func (b *Book) draft() *draft {
	d := &draft{book: b, cost: b.cost, chainUsers: map[*chain]int{}}
	d.addresses = draftIndex[netip.Addr]{d, &b.addresses, map[netip.Addr]*entry{}, b.addresses.len()}
	d.aliases = draftIndex[policy.Name]{d, &b.aliases, map[policy.Name]*entry{}, b.aliases.len()}
	return d
}

func (x *draftIndex[K]) get(key K) *entry {
	if e := x.changed[key]; e != nil {
		return e
	}
	return x.index.get(key)
}

// put replaces an entry, which must not be edited afterwards.
func (x *draftIndex[K]) put(key K, e *entry) {
	old, wasChanged := x.get(key), x.changed[key] != nil
	x.replace(old, e)
	x.changed[key] = e
	x.draft.undo = append(x.draft.undo, func() {
		x.replace(e, old)
		x.changed[key] = old
		if !wasChanged {
			delete(x.changed, key)
		}
	})
}

func (x *draftIndex[K]) replace(old, next *entry) {
	if !next.empty() {
		x.count++
		x.draft.account(next, +1)
	}
	if !old.empty() {
		x.count--
		x.draft.account(old, -1)
	}
}

// account adds an entry's cost or takes it away. A chain is paid for once, however many mappings use it.
func (d *draft) account(e *entry, sign int) {
	d.cost = d.cost.Plus(e.cost().Times(sign))
	for _, m := range e.mappings {
		before := d.book.chainUsers[m.chain] + d.chainUsers[m.chain]
		d.chainUsers[m.chain] += sign
		if before == 0 || before+sign == 0 {
			d.cost = d.cost.Plus(m.chain.cost().Times(sign))
		}
	}
}

// keep makes the puts so far final.
func (d *draft) keep() { d.undo = d.undo[:0] }

// rollBack takes back the puts since the last call of keep.
func (d *draft) rollBack() {
	for _, undo := range slices.Backward(d.undo) {
		undo()
	}
	d.keep()
}

// keepIfFits keeps the latest puts if the quota allows for them, and otherwise takes them back.
func (d *draft) keepIfFits() bool {
	if d.reserve() != nil {
		d.rollBack()
		return false
	}
	d.keep()
	return true
}

// edit returns what the kernel has to do to match the draft.
func (d *draft) edit(now time.Time) (edit Edit) {
	for addr, e := range d.addresses.changed {
		edit.addDifference(d.book.addresses.get(addr), e, now)
	}
	edit.apply = func() {
		d.commit()
		d.book.settle()
	}
	return edit
}

// addDifference appends the grants and revocations that turn one entry's elements into another's.
func (edit *Edit) addDifference(old, next *entry, now time.Time) {
	if slices.Equal(old.elements, next.elements) {
		return
	}
	gone := make(map[policy.LeaseKey]time.Time, len(old.elements))
	for _, held := range old.elements {
		gone[held.LeaseKey] = held.Until
	}
	for _, element := range next.elements {
		until, held := gone[element.LeaseKey]
		if !held || !until.Equal(element.Until) {
			edit.Grant = append(edit.Grant, Element{element.LeaseKey, element.Until, held})
		}
		delete(gone, element.LeaseKey)
	}
	for key, until := range gone {
		if now.Sub(until) <= kernelLag {
			edit.Revoke = append(edit.Revoke, Element{key, until, true})
		}
	}
}

// commit writes the draft into its book.
func (d *draft) commit() {
	b := d.book
	unsaved := d.addresses.commit()
	unsaved = d.aliases.commit() || unsaved
	if unsaved {
		b.version.Add(1)
	}

	b.cost = d.cost
	for c, difference := range d.chainUsers {
		b.chainUsers[c] += difference
		if b.chainUsers[c] == 0 {
			delete(b.chainUsers, c)
		}
	}
	// A map never gives memory back, and the quota no longer pays for the chains that have gone.
	b.mostChains = max(b.mostChains, len(b.chainUsers))
	if len(b.chainUsers) < b.mostChains/2 {
		b.chainUsers, b.mostChains = maps.Collect(maps.All(b.chainUsers)), len(b.chainUsers)
	}
}

// commit reports whether anything changed that belongs in the book's file.
func (x *draftIndex[K]) commit() (unsaved bool) {
	for key, e := range x.changed {
		old := x.index.get(key)
		unsaved = unsaved || !slices.Equal(old.mappings, e.mappings) || !old.lastTCP.Equal(e.lastTCP)
		x.index.put(key, e)
	}
	return unsaved
}
