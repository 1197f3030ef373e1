package leases

import (
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"pgregory.net/rapid"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/policy"
)

var (
	anyRules = rapid.SampledFrom([]string{
		"allow", "deny", allowA, allowA + ` 443; allow b.test 80,"1000-5000"`, "deny; deny cdn.test; allow *.test", "allow; deny a.test",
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
			verdict := r.rules.LookupViaCNAMEs(answer.Name, answer.Via())
			if allowed := r.admit(answer); allowed != verdict.Allowed && verdict.Reason != policy.ReasonDefault {
				t.Fatalf("allowed: %t, but %s", allowed, verdict)
			}
			due := r.now.Add(ttl + grace - 2*time.Second)
			for _, key := range r.rules.LeaseKeys(addr, r.rules.LeaseFor(verdict, addr)) {
				if ttl > 0 && r.rules.Policy.ExactLeases() && r.kernel[key].Before(r.now.Add(ttl)) {
					t.Fatalf("the answer left with %+v held until %v, before the end of its TTL", key, r.kernel[key])
				}
				if r.rules.Policy.ExactLeases() {
					key.Kind = key.Kind.ForTCP()
				}
				if r.kernel[key].Before(due) {
					t.Fatalf("the answer left with %+v held until %v, want %v", key, r.kernel[key], due)
				}
			}
		}
		t.Repeat(map[string]func(*rapid.T){
			"look up": lookUp, "look up more": lookUp,
			"block": func(t *rapid.T) { r.block("b.test", anyTTL.Draw(t, "ttl"), anyAddr.Draw(t, "addr")) },
			"wait":  func(t *rapid.T) { r.pass(anyTTL.Draw(t, "time") / 2) },
			"use": func(t *rapid.T) {
				r.use(anyAddr.Draw(t, "addr"), rapid.SampledFrom([]Use{Unused, Open, ClosedTCP, LiveTCP}).Draw(t, "use"), time.Minute)
			},
			"change": func(t *rapid.T) {
				r.change(anyRules.Draw(t, "rules"), rapid.SampledFrom([]Mode{Keep, Rejudge, DropAll}).Draw(t, "mode"))
			},
			"restart": func(t *rapid.T) {
				before, held := r.book.List(r.rules, r.now), r.book.Held()
				r.restart(r.encode())
				r.adopt(held)
				if diff := cmp.Diff(before, r.book.List(r.rules, r.now), cmpopts.EquateComparable(netip.Addr{}), cmpopts.EquateApproxTime(time.Second)); diff != "" {
					t.Fatal(diff)
				}
			},
			"refresh": func(t *rapid.T) { r.refresh(anyTTL.Draw(t, "ttl"), anyAddr.Draw(t, "addr")) },
			"":        func(*rapid.T) { r.checkInvariants() },
		})
	})
}

func (r *rig) checkInvariants() {
	terms := r.book.terms(r.rules, r.now)
	for _, addr := range []netip.Addr{web, web2, internal} {
		var forTCP, forUDP []policy.LeaseKey
		for _, m := range r.book.addresses.get(addr).mappings {
			keys := r.rules.LeaseKeys(addr, terms.earns(m, addr))
			if terms.live(m) {
				forTCP = append(forTCP, keys...)
			}
			if terms.live(m) && (!r.rules.Policy.ExactLeases() || m.expires.After(r.now)) {
				forUDP = append(forUDP, keys...)
			}
		}
		r.holds(addr, describe(policy.LeaseOf(slices.Values(forTCP), true)))
		r.holdsForUDP(addr, describe(policy.LeaseOf(slices.Values(forUDP), false)))
	}
	r.checkCharge()
}

// checkCharge counts the book's cost from scratch.
func (r *rig) checkCharge() {
	r.t.Helper()
	var cost budget.Cost
	chains := map[*chain]bool{}
	add := func(e *entry) {
		cost = cost.Plus(e.cost())
		for _, m := range e.mappings {
			if !chains[m.chain] {
				chains[m.chain], cost = true, cost.Plus(m.cost())
			}
		}
	}
	for _, e := range r.book.addresses.all {
		add(e)
	}
	for _, e := range r.book.aliases.all {
		add(e)
	}
	if charged := r.book.quota.memory.Charged(r.book.uid); cost != r.book.cost || cost.Total() != charged {
		r.t.Fatalf("the book costs %+v, has counted %+v, and is charged %s", cost, r.book.cost, charged)
	}
}
