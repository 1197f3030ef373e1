package nft

import (
	"slices"

	"github.com/google/nftables"
)

// transaction turns Changes into one batch. It updates the table's model as it
// goes, and takes that back if the kernel refuses.
type transaction struct {
	*Table
	batch *batch
	undo  []func()

	// The kernel wants these in this order, whatever order the changes come in.
	retire, build []func()
	leases        leaseEdits
	before        map[element]int // the count that each touched element had

	overlapping []*rendering // whose last element is the generation that they had
}

func (t *Table) begin() *transaction {
	return &transaction{Table: t, batch: newBatch(), before: map[element]int{}}
}

func (tx *transaction) apply(c Change) {
	if c.Overlay != nil {
		tx.switchOverlay(c.Overlay)
	}
	if c.Topology != nil {
		tx.setTopology(*c.Topology)
	}
	for _, uid := range c.Remove {
		tx.remove(uid)
	}
	for _, subject := range c.Put {
		tx.put(subject)
	}
	tx.leases.add(c)
}

func (tx *transaction) switchOverlay(next *StagedOverlay) {
	if next != tx.staged || !next.Filled() {
		tx.batch.check(errSuperseded)
	}
	previous := tx.overlay
	tx.overlay = next
	tx.undo = append(tx.undo, func() { tx.overlay = previous })

	dispatch := tx.batch.rulesOf(tx.inet, chainDispatch)
	tx.retire = append(tx.retire, func() { tx.batch.FlushChain(dispatch.chain) })
	tx.build = append(tx.build, func() {
		tx.fillDispatch(dispatch, next)
		if previous != nil {
			for _, s := range previous.sets() {
				tx.batch.DelSet(s.Set)
			}
		}
	})
}

func (tx *transaction) setTopology(topology Topology) {
	previous := tx.topology
	elements, write := tx.profile.place(topology)
	tx.count(previous, -1)
	tx.count(elements, +1)
	tx.topology = elements
	tx.undo = append(tx.undo, func() { tx.topology = previous })
	tx.build = append(tx.build, func() { write(tx.batch) })
}

func (tx *transaction) remove(uid string) {
	old := tx.installed[uid]
	if old == nil {
		return
	}
	tx.replace(uid, old, nil)
	// An heir to both the address and the name would leave the jump in place, and the chain in use.
	tx.chainTaken[old.chain] = true
	tx.retire = append(tx.retire, func() {
		delete(tx.chainTaken, old.chain)
		tx.batch.DelChain(tx.batch.rulesOf(tx.inet, old.chain).chain)
	})
}

func (tx *transaction) put(s Subject) {
	old := tx.installed[s.UID]
	names := naming{inlineRanges: len(tx.installed) >= subjectsWithSets}
	if old != nil {
		names = old.naming
	} else {
		names.chain, names.setPrefix = tx.profile.names(s.UID, tx.chainTaken)
	}
	next := tx.render(s, names, tx.overlay)
	rules := next.rules
	next.rules = nil // not worth keeping
	tx.overlap(old, next)
	newSets := tx.replace(s.UID, old, next)

	tx.build = append(tx.build, func() {
		w := tx.batch.rulesOf(tx.inet, names.chain)
		if old == nil {
			tx.batch.AddChain(w.chain)
		}
		for _, s := range newSets {
			tx.batch.addSet(s.Set, s.elements)
		}
		for _, rule := range rules {
			w.add(rule.comment, rule.clause)
		}
	})
}

// replace swaps a subject's rendering in the model, retires what the old one no
// longer needs, and returns the sets that the new one lacks.
//
// A set whose content changes is deleted and made anew, never edited. A packet
// that is half-way through the old rules then still sees the old sets; with old
// rules and new content, it could pass where both policies would drop it.
func (tx *transaction) replace(uid string, old, next *rendering) (newSets []filledSet) {
	set := func(from, to *rendering) {
		if from != nil {
			delete(tx.installed, uid)
			delete(tx.chainTaken, from.chain)
		}
		if to != nil {
			tx.installed[uid], tx.chainTaken[to.chain] = to, true
		}
	}
	set(old, next)
	tx.undo = append(tx.undo, func() { set(next, old) })

	var oldSets []filledSet
	if next != nil {
		tx.count(next.elements, +1)
		newSets = next.sets
	}
	if old == nil {
		return newSets
	}
	tx.count(old.elements, -1)
	oldSets, newSets = without(old.sets, newSets), without(newSets, old.sets)
	tx.retire = append(tx.retire, func() {
		tx.batch.FlushChain(tx.batch.rulesOf(tx.inet, old.chain).chain)
		for _, s := range oldSets {
			tx.batch.DelSet(s.Set)
		}
	})
	return newSets
}

func without(sets, others []filledSet) []filledSet {
	return slices.DeleteFunc(slices.Clone(sets), func(s filledSet) bool { return slices.ContainsFunc(others, s.equal) })
}

func (tx *transaction) count(elements []element, step int) {
	for _, e := range elements {
		if _, touched := tx.before[e]; !touched {
			tx.before[e] = tx.members[e]
		}
		tx.setCount(e, tx.members[e]+step)
	}
}

func (tx *transaction) setCount(e element, count int) {
	if count == 0 {
		delete(tx.members, e)
	} else {
		tx.members[e] = count
	}
}

func (tx *transaction) commit() error {
	added, deleted := elementsBySet{}, elementsBySet{}
	for e, before := range tx.before {
		switch now := tx.members[e]; {
		case before == 0 && now > 0:
			added.add(e.set, e.encode())
		case before > 0 && now == 0:
			deleted.add(e.set, e.encode())
		}
	}
	deleted.each(tx.batch.deleteElements)
	for _, step := range slices.Concat(tx.retire, tx.build) {
		step()
	}
	added.each(tx.batch.addElements)
	tx.leases.write(tx.batch, tx.layout)

	err := tx.send(tx.batch)
	if err != nil {
		for _, step := range slices.Backward(tx.undo) {
			step()
		}
		for e, before := range tx.before {
			tx.setCount(e, before)
		}
	}
	return err
}

type elementsBySet map[*nftables.Set][]nftables.SetElement

func (m elementsBySet) add(s *nftables.Set, e nftables.SetElement) { m[s] = append(m[s], e) }

func (m elementsBySet) each(write func(*nftables.Set, []nftables.SetElement)) {
	for s, elements := range m {
		write(s, elements)
	}
}
