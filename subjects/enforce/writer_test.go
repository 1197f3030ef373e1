package enforce_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"fastlet-egress/internal/policy"
	"fastlet-egress/nft"
	"fastlet-egress/subjects"
	"fastlet-egress/subjects/state"
	"fastlet-egress/subjects/store"
	"fastlet-egress/verify/lab"
)

func TestOneBadChangeFailsNobodyElses(t *testing.T) {
	r := newRig(t)
	var boxes []*lab.Sandbox
	for n := range 6 {
		boxes = append(boxes, r.create(r.Sandbox(fmt.Sprint("box-", n)), firstPolicy))
	}
	bad := boxes[0]
	var shared atomic.Bool
	r.faults.inject(fault{calls: []call{commit}, err: syscall.EINVAL, when: func(changes []nft.Change) bool {
		hasBad := slices.ContainsFunc(changes, func(c nft.Change) bool { return len(c.Put) > 0 && c.Put[0].UID == bad.UID })
		shared.Store(shared.Load() || hasBad && len(changes) > 1)
		return hasBad
	}})

	r.Eventually("the bad change has shared a transaction", func() bool {
		var callers sync.WaitGroup
		for _, box := range boxes {
			callers.Go(func() {
				if err := r.replace(box, only(second), false); (err != nil) != (box == bad) {
					t.Errorf("%s: %v", box.UID, err)
				}
			})
		}
		callers.Wait()
		return shared.Load()
	})
	r.expect(r.stateOf(bad) == activated, "the bad change left its subject as it was")
	for _, box := range boxes[1:] {
		r.expect(r.stateOf(box).Reaches == "second", "the others are in force")
	}
}

func TestNothingShowsBeforeTheKernelHasIt(t *testing.T) {
	r := newRig(t)
	box := r.create(r.Sandbox("a"), firstPolicy)
	entered, proceed := make(chan struct{}), make(chan struct{})
	release := sync.OnceFunc(func() { close(proceed) })
	defer release()
	hold := sync.OnceFunc(func() { close(entered); <-proceed })
	r.faults.inject(fault{calls: []call{commit}, when: func([]nft.Change) bool { hold(); return false }})

	replied := make(chan error, 1)
	go func() { replied <- r.replace(box, only(second), false) }()
	<-entered
	want := activated
	want.Stored = replaced.Stored
	r.expect(r.stateOf(box) == want, "only the disk is ahead, and readers do not wait")
	release()
	r.must(<-replied)
	r.expect(r.stateOf(box) == replaced, "the change is in force at its reply")
}

func TestAnswerInFlightIsJudgedAgain(t *testing.T) {
	r := newRig(t)
	slot := r.Sandbox("none")
	for _, meanwhile := range []struct {
		name    string
		change  action
		allowed bool
	}{
		{"a policy that keeps the name", func(r *rig, box *lab.Sandbox) error { return r.replace(box, only("*.test"), true) }, true},
		{"a policy without it", changes["replace"].apply, false},
		{"an overlay that keeps it", func(r *rig, _ *lab.Sandbox) error { return r.Reload(t.Context(), overlay(second, "")) }, true},
		{"removal", (*rig).remove, false},
		{"quarantine", quarantine, false},
		{"quarantine and release", func(r *rig, box *lab.Sandbox) error {
			return errors.Join(r.Quarantine(box.UID), r.Release(t.Context(), box.UID))
		}, false},
		{"rebind", func(r *rig, box *lab.Sandbox) error { r.create(box.Reset(box.UID), firstPolicy); return nil }, false},
		{"takeover", func(r *rig, box *lab.Sandbox) error { r.create(box.Reset("heir"), firstPolicy); return nil }, false},
		{"an overlay that denies it", func(r *rig, _ *lab.Sandbox) error { return r.Reload(t.Context(), overlay("a.test", "")) }, false},
	} {
		box := slot.Reset(meanwhile.name)
		r.must(running(r, box)) // so the answer is a cached one, whose lease is held
		asker, _ := r.ask(box, "a.test")
		r.must(meanwhile.change(r, box))

		lookup, err := r.Admit(t.Context(), asker, answer("a.test", leased))
		r.must(err)
		if reaches := r.reaches(box, leased); lookup.Allowed != meanwhile.allowed || reaches != meanwhile.allowed {
			t.Errorf("after %s: the answer is allowed: %t, and its address is open: %t", meanwhile.name, lookup.Allowed, reaches)
		}
	}
}

func TestAnswersThatRaceAChangeLeaveNoLease(t *testing.T) {
	r := newRig(t)
	box := r.create(r.Sandbox("a"), firstPolicy)
	for round := range 20 {
		r.must(r.replace(box, firstPolicy, false))
		asker, _ := r.ask(box, "a.test")
		var callers sync.WaitGroup
		for n := range 8 {
			callers.Go(func() {
				var err error
				if n == round%8 {
					err = r.replace(box, only(first), false)
				} else {
					_, err = r.Admit(t.Context(), asker, answer("a.test", fmt.Sprintf("198.18.%d.%d", round, n)))
				}
				if err != nil {
					t.Error(err)
				}
			})
		}
		callers.Wait()
		if left := r.installed()[netip.MustParseAddr(box.IP)].Leases; len(left) > 0 {
			t.Fatalf("the name is denied, and the kernel holds %v", left)
		}
	}
}

