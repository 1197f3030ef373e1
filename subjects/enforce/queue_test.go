package enforce

import (
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

func TestQuietSubjectsGoAheadOfNoisyOnes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := newQueue()
		lease := func(uid string) *job { return &job{uid: uid, operation: opLease} }
		noisiest, noisy, quiet, reload := lease("noisiest"), lease("noisy"), lease("quiet"), &job{operation: opApply}
		lockdown, again := &job{uid: "noisiest", operation: opApply}, lease("quiet")
		q.charge(noisiest, time.Second)
		q.charge(noisy, time.Second/2)
		q.push(noisiest, noisy, quiet, reload, lockdown, again)
		for n, want := range [][]*job{{quiet, lockdown}, {reload}, {again}, {noisy}, {noisiest}, nil} {
			if got := q.nextRound(); !slices.Equal(got, want) {
				t.Fatalf("round %d is %v, want %v", n, got, want)
			}
		}

		// A noisy subject that has waited for its turn is still noisy. One that has stopped is forgiven in time.
		q.charge(quiet, 5*time.Millisecond)
		time.Sleep(5 * time.Second)
		q.push(noisiest, quiet)
		if got := q.nextRound(); !slices.Equal(got, []*job{quiet}) {
			t.Errorf("after 5 s the round is %v", got)
		}
		time.Sleep(10 * loadHalfLife)
		q.charge(quiet, 5*time.Millisecond)
		q.push(quiet)
		if got := q.nextRound(); got[0] != noisiest {
			t.Errorf("a noisy subject that has waited is still held back: %v", got)
		}
	})
}

func TestNewSubjectsDoNotStarveASlowOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := newQueue()
		slow := &job{uid: "slow", operation: opApply}
		q.charge(slow, 10*roundTime)
		q.push(slow)
		for n := range 30 {
			q.push(&job{uid: fmt.Sprint("new", n), operation: opApply})
			if slices.Contains(q.nextRound(), slow) {
				return
			}
			time.Sleep(roundTime)
		}
		t.Error("the slow subject's job is still waiting")
	})
}
