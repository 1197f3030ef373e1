package leases

import (
	"net/netip"
	"reflect"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"fastlet-egress/internal/policy"
)

var (
	anyRules = rapid.SampledFrom([]string{
		"allow", "deny", allowA, allowA + " 443; allow b.test 80", "deny; deny cdn.test; allow *.test", "allow; deny a.test",
		allowOutA, `{"deny_out":["b.test"]}`, `{"dns":["192.0.2.53"]}`,
	})
	anyChain = rapid.SliceOfNDistinct(rapid.SampledFrom([]string{"a.test", "b.test", "cdn.test", "always.test", "never.test"}), 1, 3, rapid.ID)
	anyAddr  = rapid.SampledFrom([]netip.Addr{web, web2, internal})
	anyTTL   = rapid.SampledFrom([]time.Duration{0, time.Second, 20 * time.Second, policy.MaxTTL})
)

func TestTheKernelHoldsWhatTheNamesEarn(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		r := newRig(t, anyRules.Draw(t, "rules"))
		lookUp := func(t *rapid.T) {
			addr, ttl := anyAddr.Draw(t, "addr"), anyTTL.Draw(t, "ttl")
			answer := r.answer(strings.Join(anyChain.Draw(t, "chain"), " "), ttl, addr)
			verdict := r.rules.Chain(answer.Name, answer.Via())
			if allowed := r.admit(answer); allowed != verdict.Allowed && verdict.Reason != policy.ReasonDefault {
				t.Fatalf("allowed: %t, but %s", allowed, verdict)
			}
			due := r.book.until(r.rules, mapping{expires: r.now.Add(ttl)}).Add(-2 * r.book.slack(r.rules))
			for _, key := range r.rules.LeaseKeys(addr, r.rules.Earns(verdict, addr)) {
				if due.After(r.now) && r.kernel[key].Before(due) {
					t.Fatalf("the answer left with %+v held until %v, want %v", key, r.kernel[key], due)
				}
			}
		}
		t.Repeat(map[string]func(*rapid.T){
			"look up": lookUp, "look up more": lookUp,
			"block": func(t *rapid.T) { r.block("b.test", anyTTL.Draw(t, "ttl"), anyAddr.Draw(t, "addr")) },
			"wait":  func(t *rapid.T) { r.pass(anyTTL.Draw(t, "time") / 2) },
			"use": func(t *rapid.T) {
				r.use(anyAddr.Draw(t, "addr"), rapid.SampledFrom([]Use{Unused, Open, LiveTCP}).Draw(t, "use"), time.Minute)
			},
			"change": func(t *rapid.T) {
				r.change(anyRules.Draw(t, "rules"), rapid.SampledFrom([]Mode{Keep, Rejudge, DropAll}).Draw(t, "mode"))
			},
			"restart": func(t *rapid.T) {
				before, held := r.book.List(r.rules, r.now), r.book.Held()
				var edit Edit
				r.book, edit = Restore(grace, r.book.Save(), r.now).Rework(r.rules, Keep, r.now)
				r.book.Adopt(held)
				if after := r.book.List(r.rules, r.now); !reflect.DeepEqual(after, before) || len(edit.Revoke) > 0 {
					t.Fatalf("%+v came back as %+v", before, after)
				}
				for _, t := range r.book.Held() {
					r.kernel[t.LeaseKey] = t.Until
				}
			},
			"": func(*rapid.T) { r.checkInvariants() },
		})
	})
}

func (r *rig) checkInvariants() {
	for _, addr := range []netip.Addr{web, web2, internal} {
		var earned policy.Lease
		for _, s := range r.book.Save() {
			c := mapping{chain{s.Name, s.Via}, s.Expires, s.Blocks, s.Retired}
			if s.Addr != addr || !r.book.live(r.rules, c, r.now) {
				continue
			}
			for _, key := range r.rules.LeaseKeys(addr, earns(r.rules, c, addr)) {
				earned = earned.Join(key.Lease())
			}
		}
		r.holds(addr, describe(earned))
	}

	items, aliasItems := 0, 0
	for _, e := range r.book.addresses.all {
		items += e.items()
	}
	for _, e := range r.book.aliases.all {
		aliasItems += e.items()
	}
	if items != r.book.addresses.items || aliasItems != r.book.aliases.items {
		r.t.Fatalf("the book has %d and %d items, and has counted %d and %d", items, aliasItems, r.book.addresses.items, r.book.aliases.items)
	}
}