func (r *rig) installed() (found map[netip.Addr]*nft.Installed) {
	r.t.Helper()
	r.must(r.Pod.Do(func() error {
		table, err := nft.Open(nft.Config{})
		if err == nil {
			defer table.Close()
			found, err = table.Read()
		}
		return err
	}))
	return found
}

// Fewer slots than UIDs, so most bindings take over a slot, move a subject, or both.
func TestConcurrentLifecycles(t *testing.T) {
	r := newRig(t)
	slots := []*lab.Sandbox{r.Sandbox("none"), r.Sandbox("none"), r.Sandbox("none")}
	const uids = 5
	own := func(uid int) string { return fmt.Sprint("198.18.0.", uid+1) }
	var callers sync.WaitGroup
	for caller := range 8 {
		callers.Go(func() {
			random := rand.New(rand.NewPCG(uint64(caller), 0))
			for range 12 {
				uid := random.IntN(uids)
				box := slots[random.IntN(len(slots))].Reset(own(uid))
				errs := []error{r.bind(box, only(box.UID, "a.test")), r.activate(box), r.replace(box, only("a.test", box.UID), random.IntN(4) == 0)}
				asker, _ := r.ask(box, "a.test")
				_, err := r.Admit(t.Context(), asker, answer("a.test", leased))
				if errs = append(errs, err); random.IntN(3) == 0 {
					errs = append(errs, r.remove(box))
				}
				if caller == 0 {
					errs = append(errs, r.Reload(t.Context(), overlay(second, "")))
				}
				for _, err := range errs {
					// Another caller may have taken the slot or the UID meanwhile.
					if err != nil && !errors.Is(err, subjects.ErrConflict) && !errors.Is(err, subjects.ErrNotFound) {
						t.Error(err)
					}
				}
			}
		})
	}
	callers.Wait()

	described, installed := r.Describe(), r.installed()
	records, err := store.New(r.disk).Records()
	r.must(err)
	if len(installed) != len(described) || len(records) != len(described) {
		t.Fatalf("%d subjects, but %d in the kernel and %d on disk", len(described), len(installed), len(records))
	}
	for _, slot := range slots {
		var tenant subjects.Description
		if at := slices.IndexFunc(described, func(d subjects.Description) bool { return d.Addr.String() == slot.IP }); at >= 0 {
			tenant = described[at]
		}
		for uid := range uids {
			if got := r.reaches(slot, own(uid)); got != (tenant.UID == own(uid) && tenant.State == subjects.Active) {
				t.Errorf("%s, which is %s %s, reaches %s: %t", slot.IP, tenant.State, tenant.UID, own(uid), got)
			}
		}
		asker, _ := r.ask(slot, "a.test")
		r.expect(r.reaches(slot, leased) == state.Views(r.enforcer.View).Lease(asker, netip.MustParseAddr(leased)).Open, "the kernel has the leases of the book")
	}
}

func TestGenerationsWrapAround(t *testing.T) {
	r := newRig(t)
	box := r.create(r.Sandbox("a"), only(first, second))
	forbidden, allowed := box.Open("udp", first, lab.UDPPort), box.Open("udp", second, lab.UDPPort)
	idle := r.create(r.Sandbox("idle"), firstPolicy)
	idleFlow := idle.Open("udp", first, lab.UDPPort)
	current := r.flowsOf(box)[first]

	r.enforcer.SkipToGeneration(current)
	r.must(r.replace(box, only(second), true))
	r.expect(!r.carries(forbidden) && r.carries(allowed), "a subject whose own generation comes round again gets another")

	r.enforcer.SkipToGeneration(0xfffd)
	for range 4 {
		r.must(r.replace(box, only(first, second), false))
		r.expect(r.carries(forbidden), "the flow starts again while it is allowed")
		r.must(r.replace(box, only(second), true))
		flows := r.flowsOf(box)
		if _, left := flows[first]; left || slices.Contains([]nft.Generation{0, nft.OwnGeneration}, flows[second]) {
			t.Fatalf("flows and their generations: %v", flows)
		}
		r.expect(!r.carries(forbidden) && r.carries(allowed), "only the forbidden flow ends")
	}

	// One subject's generation says nothing about another's flows.
	r.must(r.replace(idle, policy.DenyAll.String(), false))
	r.enforcer.SkipToGeneration(r.flowsOf(idle)[first])
	r.must(r.replace(box, only(second), true))
	r.expect(r.carries(idleFlow), "a sibling's flow with the same generation continues")
	r.must(r.replace(idle, policy.DenyAll.String(), true))
	r.expect(!r.carries(idleFlow), "and ends when its own subject says so")
}
