package leases

import (
	"bytes"
	"io"
	"runtime"
	"runtime/pprof"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// One goroutine answers the DNS queries of many sandboxes, so a lookup that waited
// for one sandbox's book would delay them all. The runtime's block profile records
// every wait, however short.
func TestALookupNeverWaitsForTheBook(t *testing.T) {
	r := newRig(t, allowA)
	r.lookUp("a.test cdn.test", time.Minute, numbered(0, 4000)...)
	book, rules, now := r.book, r.rules, r.now
	answer := r.answer("a.test cdn.test", time.Minute, numbered(0, 1)...)

	runtime.SetBlockProfileRate(1)
	defer runtime.SetBlockProfileRate(0)
	var done atomic.Bool
	var lookups sync.WaitGroup
	lookups.Go(func() {
		for !done.Load() {
			if !book.Lookup(rules, "cdn.test", now).Allowed || !book.Covers(rules, answer, now) || !book.Lease(answer.Addrs[0].Addr, now).Open {
				t.Error("a lookup missed a lease that was there all the time")
				return
			}
		}
	})
	for range 10 {
		book.Rework(rules, Rejudge, now)
		book.Renew(rules, nil, now, now).Apply()
		_ = book.Encode(io.Discard, Header{}) // Discard cannot fail
		book.List(rules, now)
		book.Held()
	}
	done.Store(true)
	lookups.Wait()

	var waits bytes.Buffer
	if err := pprof.Lookup("block").WriteTo(&waits, 1); err != nil {
		t.Fatal(err)
	}
	for _, method := range []string{"Lookup", "Covers", "Lease"} {
		if strings.Contains(waits.String(), "(*Book)."+method+"+") {
			t.Errorf("%s had to wait", method)
		}
	}
}
