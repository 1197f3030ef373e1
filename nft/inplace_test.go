package nft_test

import (
	"regexp"
	"slices"
	"testing"

	"go4.org/netipx"

	"fastlet-egress/internal/policy"
	"fastlet-egress/verify/lab"
)

func TestEditsOfDenyAlwaysReachEachSubjectsCopy(t *testing.T) {
	r := newRig(t)
	box := r.Sandbox("a")
	state := put(subject(box, lab.DefaultAllow(lab.Deny(lab.Other)), 1))
	r.commit(state)
	handles := func() string { return r.Nft("--handle", "list", "chain", "inet", lab.Table, "subj_s_a") }

	for _, edit := range []struct {
		deny    []string
		inPlace bool
		denied  []string
	}{
		{[]string{lab.Web}, true, []string{lab.Web}},
		{[]string{lab.Web, "240.0.0.0/4"}, true, []string{lab.Web}},
		{[]string{lab.Web + "-" + lab.Web2}, false, []string{lab.Web, lab.Web2}},
		{[]string{"198.18.0.0/24"}, true, nil},
		{nil, true, nil},
	} {
		before := handles()
		state.Overlay = r.stage(&policy.Overlay{Deny: list(t, edit.deny...)})
		r.commit(state)
		if inPlace := handles() == before; inPlace != edit.inPlace {
			t.Errorf("deny.always %v: the rules stayed: %t, want %t", edit.deny, inPlace, edit.inPlace)
		}
		r.dropped(box, lab.Other)
		for _, address := range []string{lab.Web, lab.Web2} {
			if slices.Contains(edit.denied, address) {
				r.dropped(box, address)
			} else {
				r.passes(box, address)
			}
		}
	}
}

func TestAFeedsRangesAreDividedBetweenSets(t *testing.T) {
	const perSet = 8192
	feed := func(count int) *policy.Overlay {
		var builder policy.ListBuilder
		for n := range count {
			builder.Add(policy.Target{Addrs: netipx.IPRangeFrom(nth(2*n), nth(2*n).Next())}, "feed", n+1)
		}
		return &policy.Overlay{Deny: builder.List()}
	}
	r := newRig(t)
	box := r.Sandbox("a")
	state := put(subject(box, lab.DefaultAllow(), 1))
	load := func(overlay *policy.Overlay, count int) (sets []string) {
		state.Overlay = r.stage(overlay)
		r.commit(state)
		for _, n := range []int{0, perSet - 1, perSet, count - 1} {
			r.dropped(box, nth(2*n).String(), nth(2*n).Next().String())
			r.passes(box, nth(2*n+1).String())
		}
		r.passes(box, nth(2*count).String())
		return regexp.MustCompile(`deny_feed\w+`).FindAllString(r.Nft("list", "chain", "inet", lab.Table, "dispatch"), -1)
	}
	long, short := feed(perSet+20), feed(perSet+10)
	first := load(long, perSet+20)
	r.stage(short) // a reload that is abandoned
	if again := load(long, perSet+20); len(first) != 2 || !slices.Equal(first, again) {
		t.Fatalf("the feed has the sets %v, and then %v", first, again)
	}
	if edited := load(short, perSet+10); edited[0] != first[0] || edited[1] == first[1] {
		t.Errorf("an edit at the feed's end has changed its sets from %v to %v", first, edited)
	}
}
