package nft_test

import (
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"go4.org/netipx"

	"fastlet-egress/internal/policy"
	"fastlet-egress/nft"
	"fastlet-egress/verify/lab"
)

func scattered(count int) *policy.Overlay {
	var builder policy.ListBuilder
	for n := range count {
		builder.Add(policy.Target{Addrs: netipx.IPRangeFrom(nth(n), nth(n))}, "test", n+1)
	}
	return &policy.Overlay{Deny: builder.List()}
}

// everyRangeHolds probes count ranges on both sides of each edge where a list may be cut.
func (r *rig) everyRangeHolds(box *lab.Sandbox, count int, inside, outside lab.Outcome) {
	r.t.Helper()
	for _, n := range []int{0, 249, 250, 1637, 1638, 1639, 8191, 8192, count / 2, count - 1} {
		if n < count {
			r.expect(inside, box, nth(n).String())
			r.expect(outside, box, nth(n).Next().String())
		}
	}
	r.expect(outside, box, lab.Web) // a list that lost its last end would run on to here
}

func TestLargeOverlayArrivesWhole(t *testing.T) {
	const count = 9000
	r := newRig(t)
	box := r.Sandbox("a")
	open := put(subject(box, lab.DefaultAllow(), 1))
	r.commit(open)

	open.Overlay = r.stage(scattered(count))
	r.passes(box, nth(0).String()) // staging alone changes nothing
	r.commit(open)
	r.everyRangeHolds(box, count, lab.Dropped, lab.Passes)
	if got := strings.Count(r.Ruleset(), " 10."); got != count {
		t.Errorf("the kernel lists %d ranges, want %d", got, count)
	}

	open.Overlay = r.stage(&policy.Overlay{})
	r.commit(open)
	r.passes(box, nth(0).String())
	if strings.Contains(r.Ruleset(), " 10.") {
		t.Error("the last overlay's ranges are still in the kernel")
	}
}

func TestLargePolicyArrivesWhole(t *testing.T) {
	const count = 2000
	r := newRig(t)
	box := r.Sandbox("a")
	var rules []lab.Rule
	for n := range count {
		rules = append(rules, lab.Allow(nth(n).String()))
	}
	r.commit(put(subject(box, lab.DefaultDeny(rules...), 1)))
	r.everyRangeHolds(box, count, lab.Passes, lab.Dropped)
}

func TestRangeToTheLastAddress(t *testing.T) {
	r := newRig(t)
	box := r.Sandbox("a")
	r.must(r.table.Rebuild(&policy.Overlay{Deny: list(t, lab.Web2+"-255.255.255.255")}, put(subject(box, lab.DefaultAllow(), 1))))
	r.passes(box, lab.Web)
	r.dropped(box, lab.Web2, "203.0.113.255")
}

// In a user namespace one transaction holds at most twice net.core.wmem_max.
func TestOverlayBeyondAUserNamespacesBuffer(t *testing.T) {
	const inside = "EGRESS_TEST_IN_USER_NAMESPACE"
	if os.Getenv(inside) == "" {
		t.Parallel()
		again := exec.Command("/proc/self/exe", "-test.run=^"+t.Name()+"$", "-test.v")
		again.Env = append(os.Environ(), inside+"=1", "GORACE=atexit_sleep_ms=0")
		root := []syscall.SysProcIDMap{{Size: 1}}
		again.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWUSER | syscall.CLONE_NEWNET, UidMappings: root, GidMappings: root}
		if out, err := again.CombinedOutput(); err != nil || !strings.Contains(string(out), "--- PASS") {
			t.Fatalf("in a user namespace: %v\n%s", err, out)
		}
		return
	}

	r := newRig(t)
	most := 212992 // the usual value; older kernels show it only in the first namespace
	if text, err := os.ReadFile("/proc/sys/net/core/wmem_max"); err == nil {
		most, err = strconv.Atoi(strings.TrimSpace(string(text)))
		r.must(err)
	}
	const bytesPerRange = 40
	count := 2*most/bytesPerRange + 1000
	if os.Getenv("SOAK") != "1" {
		count = min(count, 12_000) // beyond the usual buffer; a larger one takes too long to exceed
	}
	box := r.Sandbox("a")
	r.must(r.table.Rebuild(scattered(count), put(subject(box, lab.DefaultAllow(), 1))))
	r.everyRangeHolds(box, count, lab.Dropped, lab.Passes)
}

func TestOnlyTheLastFilledOverlayMayBeUsed(t *testing.T) {
	r := newRig(t)
	box := r.Sandbox("a")
	open := put(subject(box, lab.DefaultAllow(), 1))
	r.must(r.table.Rebuild(&policy.Overlay{Deny: list(t, lab.Other)}, open))

	superseded := r.stage(&policy.Overlay{})
	unfilled, err := r.table.Stage(&policy.Overlay{Deny: list(t, lab.Web)})
	r.must(err)
	for _, open.Overlay = range []*nft.StagedOverlay{superseded, unfilled} {
		if r.table.Commit(open) == nil {
			t.Fatal("an overlay came into force without its ranges")
		}
		r.passes(box, lab.Web)
		r.dropped(box, lab.Other)
	}

	r.must(r.table.Fill(unfilled))
	r.commit(open)
	r.passes(box, lab.Other)
	r.dropped(box, lab.Web)
}
