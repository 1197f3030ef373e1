package enforce_test

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	"fastlet-egress/nft"
	"fastlet-egress/subjects"
	"fastlet-egress/subjects/store"
	"fastlet-egress/verify/lab"
)

// The subject starts with a policy that allows first, and a lease on leased.
const first, second, leased = lab.Web, lab.Web2, lab.Other

var firstPolicy = only(first, "a.test")

// slotState is all that can be seen of a slot.
type slotState struct {
	Subject  subjects.State // empty if it is absent
	Revision uint64
	Reaches  string // by new flows
	Stored   string
}

func (r *rig) stateOf(box *lab.Sandbox) (s slotState) {
	r.t.Helper()
	for _, d := range r.Describe() {
		if d.UID == box.UID {
			s.Subject, s.Revision = d.State, d.Revision
		}
	}
	var reaches, stored []string
	for name, address := range []string{first, second, leased} {
		if r.reaches(box, address) {
			reaches = append(reaches, []string{"first", "second", "leased"}[name])
		}
	}
	disk := store.New(r.disk)
	if record, err := disk.Load(box.UID); err == nil {
		stored = append(stored, fmt.Sprint("revision ", record.Revision))
		if record.Ready {
			stored = append(stored, "ready")
		}
	}
	marks, err := disk.Quarantined()
	r.must(err)
	if _, marked := marks[box.UID]; marked {
		stored = append(stored, "quarantined")
	}
	s.Reaches, s.Stored = strings.Join(reaches, " "), strings.Join(stored, " ")
	return s
}

func (r *rig) awaitState(box *lab.Sandbox, want slotState) {
	r.t.Helper()
	var got slotState
	defer func() {
		if got != want {
			r.t.Logf("the state is %+v, want %+v", got, want)
		}
	}()
	r.awaitHealthy()
	r.Eventually("the state settles", func() bool { got = r.stateOf(box); return got == want })
}

type action func(*rig, *lab.Sandbox) error

func running(r *rig, box *lab.Sandbox) error {
	return r.resolve(r.create(box, firstPolicy), "a.test", leased)
}

var (
	absent      = slotState{}
	bound       = slotState{subjects.Denying, 1, "", "revision 1"}
	activated   = slotState{subjects.Active, 1, "first", "revision 1 ready"}
	withLease   = slotState{subjects.Active, 1, "first leased", "revision 1 ready"}
	replaced    = slotState{subjects.Active, 2, "second", "revision 2 ready"}
	quarantined = slotState{subjects.Quarantined, 1, "", "revision 1 ready quarantined"}
)

func bindFirst(r *rig, box *lab.Sandbox) error  { return r.bind(box, firstPolicy) }
func quarantine(r *rig, box *lab.Sandbox) error { return r.Quarantine(box.UID) }

// changes lists each kind of change, and what a failure of it leaves: the old
// state if it may open something, and a closed one if it closes.
var changes = map[string]struct {
	prepare, apply action
	done, failed   slotState
}{
	"activate": {bindFirst, (*rig).activate, activated, bound},
	"replace":  {running, func(r *rig, box *lab.Sandbox) error { return r.replace(box, only(second), false) }, replaced, withLease},
	"replace and drop established": {
		running, func(r *rig, box *lab.Sandbox) error { return r.replace(box, only(second), true) }, replaced, withLease,
	},
	"new input": {running, func(r *rig, box *lab.Sandbox) error { return r.bind(box, only(second)) }, replaced, withLease},
	"lease": {
		func(r *rig, box *lab.Sandbox) error { r.create(box, firstPolicy); return nil },
		func(r *rig, box *lab.Sandbox) error { return r.resolve(box, "a.test", leased) }, withLease, activated,
	},
	"reload": {
		func(r *rig, box *lab.Sandbox) error {
			r.must(r.Reload(r.t.Context(), overlay("", "")))
			return running(r, box)
		},
		func(r *rig, _ *lab.Sandbox) error { return r.Reload(r.t.Context(), overlay(first, second)) },
		slotState{subjects.Active, 1, "second", "revision 1 ready"}, withLease,
	},
	"release": {
		func(r *rig, box *lab.Sandbox) error { return quarantine(r, r.create(box, firstPolicy)) },
		func(r *rig, box *lab.Sandbox) error { return r.Release(r.t.Context(), box.UID) }, activated, quarantined,
	},
	"quarantine": {running, quarantine, quarantined, quarantined},
	"remove":     {running, (*rig).remove, absent, absent},
	"null binding": {
		running,
		func(r *rig, box *lab.Sandbox) error { _, err := r.Bind(r.t.Context(), binding(box, nil)); return err },
		slotState{Subject: subjects.Denying}, slotState{Subject: subjects.Denying},
	},
}

