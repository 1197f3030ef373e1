package nft_test

import (
	"context"
	"math"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"go4.org/netipx"

	"fastlet-egress/internal/policy"
	"fastlet-egress/nft"
	"fastlet-egress/verify/lab"
)

const feedSize = 3000

// feed is large enough for sets of its own. It denies nth(first) and those after it, singly or as ranges.
func feed(name string, first int, ranges bool) policy.List {
	var builder policy.ListBuilder
	for n := range feedSize {
		addrs := netipx.IPRangeFrom(nth(first+2*n), nth(first+2*n))
		if ranges {
			addrs = netipx.IPRangeFrom(addrs.From(), addrs.From().Next())
		}
		builder.Add(policy.Target{Addrs: addrs}, name, n+1)
	}
	return builder.List()
}

const rangesFeedStart = 1 << 15

func withFeeds(t *testing.T, denied ...string) *policy.Overlay {
	return &policy.Overlay{Deny: policy.JoinLists(list(t, denied...), feed("hosts", 0, false), feed("ranges", rangesFeedStart, true))}
}

var (
	inFeeds       = []string{nth(0).String(), nth(2*feedSize - 2).String(), nth(rangesFeedStart + 2).Next().String()}
	betweenFeeds  = []string{nth(1).String(), nth(rangesFeedStart + 3).String()}
	feedSetHandle = regexp.MustCompile(`set (deny_feed\w+) \{ # handle (\d+)`)
)

// feedSets returns each feed set's handle, which changes when the set is created again.
func (r *rig) feedSets() map[string]string {
	handles := map[string]string{}
	for _, match := range feedSetHandle.FindAllStringSubmatch(r.Nft("--terse", "--handle", "list", "ruleset"), -1) {
		handles[match[1]] = match[2]
	}
	return handles
}

func (r *rig) feedSet(suffix string) string {
	r.t.Helper()
	for name := range r.feedSets() {
		if strings.HasSuffix(name, suffix) {
			return name
		}
	}
	r.t.Fatalf("no feed set ends in %s", suffix)
	return ""
}

func (r *rig) refill() {
	r.t.Helper()
	for steps := 0; r.table.Refilling(); steps++ {
		r.must(r.table.Refill())
		if steps > 100 {
			r.t.Fatal("refilling does not end")
		}
	}
}

// watch returns a function that runs nft, and waits until the table's monitor has reported the change.
func (r *rig) watch() (damage func(command string)) {
	monitor, changes := r.monitor(), make(chan string, 100)
	r.must(monitor.Subscribe()) // or the change could come before the goroutine has started
	r.background(func(ctx context.Context) error { return monitor.Run(ctx, func(what string) { changes <- what }) })
	return func(command string) {
		r.t.Helper()
		r.Nft(strings.ReplaceAll(command, " T", " "+lab.Table))
		receive(r.t, changes)
	}
}

func TestAnUnchangedFeedStaysInTheKernel(t *testing.T) {
	r := newRig(t)
	box := r.Sandbox("a")
	state := put(subject(box, lab.DefaultAllow(), 1))
	r.must(r.table.Rebuild(withFeeds(t, lab.Web2), state))
	r.dropped(box, append(inFeeds, lab.Web2)...)
	r.passes(box, append(betweenFeeds, lab.Other)...)
	want := r.feedSets()
	if mirror := r.Nft("list", "set", "inet", lab.Table, "subj_s_a_deny_v4"); len(want) != 2 || !strings.Contains(mirror, lab.Web2) {
		t.Fatalf("want two feed sets, and deny.always in the subject's set: %v\n%s", want, mirror)
	}

	edit := state
	edit.Overlay, _ = r.table.Stage(withFeeds(t, lab.Other))
	r.must(r.table.Fill(edit.Overlay))
	r.commit(edit) // one step was enough
	r.dropped(box, append(inFeeds, lab.Other)...)

	r.Nft("delete", "element", "inet", lab.Table, r.feedSet("_hosts"), "{", nth(2).String(), "}")
	r.reopen()
	r.must(r.table.Rebuild(withFeeds(t, lab.Other), state))
	r.passes(box, betweenFeeds[0], nth(5).String())
	r.refill()
	r.dropped(box, append(inFeeds, nth(2).String())...)
	if diff := cmp.Diff(want, r.feedSets()); diff != "" {
		t.Errorf("an edit or a restart has made the feeds' sets again:\n%s", diff)
	}

	r.stage(&policy.Overlay{Deny: feed("abandoned", 1<<16, false)})
	edit.Overlay = r.stage(&policy.Overlay{})
	r.commit(edit)
	if left := r.feedSets(); len(left) > 0 {
		t.Errorf("without feeds, the kernel still has %v", left)
	}
}

