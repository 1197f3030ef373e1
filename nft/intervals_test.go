package nft_test

import (
	"net/netip"
	"testing"

	"fastlet-egress/internal/policy"
	"fastlet-egress/nft"
	"fastlet-egress/verify/lab"
)

// Only older kernels miss in an interval set that is being edited: make test-kernels runs this there.
func TestARangeThatStaysDeniedNeverOpensDuringACommit(t *testing.T) {
	r := newRig(t)
	box := r.Sandbox("a")
	r.must(r.table.Rebuild(&policy.Overlay{}, put(subject(box, lab.DefaultAllow(), 1))))
	r.passes(box, lab.Web2)

	slotsAt := func(net string) *nft.Topology { return &nft.Topology{Nets: []netip.Prefix{netip.MustParsePrefix(net)}} }
	wide, narrow := slotsAt("203.0.113.8/30"), slotsAt("203.0.113.10/31")
	siblingDrops := func() uint64 { return r.drops()[nft.DropSibling] }
	r.commit(nft.Change{Topology: wide})
	for round, topology := range []*nft.Topology{wide, narrow, wide} {
		// The leases only make the batch last.
		change := nft.Change{Topology: topology, DropLeases: true, Grant: crowd(100, 50).Grant}
		committed := make(chan error, 1)
		go func() { committed <- r.table.Commit(change) }()
		for probes := 0; probes == 0 || len(committed) == 0; probes++ {
			if got := box.CountedUDP(lab.Web2, siblingDrops); got != lab.Dropped {
				t.Errorf("in round %d, a packet to another slot: %s", round, got)
				break
			}
		}
		r.must(<-committed)
	}
	r.passes(box, lab.Other)

	both := put(subject(box, lab.DefaultAllow(), 2))
	both.Topology, both.Overlay = slotsAt("192.0.2.0/24"), r.stage(&policy.Overlay{Deny: list(t, lab.Other)})
	r.commit(both)
	r.passes(box, lab.Web2)
	r.dropped(box, lab.Other)
}

func TestARepairRestoresAllowAlwaysWithoutBeingToldOfTheDamage(t *testing.T) {
	r := newRig(t)
	box := r.Sandbox("a")
	overlay, state := &policy.Overlay{Allow: list(t, lab.Web2)}, put(subject(box, lab.DefaultDeny(), 1))
	r.must(r.table.Rebuild(overlay, state))
	set := "inet " + lab.Table + " allow_always_v4_b"

	r.Nft("add element " + set + " { " + lab.Other + " }")
	r.passes(box, lab.Other)
	r.must(r.table.Rebuild(overlay, state))
	r.dropped(box, lab.Other)
	r.passes(box, lab.Web2)

	r.Nft("flush set " + set)
	r.dropped(box, lab.Web2)
	r.must(r.table.Rebuild(overlay, state))
	r.passes(box, lab.Web2)
	if r.table.Refilling() {
		t.Error("a small set is left to be refilled")
	}
}