var (
	refusal  = fault{calls: []call{commit, stage}, err: syscall.ENOMEM}
	lostYes  = fault{calls: []call{commit}, err: nft.ErrUnknownOutcome, applied: true}
	lostNo   = fault{calls: []call{commit}, err: nft.ErrUnknownOutcome}
	badDisk  = fault{calls: []call{write, unlink}, err: syscall.EIO}
	noRepair = fault{calls: []call{rebuild}, err: syscall.EMSGSIZE}
	noSweep  = fault{calls: []call{sweep}, err: syscall.ENOBUFS}
)

// eachStep makes a change fail at its first call to the kernel or the disk, then
// at its second, and so on, until it has none left. Each try gets a new tenant.
func eachStep(r *rig, try func(box *lab.Sandbox, faults ...fault) (hits int)) {
	box, tries := r.Sandbox("none"), 0
	once := func(f fault) fault { f.once = true; return f }
	for _, f := range []struct {
		name  string
		fault fault
		also  []fault
	}{
		{"the kernel refuses", refusal, nil},
		{"the kernel applies it and its answer is lost", lostYes, nil},
		{"one answer is lost", once(lostYes), nil},
		{"one transaction is lost", once(lostNo), nil},
		{"the disk fails", badDisk, nil},
		{"the disk fails, and the kernel refuses", badDisk, []fault{refusal}},
	} {
		for ; f.fault.skip < 4; f.fault.skip++ {
			tries++
			box = box.Reset(fmt.Sprint("tenant-", tries))
			r.t.Logf("%s, after %d calls", f.name, f.fault.skip)
			if hits := try(box, append(f.also, f.fault)...); hits == 0 || f.also != nil && f.fault.skip > 0 {
				break
			}
		}
	}
}

func TestFailureAtEachStep(t *testing.T) {
	t.Parallel()
	for name, change := range changes {
		t.Run(name, func(t *testing.T) {
			r, failures := newRig(t), 0
			eachStep(r, func(box *lab.Sandbox, faults ...fault) int {
				r.must(change.prepare(r, box))
				r.faults.inject(faults...)
				want := change.done
				if err := change.apply(r, box); err != nil {
					want = change.failed
					failures++
				}
				// This holds while the fault lasts. Only the disk may have to catch up afterwards.
				r.awaitHealthy()
				got := r.stateOf(box)
				if got.Stored = want.Stored; got != want {
					t.Fatalf("the state is %+v, want %+v", got, want)
				}
				hits := r.faults.clear()
				r.awaitState(box, want)
				return hits
			})
			r.expect(failures > 0, "some fault made the change fail")
		})
	}
}

// A new tenant never runs under the last one's policy, however its binding fails.
func TestFailureAtEachStepOfABinding(t *testing.T) {
	t.Parallel()
	for name, sameUID := range map[string]bool{"takeover": false, "rebind": true} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			eachStep(r, func(last *lab.Sandbox, faults ...fault) int {
				r.must(running(r, last))
				flow := last.Open("udp", first, lab.UDPPort)
				next := last.Reset(last.UID + "-next")
				if sameUID {
					next.UID = last.UID
				}
				r.faults.inject(faults...)
				err := r.bind(next, only(second))
				r.awaitHealthy()
				got := r.stateOf(next)
				r.expect(got.Reaches == "" && !r.carries(flow), "the slot is closed")
				r.expect((got.Subject == subjects.Denying) == (err == nil), "the subject exists only if its binding succeeded")
				hits := r.faults.clear()

				r.create(next, only(second)) // the Fastlet tries again
				r.awaitState(next, slotState{subjects.Active, 1, "second", "revision 1 ready"})
				return hits
			})
		})
	}
}
