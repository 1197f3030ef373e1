package nft

import (
	"errors"
	"slices"

	"github.com/google/nftables"
)

// transaction turns Changes into a list of operations, and commits them as one
// netlink batch. It edits the table's model as it goes, and notes what each edit
// replaced, so that it can roll the model back if the kernel refuses the batch.
type transaction struct {
	*Table
	batch *batch

	// The kernel deletes only what nothing refers to, and accepts references only to what
	// exists. So whatever order the changes come in, the batch has the deleted elements
	// of shared sets, then removals, then additions, then the added elements, then leases.
	removals, additions []operation
	leases              leaseEdits

	before         model    // of each map, only the entries that the transaction has edited
	removedChains  []string // their names stay taken until the commit
	twoGenerations []string // the UIDs for which keepOldGeneration has added an element
}

func (t *Table) begin() *transaction {
	before := newModel()
	before.overlay, before.topology, before.ranges = t.overlay, t.topology, t.ranges
	return &transaction{Table: t, batch: newBatch(), before: before}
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
	tx.overlay = next
}

func (tx *transaction) setTopology(topology Topology) {
	elements, ranges := tx.profile.place(topology)
	tx.count(tx.topology, -1)
	tx.count(elements, +1)
	tx.topology, tx.ranges = elements, ranges
}

// rewriteSharedChains adds the operations for a new overlay, and for those of the topology's
// interval sets that have changed. Such a set is created again, for the reason given at
// newRangeSet. Any fixed chain may use it, but no subject's chain does.
func (tx *transaction) rewriteSharedChains() {
	changed := without(tx.ranges, tx.before.ranges)
	if len(changed) == 0 && tx.overlay == tx.before.overlay {
		return
	}
	if tx.overlay == nil {
		tx.batch.check(errors.New("the table has not been installed"))
		return
	}
	tx.removals = append(tx.removals, flushChain(chainDispatch))
	if len(changed) > 0 {
		tx.additions = append(tx.additions, addSets(changed))
		for _, chain := range tx.fixedChains() {
			if chain.Table == tx.inet {
				tx.removals = append(tx.removals, flushChain(chain.Name))
				tx.additions = append(tx.additions, writeFixedChain(chain))
			}
		}
		tx.removals = append(tx.removals, deleteSets(changed))
	}
	tx.additions = append(tx.additions, writeDispatch{overlay: tx.overlay, replaces: tx.before.overlay})
}

func (tx *transaction) remove(uid string) {
	old := tx.installed[uid]
	if old == nil {
		return
	}
	tx.setSubject(uid, nil)
	tx.changeZone(old.zone, zoneChain{})
	tx.removals = append(tx.removals, flushChain(old.chain), deleteSets(old.sets), deleteChain(old.chain))
	// If a new subject took both the address and the chain's name in this transaction, the
	// verdict map's element would stay, and the kernel would refuse to delete the chain.
	tx.removedChains = append(tx.removedChains, old.chain)
}

// If the rules change, put deletes a set whose content changes and creates it again. A packet
// that is half-way through the old rules then still sees the old sets. With old rules and
// new content, the packet could pass where both policies would drop it.
func (tx *transaction) put(s Subject) {
	old := tx.installed[s.UID]
	names := naming{inlineRanges: len(tx.installed) >= subjectsWithSets}
	if old != nil {
		names = old.naming
	} else {
		names.chain, names.setPrefix = tx.profile.names(s.UID, tx.chainTaken)
	}
	next := tx.render(s, names, tx.overlay)
	write := writeSubject{chain: names.chain, sets: next.sets, rules: next.rules}
	next.rules = nil // the model does not need them
	if old == nil {
		tx.additions = append(tx.additions, addChain(names.chain))
		tx.changeZone(zoneChain{}, next.zone)
	} else {
		tx.changeZone(old.zone, next.zone)
		if s.Zone != 0 && s.Zone != old.zone.zone {
			tx.removals = append(tx.removals, resetQuotas{s.Addr.AsSlice()})
		}
		if edits, possible := editsInPlace(old, next); possible {
			tx.additions = append(tx.additions, edits...)
			tx.setSubject(s.UID, next)
			return
		}
		tx.removals = append(tx.removals, flushChain(old.chain), deleteSets(without(old.sets, next.sets)))
		write.sets = without(next.sets, old.sets)
		tx.keepOldGeneration(s.UID, old, next)
	}
	tx.additions = append(tx.additions, write)
	tx.setSubject(s.UID, next)
}

