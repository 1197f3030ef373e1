package events

import "fastlet-egress/internal/budget"

// journal is one subject's history. Denials, failures and audit hits have a ring of their own,
// so that routine events do not overwrite them.
type journal struct {
	latest           uint64 // the Sequence of the last event
	routine, notable ring
	counters         Counters
	uses             uses
}

// journalSink adds events to their subject's journal. A journal's first few events and
// names are charged whatever the budget has left, so that every subject has a history.
type journalSink struct {
	memory    *budget.Account
	ringSlots *budget.Quota // beyond ownEvents
	useBytes  *budget.Quota
}

func newJournalSink(memory *budget.Account) *journalSink {
	return &journalSink{
		memory:    memory,
		ringSlots: budget.NewQuota(budget.Limits{Total: sharedEvents, Guaranteed: guaranteedEvents, Minimum: 2 * ownEvents, Account: memory, UnitCost: slotCost}),
		useBytes:  budget.NewQuota(budget.Limits{Total: sharedUseBytes, Guaranteed: 2 * ownUseBytes, Account: memory, UnitCost: budget.Cost{Heap: 1}}),
	}
}

func (k *journalSink) accept(e Event, subject *subjectState) {
	j := &subject.journal
	j.latest = e.Sequence
	j.counters.count(&e)
	r := &j.notable
	if e.routine() {
		r = &j.routine
	}
	switch size := len(r.slots); {
	case size == 0:
		k.memory.Force(slotCost.Times(ownEvents))
		r.grow(ownEvents)
	case r.isDueToGrow() && k.ringSlots.Take(subject.uid, size) == nil:
		r.grow(2 * size)
	}
	r.add(&e)
	if subject.uid != "" && e.usedName() {
		remember(k.useBytes, subject, &j.uses.names, e.Name, len(e.Name))
	}
}

// release empties a journal and gives back its memory. It needs subject.mu.
func (k *journalSink) release(subject *subjectState) {
	j := &subject.journal
	for _, size := range []int{len(j.routine.slots), len(j.notable.slots)} {
		if size > 0 {
			k.memory.Release(slotCost.Times(ownEvents))
			k.ringSlots.Release(subject.uid, size-ownEvents)
		}
	}
	k.useBytes.Release(subject.uid, j.uses.bytes)
	*j = journal{}
}

// Counters count a subject's events since it was bound, or since the process started.
type Counters struct {
	Lookups           uint64 `json:"lookups"`
	DeniedLookups     uint64 `json:"deniedLookups"`
	Connections       uint64 `json:"connections"` // through the proxy
	DeniedConnections uint64 `json:"deniedConnections"`
	DropsSeen         uint64 `json:"dropsSeen"` // samples, so fewer than the kernel dropped
}

func (c *Counters) count(e *Event) {
	var denied uint64
	if e.isDenial() {
		denied = 1
	}
	switch e.Kind {
	case Lookup:
		c.Lookups++
		c.DeniedLookups += denied
	case Connection:
		c.Connections++
		c.DeniedConnections += denied
	case Packet:
		c.DropsSeen++
	}
}

// Counters returns a subject's counters.
func (s *Stream) Counters(uid string) Counters {
	subject := s.find(uid)
	if subject == nil {
		return Counters{}
	}
	subject.mu.Lock()
	defer subject.mu.Unlock()
	return subject.journal.counters
}
