package enforce_test

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"testing"
	"time"

	"fastlet-egress/internal/policy"
	"fastlet-egress/nft"
	"fastlet-egress/subjects/state"
	"fastlet-egress/verify/lab"
)

// With every call refused nothing can close, so the registry must not say that it has.
func TestClosingIsRetriedUntilTheKernelTakesIt(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"remove", "quarantine", "null binding"} {
		t.Run(name, func(t *testing.T) {
			r, change := newRig(t), changes[name]
			box := r.Sandbox("a")
			r.must(running(r, box))
			flow := box.Open("udp", first, lab.UDPPort)

			r.faults.inject(refusal, noRepair)
			r.expect(errors.Is(change.apply(r, box), syscall.ENOMEM), "the caller hears of the refusal")
			r.Eventually("the failed rebuild shows", func() bool { return r.Status().Require(state.Serving) != nil })
			r.expect(change.apply(r, box) != nil, "a second try does not succeed while the kernel is open")
			_, lookup := r.ask(box, "a.test")
			r.expect(!lookup.Allowed, "lookups are denied at once")

			r.faults.clear()
			r.awaitState(box, change.done)
			r.expect(!r.carries(flow), "the open flow has ended")
			r.Eventually("conntrack has none of its flows", func() bool { return len(r.flowsOf(box)) == 0 })
		})
	}
}

// A rebuild can fail for good where a small transaction would not, as by its size.
func TestSubjectsCloseWhileRebuildsFail(t *testing.T) {
	r := newRig(t)
	doubted, removed, caught, bystander := r.Sandbox("doubted"), r.Sandbox("removed"), r.Sandbox("caught"), r.Sandbox("bystander")
	for _, box := range []*lab.Sandbox{doubted, removed, caught, bystander} {
		r.must(running(r, box))
	}

	lostOnce := lostYes
	lostOnce.once = true
	r.faults.inject(lostOnce, noRepair)
	r.expect(r.replace(doubted, only(second), false) != nil, "the change fails")
	r.expect(r.stateOf(doubted).Reaches == "", "a subject whose policy is in doubt is closed")

	r.expect(r.remove(removed) != nil && r.Quarantine(caught.UID) != nil, "closing is not confirmed")
	r.Eventually("they close all the same", func() bool { return r.stateOf(removed).Reaches+r.stateOf(caught).Reaches == "" })
	r.expect(r.stateOf(bystander) == withLease, "another subject carries on")

	r.faults.clear()
	for box, want := range map[*lab.Sandbox]slotState{doubted: withLease, removed: absent, caught: quarantined, bystander: withLease} {
		r.awaitState(box, want)
	}
}

func TestRefusedPolicyDoesNotComeInAtARestart(t *testing.T) {
	r := newRig(t)
	box := r.create(r.Sandbox("a"), firstPolicy)
	r.faults.inject(refusal, fault{calls: []call{write}, err: syscall.ENOSPC, skip: 1})
	r.expect(r.replace(box, only(second), false) != nil, "the change fails")
	r.restart()
	r.expect(!r.reaches(box, second), "the refused policy is not in force")
}

func TestRemovalThatTheDiskMissedHoldsAtARestart(t *testing.T) {
	r := newRig(t)
	box := r.create(r.Sandbox("a"), firstPolicy)
	r.faults.inject(badDisk)
	r.expect(r.remove(box) != nil, "the caller hears of the disk")
	r.restart()
	r.expect(len(r.Describe()) == 0 && !r.reaches(box, first), "the subject is not adopted")
}

// A death between the two transactions of a change leaves both generations admitted.
func TestHalfAChangeIsFinishedAtARestart(t *testing.T) {
	r := newRig(t)
	box := r.create(r.Sandbox("a"), only(first, second))
	forbidden, allowed := box.Open("udp", first, lab.UDPPort), box.Open("udp", second, lab.UDPPort)
	r.must(r.replace(box, only(second), false))
	r.expect(r.carries(forbidden), "the flow continues under its generation")
	r.stop()

	old := r.flowsOf(box)[first]
	next := old%1000 + 1
	r.Pod.MustRun("nft", fmt.Sprintf("add element inet opensandbox-fast-sandbox admitted { %s . %#x }", box.IP, uint32(next)<<16))
	r.start()
	r.expect(!r.carries(forbidden), "the forbidden flow has ended")
	r.expect(r.carries(allowed), "the allowed flow continues")
	now := r.flowsOf(box)[second]
	r.expect(now != old && now != next, "neither generation is trusted")
}

