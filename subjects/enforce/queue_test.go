package enforce

import (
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

		q.push(noisiest, quiet)
		time.Sleep(6 * loadHalfLife)
		if got := q.nextRound(); !slices.Equal(got, []*job{noisiest, quiet}) {
			t.Errorf("a noisy subject that has waited is still held back: %v", got)
		}
	})
}
