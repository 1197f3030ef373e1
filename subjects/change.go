package subjects

import (
	"context"
	"errors"
	"time"

	"go.uber.org/zap"

	"fastlet-egress/nft"
	"fastlet-egress/subjects/leases"
)

// cost is how long the parts of a change took, and how many TCP flows it ended.
type cost struct {
	disk, kernel time.Duration
	ended        int // includes those that other changes ended meanwhile
}

// change stores a subject's next state, then enforces it. If the kernel refuses,
// the record is put back. The caller holds the subject; prev is nil for a new one.
func (r *Registry) change(ctx context.Context, prev *subject, next registration) (took cost, err error) {
	opens := next.active() && !prev.isActive()
	if opens {
		if err := r.sweeps.awaitPurge(ctx, next.Network.Addr); err != nil {
			return took, err
		}
	}

	start := time.Now()
	undo, err := r.save(prev, next)
	if took.disk = time.Since(start); err != nil {
		return took, err
	}
	var rejudge bool
	operation := opApply
	if !next.active() {
		operation = opDenyFirst
	}
	err = r.do(&job{uid: next.uid, operation: operation, plan: func(v *view) (s step, _ error) {
		s, rejudge = r.planSubject(v, next)
		return s, nil
	}})
	if took.kernel = time.Since(start) - took.disk; err != nil {
		return took, errors.Join(err, undo())
	}

	if next.active() && (opens || prev.Portable != next.Portable) {
		r.blocks.seed(next.uid)
	}
	if rejudge {
		before := r.sweeps.endedTCP.Load()
		took.ended = r.relays.Rejudge(next.Network.Addr)
		r.awaitSweep(ctx, r.sweeps.request())
		took.ended += int(r.sweeps.endedTCP.Load() - before)
	}
	return took, nil
}

// save writes a record ahead of the kernel, and returns how to take that back.
func (r *Registry) save(prev *subject, next registration) (undo func() error, err error) {
	if next.Policy == nil || prev != nil && prev.Record == next.Record {
		return func() error { return nil }, nil
	}
	return func() error {
		switch {
		case prev == nil:
			return nil // a record alone opens nothing, and it may hold an import
		case prev.Policy == nil:
			return r.Store.Delete(next.uid)
		}
		if r.Store.Save(next.uid, prev.Record) == nil {
			return nil
		}
		// A refused policy must not come into force at the next start. With no
		// record, the subject then stays closed until it is replayed.
		r.marks.setUnstored(next.uid, true)
		return errors.Join(errors.New("the previous record could not be put back, and was deleted"), r.Store.Delete(next.uid))
	}, r.Store.Save(next.uid, next.Record)
}

// planSubject works out the step from a subject's state in v to next, and
// whether its open flows are to be judged again.
func (r *Registry) planSubject(v *view, next registration) (_ step, rejudge bool) {
	prev, s := v.byUID[next.uid], &subject{registration: next}
	var change nft.Change
	switch {
	case !s.active():
		if prev.isActive() {
			change.Revoke = prev.leases(prev.book.Held())
		}
	case !prev.isActive():
		r.bindings++
		s.binding, s.generation, s.book = r.bindings, r.nextGeneration(0), leases.NewBook(r.cfg.LeaseGrace)
	default:
		s.binding, s.generation, s.book = prev.binding, prev.generation, prev.book
		if prev.Portable != next.Portable {
			rejudge = next.DropEstablished || v.dropsEstablished(s) || prev.Policy.AlwaysDropsEstablished()
			change = r.rework(v, s, rejudge, leases.Keep)
		}
	}
	if installed := v.forKernel(s); prev == nil || installed != v.forKernel(prev) {
		change.Put = []nft.Subject{installed}
	}
	return step{change: change, update: func(v *view) { v.put(s) }}, rejudge
}

func (v *view) dropsEstablished(s *subject) bool {
	return v.overlay.DropEstablished || s.Policy.AlwaysDropsEstablished()
}

// rework gives s, which is not yet published, the leases that are due under the
// rules of v, and a new generation if its flows are to be judged again.
func (r *Registry) rework(v *view, s *subject, rejudge bool, otherwise leases.Mode) nft.Change {
	mode := otherwise
	if rejudge {
		mode, s.generation = leases.Rejudge, r.nextGeneration(s.generation)
	}
	var edit leases.Edit
	s.book, edit = s.book.Rework(v.rules(s.Policy), mode, time.Now())
	r.metrics.evictions.WithLabelValues("lease").Add(float64(edit.EvictedLeases))
	return s.leaseChange(edit)
}

// nextGeneration wraps around. That is safe because every change of generation
// is followed by a sweep, which leaves no flow with an older one.
func (r *Registry) nextGeneration(current nft.Generation) nft.Generation {
	for {
		if next := nft.Generation(r.issued.Add(1)); next != 0 && next != nft.OwnGeneration && next != current {
			return next
		}
	}
}

// shut makes a subject denying, or absent if next is nil, and ends all its flows.
// It holds even if the kernel refuses: the error then means "not yet".
// The record is the caller's to see to, afterwards.
func (r *Registry) shut(prev *subject, next *registration) (swept <-chan struct{}, err error) {
	operation := opDenyFirst
	if next == nil {
		operation = opRemove
	}
	err = r.do(&job{uid: prev.uid, operation: operation, closes: true, plan: func(v *view) (step, error) {
		if next != nil {
			s, _ := r.planSubject(v, *next)
			return s, nil
		}
		s := v.byUID[prev.uid]
		change := nft.Change{Remove: []string{s.uid}}
		if s.active() {
			change.Revoke = s.leases(s.book.Held())
		}
		return step{change: change, update: func(v *view) { v.remove(s) }}, nil
	}})
	// Relays first: their resets need the conntrack entries to find the sandbox.
	r.relays.Rejudge(prev.Network.Addr)
	if departed := r.departed.Load(); next == nil && departed != nil {
		(*departed)(prev.uid)
	}
	if prev.active() {
		swept = r.sweeps.purge(prev.Network.Addr)
	}
	return swept, err
}

// awaitSweep lets a reply wait for the flows that its change ends. The guard in
// the kernel already stops them, so a sweep that is slow or failing is no error.
func (r *Registry) awaitSweep(ctx context.Context, swept <-chan struct{}) {
	if swept == nil {
		return
	}
	select {
	case <-swept:
	case <-ctx.Done():
	case <-time.After(sweepPatience):
		r.Log.Warn("conntrack is slow to sweep; carrying on in the background", zap.Duration("waited", sweepPatience))
	}
}