func without(sets, others []filledSet) []filledSet {
	return slices.DeleteFunc(slices.Clone(sets), func(s filledSet) bool { return slices.ContainsFunc(others, s.equal) })
}

// keepOldGeneration admits a subject's old generation beside its new one, until dropOldGeneration.
// Its open flows are then judged again only once the rules and the leases are both new.
func (tx *transaction) keepOldGeneration(uid string, old, next *rendering) {
	if old.addr == next.addr && old.generation != 0 && next.generation != 0 && old.generation != next.generation {
		next.elements = append(next.elements, tx.admission(old.addr, old.generation))
		tx.twoGenerations = append(tx.twoGenerations, uid)
	}
}

func (tx *transaction) dropOldGeneration(uid string) {
	next := *tx.installed[uid]
	next.elements = next.elements[:len(next.elements)-1]
	tx.setSubject(uid, &next)
}

// setSubject replaces a subject in the model. A nil rendering removes the subject.
func (tx *transaction) setSubject(uid string, next *rendering) {
	old := tx.installed[uid]
	if _, edited := tx.before.installed[uid]; !edited {
		tx.before.installed[uid] = old
	}
	var before, after []element
	if old != nil {
		before = old.elements
	}
	if next != nil {
		after = next.elements
		tx.chainTaken[next.chain] = true
	}
	// A reload changes only the fingerprint, which comes after most elements.
	for len(before) > 0 && len(after) > 0 && before[0] == after[0] {
		before, after = before[1:], after[1:]
	}
	tx.count(before, -1)
	tx.count(after, +1)
	setOrDelete(tx.installed, uid, next)
}

// count changes how many subjects want each element of a shared set.
func (tx *transaction) count(elements []element, step int) {
	for _, e := range elements {
		if _, edited := tx.before.members[e]; !edited {
			tx.before.members[e] = tx.members[e]
		}
		setOrDelete(tx.members, e, tx.members[e]+step)
	}
}

func setOrDelete[K, V comparable](m map[K]V, key K, value V) {
	if value == *new(V) {
		delete(m, key)
	} else {
		m[key] = value
	}
}

// encode puts the transaction in its batch.
func (tx *transaction) encode() {
	added, deleted := elementsBySet{}, elementsBySet{}
	for e, before := range tx.before.members {
		switch now := tx.members[e]; {
		case before == 0 && now > 0:
			added.add(e.set, e.encode())
		case before > 0 && now == 0:
			deleted.add(e.set, e.encode())
		}
	}
	deleted.each(tx.batch.deleteElements)
	for _, op := range slices.Concat(tx.removals, tx.additions) {
		op.encode(tx.batch, tx.layout)
	}
	added.each(tx.batch.addElements)
	tx.leases.write(tx.batch, tx.layout)
}

func (tx *transaction) commit() error {
	tx.rewriteSharedChains()
	tx.encode()
	if err := tx.send(tx.batch); err != nil {
		tx.rollBack()
		return err
	}
	for _, chain := range tx.removedChains {
		delete(tx.chainTaken, chain)
	}
	return nil
}

func (tx *transaction) rollBack() {
	tx.overlay, tx.topology, tx.ranges = tx.before.overlay, tx.before.topology, tx.before.ranges
	for uid, old := range tx.before.installed {
		if added := tx.installed[uid]; old == nil && added != nil {
			delete(tx.chainTaken, added.chain)
		}
		setOrDelete(tx.installed, uid, old)
	}
	for e, count := range tx.before.members {
		setOrDelete(tx.members, e, count)
	}
}

type elementsBySet map[*nftables.Set][]nftables.SetElement

func (m elementsBySet) add(s *nftables.Set, e nftables.SetElement) { m[s] = append(m[s], e) }

func (m elementsBySet) each(write func(*nftables.Set, []nftables.SetElement)) {
	for s, elements := range m {
		write(s, elements)
	}
}