func TestARepairClosesBeforeItRefills(t *testing.T) {
	r := newRig(t)
	box := r.Sandbox("a")
	overlay, state := withFeeds(t, lab.Web2), put(subject(box, lab.DefaultAllow(), 1))
	r.must(r.table.Rebuild(overlay, state))
	want, damage := r.listing(), r.watch()
	flow := box.Open("udp", betweenFeeds[0], lab.UDPPort)
	hosts, ranges := r.feedSet("_hosts"), r.feedSet("_ranges")

	for round, command := range []string{
		"flush set inet T " + hosts + "; flush set inet T " + ranges,
		"delete element inet T " + hosts + " { " + nth(2).String() + " }; add element inet T " + ranges + " { " + lab.Web + " }",
		"delete table inet T",
	} {
		if round > 0 && testing.Short() {
			break // a round takes most of a minute under emulation
		}
		damage(command)
		r.must(r.table.Rebuild(overlay, state))
		if !r.table.Refilling() {
			t.Fatalf("after %q there is nothing to refill", command)
		}
		for _, denied := range append(inFeeds, nth(2).String(), lab.Web2) {
			box.DroppedUDP(denied, lab.UDPPort)
		}
		r.passes(box, lab.Web)
		flow.Continues()

		r.refill()
		r.passes(box, nth(2*round+3).String())
		r.dropped(box, inFeeds...)
		if diff := cmp.Diff(want, r.listing(), sameMembers); diff != "" {
			t.Errorf("after %q:\n%s", command, diff)
		}
	}
}

// sameMembers ignores the order in which a hash set is listed, and what packets have put in dynamic sets.
var sameMembers = cmp.Comparer(func(a, b string) bool {
	words := func(object string) []string {
		object, _, _ = strings.Cut(object, "flags dynamic")
		return slices.Sorted(slices.Values(strings.Fields(strings.ReplaceAll(object, ",", " "))))
	}
	return slices.Equal(words(a), words(b))
})

func TestARepairLeavesUntouchedFeedsAlone(t *testing.T) {
	r := newRig(t)
	box := r.Sandbox("a")
	overlay, state := withFeeds(t, lab.Web2), put(subject(box, lab.DefaultAllow(), 1))
	r.must(r.table.Rebuild(overlay, state))
	want, damage := r.feedSets(), r.watch()

	damage("flush table inet T")
	r.must(r.table.Rebuild(overlay, state))
	if diff := cmp.Diff(want, r.feedSets()); diff != "" || r.table.Refilling() {
		t.Errorf("refilling: %t\n%s", r.table.Refilling(), diff)
	}
	r.dropped(box, append(inFeeds, lab.Web2)...)
	r.passes(box, betweenFeeds...)
}

func TestUnseenChangesCostNoGap(t *testing.T) {
	r := newRig(t)
	box := r.Sandbox("a")
	overlay, state := withFeeds(t), put(subject(box, lab.DefaultAllow(), 1))
	r.must(r.table.Rebuild(overlay, state))
	monitor := r.monitor()
	r.Nft("delete", "element", "inet", lab.Table, r.feedSet("_hosts"), "{", nth(2).String(), "}")
	r.Nft("flush", "set", "inet", lab.Table, r.feedSet("_ranges"))
	if !r.missedAny(monitor) {
		t.Fatal("the check finds nothing")
	}

	r.must(r.table.Rebuild(overlay, state))
	r.passes(box, betweenFeeds[0])
	box.DroppedUDP(inFeeds[2], lab.UDPPort)
	r.refill()
	r.dropped(box, append(inFeeds, nth(2).String())...)
	r.background(func(ctx context.Context) error { return monitor.Run(ctx, func(string) {}) })
}

