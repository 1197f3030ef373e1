package nft

// operation is one step of a transaction. It holds only what it writes, and never reads the model.
type operation interface{ encode(*batch, *layout) }

type (
	addChain    string
	flushChain  string
	deleteChain string
	addSets     []filledSet
	deleteSets  []filledSet

	// writeSubject creates the sets that a subject lacks, and fills its empty chain.
	writeSubject struct {
		chain string
		sets  []filledSet
		rules []pendingRule
	}

	// writeDispatch fills the empty chain dispatch, and deletes the sets that only the overlay it replaces has used.
	writeDispatch struct{ overlay, replaces *StagedOverlay }

	// writeFixedChain fills an empty chain.
	writeFixedChain fixedChain
)

func (c addChain) encode(b *batch, l *layout)    { b.AddChain(b.rulesOf(l.inet, string(c)).chain) }
func (c flushChain) encode(b *batch, l *layout)  { b.FlushChain(b.rulesOf(l.inet, string(c)).chain) }
func (c deleteChain) encode(b *batch, l *layout) { b.DelChain(b.rulesOf(l.inet, string(c)).chain) }

func (c writeFixedChain) encode(b *batch, _ *layout) { c.fill(chainWriter{b, c.Chain}) }

func (sets addSets) encode(b *batch, _ *layout) {
	for _, s := range sets {
		b.addSet(s.Set, s.elements)
	}
}

func (sets deleteSets) encode(b *batch, _ *layout) {
	for _, s := range sets {
		b.DelSet(s.Set)
	}
}

func (op writeSubject) encode(b *batch, l *layout) {
	addSets(op.sets).encode(b, l)
	w := b.rulesOf(l.inet, op.chain)
	for _, rule := range op.rules {
		w.add(rule.comment, rule.clause)
	}
}

func (op writeDispatch) encode(b *batch, l *layout) {
	l.fillDispatch(b.rulesOf(l.inet, chainDispatch), op.overlay)
	if op.replaces != nil {
		for _, s := range op.replaces.sets() {
			if !op.overlay.uses(s.Name) {
				b.DelSet(s.Set)
			}
		}
	}
}
