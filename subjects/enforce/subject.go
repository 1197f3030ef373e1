package enforce

import (
	"context"
	"net/netip"
	"sync/atomic"
	"time"

	"fastlet-egress/nft"
	"fastlet-egress/subjects/leases"
	"fastlet-egress/subjects/state"
)

// Put adds a subject or changes it. If the kernel refuses, nothing has changed.
// rejudge says that the subject's open connections are to be judged again: the
// caller sees to its relays, and then calls Sweep.
func (e *Enforcer) Put(next state.Registration) (rejudge bool, err error) {
	e.awaitCPU(next)
	return e.put(next, false)
}

// awaitCPU keeps a flood of changes from using up the CPU limit, which would stall every sandbox. A subject's changes count
// apart from its traffic, so that a noisy sandbox cannot delay its own lockdown. A bind never waits, as a sandbox's start waits for it.
func (e *Enforcer) awaitCPU(next state.Registration) {
	const baseCost, costPerRule = time.Millisecond, 10 * time.Microsecond // low estimates
	const maxWait = time.Second                                           // the caller holds a key lock, and the Fastlet waits five seconds for a reply
	if !e.View().Subject(next.UID).Active() {
		return
	}
	cost := baseCost
	if next.Policy != nil {
		cost += costPerRule * time.Duration(next.Policy.Len())
	}
	account := "\x00changes of " + next.UID // no UID has a zero byte
	ctx, cancel := context.WithTimeout(context.Background(), maxWait)
	defer cancel()
	_ = e.pacer.Wait(ctx, account, cost) // after maxWait the change goes ahead
}

func (e *Enforcer) put(next state.Registration, closes bool) (rejudge bool, err error) {
	operation := opApply
	if !next.Active() {
		operation = opDenyFirst
	}
	err = e.writer.queue.do(&job{uid: next.UID, operation: operation, closes: closes, plan: func(v *state.View) (s step, _ error) {
		s, rejudge = e.planner.put(v, next)
		return s, nil
	}})
	return rejudge, err
}

// Close is Put for a registration that is not active. The view changes even if
// the kernel refuses, and the tables are rebuilt until they match: an error means "not yet".
func (e *Enforcer) Close(next state.Registration) error {
	_, err := e.put(next, true)
	return err
}

// Remove takes a subject away. As with Close, an error means "not yet".
func (e *Enforcer) Remove(uid string) error {
	return e.writer.queue.do(&job{uid: uid, operation: opRemove, closes: true, plan: func(v *state.View) (step, error) {
		s := v.Subject(uid)
		removal := e.planner.revokeAll(uid, s)
		removal.change.Remove, removal.editView = []string{uid}, func(d state.Draft) { d.Remove(s) }
		return removal, nil
	}})
}

// planner works out the steps that change subjects. It runs on the writer.
type planner struct {
	leaseGrace  time.Duration
	leaseQuota  *leases.Quota
	metrics     *metrics
	hasZones    bool
	cleanZone   func(source netip.Addr) nft.Zone
	activations uint64
	generations generations
}

// put works out the step from a subject's state in v to next, and whether its
// open flows are to be judged again.
func (p *planner) put(v *state.View, next state.Registration) (result step, rejudge bool) {
	prev, s := v.Subject(next.UID), &state.Subject{Registration: next}
	switch {
	case !s.Active():
		result = p.revokeAll(s.UID, prev)
	case !prev.Active():
		p.activations++
		s.Activation, s.Generation, s.Book = p.activations, p.generations.after(0), p.leaseQuota.NewBook(s.UID, p.leaseGrace)
		if p.hasZones {
			s.Zone = uint16(p.cleanZone(s.Network.Addr))
		}
	default:
		s.Activation, s.Generation, s.Zone, s.Book = prev.Activation, prev.Generation, prev.Zone, prev.Book
		if prev.Portable != next.Portable {
			// A flow in the kernel would carry unread requests to a host that has gained an HTTP rule.
			rejudge = next.DropEstablished || next.Policy.HasHTTPRules() || alwaysRejudges(v, s) || prev.Policy.AlwaysDropsEstablished()
			result = p.rework(v, s, rejudge, leases.Keep)
		}
	}
	if installed := kernelSubject(v, s); prev == nil || installed != kernelSubject(v, prev) {
		result.change.Put = []nft.Subject{installed}
	}
	result.reliesOnKernel, result.editView = true, func(d state.Draft) { d.Put(s) }
	return result, rejudge
}

// revokeAll takes away the leases of a subject, which may be absent or not active.
func (p *planner) revokeAll(uid string, s *state.Subject) step {
	return step{change: nft.Change{Revoke: heldLeases(s)}, editBook: func() { p.leaseQuota.Release(uid) }}
}

// alwaysRejudges reports whether every change is to end the open flows that it forbids.
func alwaysRejudges(v *state.View, s *state.Subject) bool {
	return v.Overlay.DropEstablished || s.Policy.AlwaysDropsEstablished()
}

// rework gives s, which is not yet published, the leases that are due under the
// rules of v, and a new generation if its flows are to be judged again.
func (p *planner) rework(v *state.View, s *state.Subject, rejudge bool, mode leases.Mode) step {
	if rejudge {
		mode, s.Generation = leases.Rejudge, p.generations.after(s.Generation)
	}
	var edit leases.Edit
	s.Book, edit = s.Book.Rework(v.RulesOf(s), mode, time.Now())
	return p.leaseStep(s, edit)
}

func (p *planner) leaseStep(s *state.Subject, edit leases.Edit) step {
	return step{change: nft.Change{Grant: kernelLeases(s, edit.Grant), Revoke: kernelLeases(s, edit.Revoke)}, editBook: func() {
		edit.Apply()
		p.metrics.countEvictions(edit)
	}}
}

// generations issues the numbers that subjects put in the conntrack marks of their flows.
type generations struct {
	issued atomic.Uint32 // how many so far; the low 16 bits are the latest generation
}

// after returns a generation other than current. The numbers wrap around. That is safe
// because a sweep follows every change of generation, and leaves no flow with an older one.
func (g *generations) after(current uint16) uint16 {
	for {
		if next := uint16(g.issued.Add(1)); next != 0 && nft.Generation(next) != nft.OwnGeneration && next != current {
			return next
		}
	}
}

// issuedAfter reports whether a generation is newer than a view.
func (g *generations) issuedAfter(v *state.View, generation nft.Generation) bool {
	return uint32(generation-nft.Generation(v.GenerationsIssued)-1) < g.issued.Load()-v.GenerationsIssued
}
