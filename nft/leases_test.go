package nft_test

import (
	"slices"
	"testing"
	"time"

	"fastlet-egress/internal/policy"
	"fastlet-egress/nft"
	"fastlet-egress/verify/lab"
)

func lease(box *lab.Sandbox, address string, left time.Duration) nft.LeaseElement {
	return nft.LeaseElement{Source: addr(box.IP), LeaseKey: policy.LeaseKey{Addr: addr(address), Kind: policy.OpenAll}, Until: time.Now().Add(left)}
}

func held(l nft.LeaseElement) nft.LeaseElement {
	l.Held = true
	return l
}

func grant(leases ...nft.LeaseElement) nft.Change { return nft.Change{Grant: leases} }

func leaseRig(t *testing.T) (*rig, *lab.Sandbox) {
	t.Helper()
	r := newRig(t)
	box := r.Sandbox("a")
	r.commit(put(subject(box, lab.DefaultDeny(), 1)))
	return r, box
}

func (r *rig) awaitNoLeases(box *lab.Sandbox, addresses ...string) {
	r.t.Helper()
	for _, address := range addresses {
		r.Eventually("the lease of "+address+" runs out", func() bool { return box.CountedUDP(address, r.denials) == lab.Dropped })
	}
}

func TestLeaseOpensOneAddressToOneSubject(t *testing.T) {
	r, box := leaseRig(t)
	sibling := r.Sandbox("b")
	r.commit(put(subject(sibling, lab.DefaultDeny(), 2)), grant(lease(box, lab.Web, time.Hour)))
	r.passes(box, lab.Web)
	r.dropped(box, lab.Web2)
	r.dropped(sibling, lab.Web)

	r.commit(nft.Change{Revoke: []nft.LeaseElement{lease(box, lab.Web, 0)}})
	r.dropped(box, lab.Web)
}

func TestLeaseForOnePort(t *testing.T) {
	r, box := leaseRig(t)
	r.commit(put(subject(box, lab.DefaultDeny(lab.Allow("a.test", 443)), 1)))
	narrow := lease(box, lab.Web, time.Hour)
	narrow.Kind, narrow.Port = policy.OpenPort, 443
	r.commit(grant(narrow))
	box.Passes(lab.Web, 443)
	box.Dropped(lab.Web, 80)
	box.DroppedUDP(lab.Web, 443)
}

func TestExpiryStopsNewFlowsOnly(t *testing.T) {
	r, box := leaseRig(t)
	r.commit(grant(lease(box, lab.Web, time.Hour)))
	flow := box.Open("tcp", lab.Web, 443)
	// The kernel takes a timeout of less than a tick for none at all.
	r.commit(grant(held(lease(box, lab.Web, 30*time.Millisecond)), lease(box, lab.Web2, 2*time.Millisecond)))
	r.awaitNoLeases(box, lab.Web, lab.Web2)
	flow.Continues()
}

func TestLeaseThatHasRunOutIsNotGranted(t *testing.T) {
	r, box := leaseRig(t)
	r.commit(grant(lease(box, lab.Web, time.Hour)))
	r.passes(box, lab.Web)
	r.commit(grant(held(lease(box, lab.Web, -time.Second)), lease(box, lab.Web2, -time.Second)))
	if left := r.read()[addr(box.IP)].Leases; len(left) > 0 {
		t.Errorf("the kernel holds %v", left)
	}
	r.dropped(box, lab.Web, lab.Web2)
}

func TestRenewalAndRevocationTakeLeasesInAnyState(t *testing.T) {
	r, box := leaseRig(t)
	const live, expired, absent = lab.Web, lab.Web2, lab.Other
	all := func(left time.Duration) []nft.LeaseElement {
		r.commit(nft.Change{DropLeases: true, Grant: []nft.LeaseElement{lease(box, live, time.Minute), lease(box, expired, 20*time.Millisecond)}})
		r.awaitNoLeases(box, expired, absent)
		return []nft.LeaseElement{held(lease(box, live, left)), held(lease(box, expired, left)), held(lease(box, absent, left))}
	}

	r.commit(grant(all(time.Hour)...))
	r.passes(box, live, expired, absent)
	renewed := r.read()[addr(box.IP)].Leases
	if len(renewed) != 3 || slices.ContainsFunc(renewed, func(l nft.LeaseElement) bool { return time.Until(l.Until).Round(10*time.Minute) != time.Hour }) {
		t.Errorf("want three leases of an hour, got %v", renewed)
	}

	r.commit(nft.Change{Revoke: all(0)})
	r.dropped(box, live, expired, absent)
}

func TestManyLeasesArriveAndGoWhole(t *testing.T) {
	const count = 2500 // more than one message holds
	r, box := leaseRig(t)
	var leases []nft.LeaseElement
	for n := range count {
		leases = append(leases, lease(box, nth(n).String(), time.Hour))
	}
	r.commit(grant(leases...))
	// A dump can repeat or skip elements while the kernel resizes the set.
	r.Eventually("the kernel lists every lease", func() bool { return len(r.read()[addr(box.IP)].Leases) == count })
	r.everyRangeHolds(box, count, lab.Passes, lab.Dropped)

	r.commit(nft.Change{Revoke: leases})
	if left := len(r.read()[addr(box.IP)].Leases); left != 0 {
		t.Errorf("%d leases are left", left)
	}
}

// These edits follow their rules in a second transaction. verify/endurance shows why.
func TestLeaseEditsUnderADenyArriveToo(t *testing.T) {
	r, box := leaseRig(t)
	block := lease(box, lab.Other, time.Hour)
	block.Kind = policy.DenyAddress
	r.commit(grant(block))

	change := put(subject(box, lab.DefaultDeny(lab.Deny(lab.Web, 80), lab.Deny(lab.Web2)), 1))
	change.Grant, change.Revoke = []nft.LeaseElement{lease(box, lab.Web, time.Hour), lease(box, lab.Web2, time.Hour)}, []nft.LeaseElement{block}
	r.commit(change)
	r.passes(box, lab.Web)
	r.dropped(box, lab.Web2)
	if got := r.read()[addr(box.IP)].Leases; len(got) != 2 || got[0].Kind != policy.OpenAll || got[1].Kind != policy.OpenAll {
		t.Errorf("want the two new leases alone, got %v", got)
	}
}