func TestGuardHoldsWhileConntrackFails(t *testing.T) {
	r := newRig(t)
	box := r.create(r.Sandbox("a"), only(first, second))
	forbidden, allowed := box.Open("udp", first, lab.UDPPort), box.Open("udp", second, lab.UDPPort)

	r.faults.inject(noSweep)
	replied := make(chan error, 1)
	go func() { replied <- r.replace(box, only(second), true) }()
	r.Eventually("the forbidden flow stops", func() bool { return !r.carries(forbidden) })
	r.expect(r.carries(allowed), "the allowed flow continues")

	r.faults.clear()
	r.must(<-replied)
	r.Eventually("the sweep is tried again", func() bool { return len(r.flowsOf(box)) == 1 })
}

// allow_out flows carry no generation, so nothing but their source gives them away.
func TestWithoutZonesTheNextTenantWaitsForThePurge(t *testing.T) {
	t.Parallel()
	for name, then := range map[string]func(*rig){"conntrack recovers": func(r *rig) { r.faults.clear() }, "a restart": (*rig).restart} {
		for dialect, input := range map[string]string{"rules": firstPolicy, "allow_out": fmt.Sprintf(`{"allow_out":[%q]}`, first)} {
			t.Run(name+" under "+dialect, func(t *testing.T) {
				r := newRig(t, nft.FeatureZones)
				r.create(r.Sandbox("sibling"), input) // its record tells the next start where the slots are
				last := r.create(r.Sandbox("last"), input)
				last.Open("udp", first, lab.UDPPort)
				r.faults.inject(noSweep)
				r.must(r.remove(last))

				early := last.Reset("early")
				r.must(r.bind(early, input))
				soon, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
				defer cancel()
				r.expect(r.Activate(soon, early.UID, fence(early)) != nil, "an activation waits for the sweep")
				r.must(r.remove(early))
				r.expect(len(r.flowsOf(last)) == 1, "the flow is still there")

				then(r)
				r.create(last.Reset("next"), input)
				r.expect(len(r.flowsOf(last)) == 0, "the last tenant's flow has gone")
			})
		}
	}
}

func TestDriftIsRepairedWithTheLeases(t *testing.T) {
	r := newRig(t)
	box := r.Sandbox("a")
	r.must(running(r, box))
	r.faults.inject(noRepair)
	r.Nft("delete", "table", "inet", lab.Table)
	r.Eventually("health shows it", func() bool {
		return r.Status().Require(state.Enforcing) != nil && r.Status().Require(state.Serving) != nil
	})
	r.expect(r.stateOf(box).Reaches == "", "the closed table stands in")
	r.expect(r.resolve(box, "a.test", leased) != nil, "no answer is given for a lease that the kernel has lost")

	r.faults.clear()
	r.awaitState(box, withLease)
}

// A cached answer keeps its expiry, so the lease book has nothing to add and there is nothing to commit.
func TestCachedAnswerFailsWhileItsLeaseIsLost(t *testing.T) {
	r := newRig(t)
	box, cached := r.create(r.Sandbox("a"), firstPolicy), answer("a.test", leased)
	open := r.create(r.Sandbox("open"), lab.DefaultAllow())
	admit := func(answer policy.Resolution) error {
		asker, _ := r.ask(box, "a.test")
		_, err := r.Admit(t.Context(), asker, answer)
		return err
	}
	r.must(admit(cached))
	r.expect(r.reaches(box, leased), "the lease is in the kernel")

	r.faults.inject(noRepair)
	r.Nft("delete", "table", "inet", lab.Table)
	r.Eventually("health shows it", func() bool { return r.Status().Require(state.Serving) != nil })
	r.expect(admit(cached) != nil, "no answer is given for a lease that the kernel has lost")
	r.expect(r.activate(box) != nil, "a replayed activation is not confirmed either")
	r.expect(r.resolve(open, "a.test", leased) == nil, "an answer that needs no lease is given")

	r.faults.clear()
	r.awaitState(box, withLease)
	r.must(admit(cached))
}

func TestQuarantineThatTheDiskRefusedHoldsAtARestart(t *testing.T) {
	r := newRig(t)
	box := r.create(r.Sandbox("a"), firstPolicy)
	r.faults.inject(badDisk)
	r.expect(r.Quarantine(box.UID) != nil, "the caller hears of the disk")
	r.restart()
	r.create(box, firstPolicy) // the replay
	r.awaitState(box, quarantined)
	r.must(r.Release(t.Context(), box.UID))
	r.awaitState(box, activated)
}