func TestARebuildInBatchesNeitherLosesNorLeaks(t *testing.T) {
	r := newRig(t)
	box := r.Sandbox("a")
	overlay, state := &policy.Overlay{Allow: list(t, lab.Web2)}, crowd(400, 25)
	state.Put = append(state.Put, subject(box, lab.DefaultDeny(), 1))
	state.Grant = append(state.Grant, lease(box, lab.Web, time.Hour))
	r.must(r.table.Rebuild(overlay, state))

	for _, before := range []func(){func() {}, r.reopen} {
		before()
		rebuilt := make(chan error, 1)
		go func() { rebuilt <- r.table.Rebuild(overlay, state) }()
		for probes := 0; probes == 0 || len(rebuilt) == 0; probes++ {
			r.passes(box, lab.Web, lab.Web2)
			r.dropped(box, lab.Other)
		}
		r.must(<-rebuilt)
	}
	installed := r.read()
	if last := installed[state.Put[399].Addr]; len(installed) != len(state.Put) || len(last.Leases) != 25 {
		t.Errorf("%d subjects are installed, the last of the crowd as %v", len(installed), last)
	}
}

// refusedByTheKernel is a sample rate that overflows there, as if a module were missing.
var refusedByTheKernel = nft.Rate{Count: math.MaxUint64, Period: time.Second}

func TestARefusedRulesetClosesTheSandboxes(t *testing.T) {
	for name, scope := range map[string]nft.Scope{"pod": nft.ScopePod, "node": nft.ScopeNode, "sidecar": nft.ScopeSidecar} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, func(cfg *nft.Config) { cfg.Scope = scope })
			box := r.Sandbox("a")
			sender, state := box.Host, put(subject(box, lab.DefaultAllow(), 1))
			if scope == nft.ScopeSidecar {
				sender, state.Put[0].Addr = r.Pod, netip.IPv4Unspecified()
			}
			_, err := r.table.Delete()
			r.must(err)
			sender.Passes(lab.Web, 443)

			r.cfg.SampleRate = refusedByTheKernel
			r.reopen()
			if _, err := r.table.EnsureClosed(); err == nil || !strings.Contains(err.Error(), "add rule to") {
				t.Fatalf("want the kernel's refusal, got %v", err)
			}
			sender.Dropped(lab.Web, 443)

			r.cfg.SampleRate = nft.Rate{}
			r.reopen()
			if existed, err := r.table.EnsureClosed(); existed || err != nil {
				t.Fatalf("EnsureClosed = %t, %v after the bare chains", existed, err)
			}
			r.must(r.table.Rebuild(&policy.Overlay{}, state))
			sender.Passes(lab.Web, 443)
		})
	}
}

func TestARefusedRulesetLeavesWorkingRules(t *testing.T) {
	r := newRig(t)
	box := r.Sandbox("a")
	state := put(subject(box, only(lab.Web), 1))
	r.must(r.table.Rebuild(&policy.Overlay{}, state))

	r.cfg.SampleRate = refusedByTheKernel
	r.reopen()
	if r.table.Rebuild(&policy.Overlay{}, state) == nil {
		t.Fatal("the kernel took the ruleset")
	}
	r.must(r.Pod.Do(func() error {
		_, err := nft.CloseBare(r.cfg)
		return err
	}))
	r.passes(box, lab.Web)
	r.dropped(box, lab.Other)

	r.watch()("flush chain inet T forward; add chain inet T forward { policy accept; }")
	box.Passes(lab.Other, 443)
	if r.table.Rebuild(&policy.Overlay{}, state) == nil {
		t.Fatal("the kernel took the ruleset")
	}
	box.Dropped(lab.Other, 443)
}
