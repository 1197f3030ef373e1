package subjects_test

import (
	"errors"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects"
	"fastlet-egress/subjects/leases"
	"fastlet-egress/subjects/state"
)

func TestOpeningIsStoredFirstAndClosingIsEnforcedFirst(t *testing.T) {
	withRig(t, func(r *rig) {
		ctx := r.t.Context()
		r.must(r.expectCalls(func() error { return r.bind("a", wide) }, "write a.json", "put a"))
		r.must(r.expectCalls(func() error { return r.Activate(ctx, "a", fence) }, "await 172.30.0.2", "write a.json", "put a"))
		r.must(r.expectCalls(func() error { return r.bind("a", wide) }))
		r.must(r.expectCalls(func() error {
			now, err := r.lockDown("a", true)
			r.expect(now.Ended == 3, "the reply counts the relays and the flows that ended")
			return err
		}, "write a.json", "put a", "relays 172.30.0.2", "sweep conntrack"))
		const withHTTPRule = `{"egress":[{"action":"allow","target":"a.test","http":[{"methods":["GET"]}]}]}`
		r.must(r.expectCalls(func() error { return r.bind("a", withHTTPRule) }, "write a.json", "put a", "unread 172.30.0.2"))
		r.must(r.expectCalls(func() error { return r.bind("heir", wide) },
			"remove a", "relays 172.30.0.2", "purge 172.30.0.2", "unlink a.json", "write heir.json", "put heir"))
	})
}

func TestRefusedChangePutsTheRecordBack(t *testing.T) {
	withRig(t, func(r *rig) {
		r.create("a")
		r.fakes.fail("put", syscall.ENOMEM)
		_, err := r.lockDown("a", false)
		r.expect(errors.Is(err, syscall.ENOMEM), "the caller hears of the refusal")
		r.restart()
		r.expect(r.subject("a").Revision == 1, "the next start has the old policy")
	})
}

func TestAnotherFenceChangesNothing(t *testing.T) {
	withRig(t, func(r *rig) {
		r.create("a")
		other := state.Fence{Incarnation: "second", Attachment: "first"}
		r.expect(errors.Is(r.expectCalls(func() error { return r.Activate(r.t.Context(), "a", other) }), subjects.ErrConflict), "an activation is refused")
		r.must(r.expectCalls(func() error { return r.Remove("a", other) }))
	})
}

func TestAdoptedSubjectIsClosedUnlessItIsReplayed(t *testing.T) {
	withRig(t, func(r *rig) {
		r.create("a")
		r.restart()
		r.pass(subjects.DefaultReplayWindow - time.Millisecond)
		r.must(r.bind("a", wide))
		r.pass(time.Hour)
		r.expect(r.subject("a").Active(), "a subject that was replayed in time stays")

		r.restart()
		r.pass(subjects.DefaultReplayWindow - time.Millisecond)
		r.expect(r.subject("a").Active(), "it is enforced during the window")
		r.pass(time.Millisecond)
		r.expect(r.subject("a") == nil && r.stored("a.json"), "it is closed after the window, and its record waits")
	})
}

func TestOldRecordWaitsForItsReplay(t *testing.T) {
	withRig(t, func(r *rig) {
		r.create("a")
		_, err := r.lockDown("a", false)
		r.must(err)
		r.pass(48 * time.Hour)
		r.fakes.adoptNone = true
		r.restart()
		r.pass(23 * time.Hour)
		r.create("a")
		r.expect(!r.subject("a").Policy.DefaultAllow(), "the replay finds the policy that the sandbox was locked down to")

		r.restart()
		r.pass(24*time.Hour - time.Second)
		r.expect(r.stored("a.json"), "a record with no subject stays for a day")
		r.pass(time.Second)
		r.expect(!r.stored("a.json"), "then it is deleted")
	})
}

func TestSubjectIsClosedWhenItsDeviceIsReplaced(t *testing.T) {
	withRig(t, func(r *rig) {
		r.create("a")
		r.pass(time.Minute)
		r.expect(r.subject("a").Active(), "the subject stays while its device does")
		r.fakes.set(func() { r.fakes.devices[slot.HostVeth]++ })
		r.pass(30 * time.Second)
		r.expect(r.subject("a") == nil, "the poll makes up for the lost event")
	})
}

func TestWhatTheDiskRefusedIsTriedAgain(t *testing.T) {
	withRig(t, func(r *rig) {
		r.create("a")
		r.fakes.fail("write", syscall.ENOSPC)
		r.expect(r.Quarantine("a") != nil && !r.subject("a").Active(), "the subject closes, and the caller hears of the disk")
		r.fakes.fail("unlink", syscall.EIO)
		r.expect(r.Remove("a", fence) != nil && r.subject("a") == nil, "the subject goes, and the caller hears of the disk")
		r.pass(time.Minute)
		r.expect(!r.stored("quarantine/a.json") && r.stored("a.json"), "the disk is behind")

		r.fakes.fail("write", nil)
		r.fakes.fail("unlink", nil)
		r.pass(time.Second)
		r.expect(r.stored("quarantine/a.json") && !r.stored("a.json"), "the disk has caught up")
	})
}

func TestChangedBookIsSavedEachSecondAndAtTheEnd(t *testing.T) {
	withRig(t, func(r *rig) {
		r.create("a")
		earn := func(name policy.Name) {
			s := r.subject("a")
			address := policy.TimedAddr{Addr: netip.MustParseAddr("192.0.2.1"), Expires: time.Now().Add(time.Minute)}
			answer := leases.Answer{Resolution: policy.Resolution{Name: name, Addrs: []policy.TimedAddr{address}}}
			edit, _ := s.Book.Admit(r.fakes.View().Rules(s.Policy), []leases.Answer{answer}, time.Now())
			edit.Apply()
		}
		wait := func() error { r.pass(3 * time.Second); return nil }
		earn("a.test")
		r.must(r.expectCalls(wait, "write leases/a.json"))
		r.must(r.expectCalls(wait))
		earn("b.test")
		r.must(r.expectCalls(func() error { r.stop(); return nil }, "write leases/a.json"))
	})
}

func TestPolicyIsChargedBeforeItIsStored(t *testing.T) {
	withRig(t, func(r *rig) {
		withRules := func(count int) string {
			return `{"egress":[` + strings.Repeat(`{"target":"a.test"},`, count-1) + `{"target":"b.test"}]}`
		}
		r.must(r.bind("a", withRules(2)))
		err := r.expectCalls(func() error { return r.bind("a", withRules(4)) })
		r.expect(errors.Is(err, subjects.ErrConflict) && strings.Contains(err.Error(), "needs 20.0 MiB"), "the refusal says what is needed")
		r.fakes.fail("put", syscall.ENOMEM)
		r.expect(r.bind("a", withRules(3)) != nil && r.memory.Held() == 20*budget.MiB+budget.KiB, "a change that fails is not charged")
		r.restart()
		r.expect(r.memory.Held() == 20*budget.MiB+budget.KiB, "an adopted subject is charged")
		r.must(r.Remove("a", fence))
		r.expect(r.memory.Held() == 0, "a removal gives all back")
	})
}
