package enforce

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"

	"fastlet-egress/internal/policy"
	"fastlet-egress/nft"
	"fastlet-egress/subjects/leases"
	"fastlet-egress/subjects/state"
)

// Stored is what the last process left on disk.
type Stored struct {
	// Subjects are the recorded subjects whose devices are still there, newest first.
	Subjects []state.Registration

	// SlotNets are the ranges that any record names.
	SlotNets []netip.Prefix

	// LoadBook returns a subject's saved lease book, and the digest of the rules that it was earned under.
	LoadBook func(state.Registration) (book *leases.Book, digest string)
}

// Adopt puts the overlay in force, together with the stored subjects that the
// kernel was enforcing, without a gap for their traffic. The writer does not run
// yet, so Adopt uses the table itself.
func (e *Enforcer) Adopt(overlay *policy.Overlay, stored Stored) (err error) {
	// The sweep below makes any first generation safe. A random one makes a repeat unlikely too.
	e.planner.generations.issued.Store(rand.Uint32())
	if e.monitor, err = e.openMonitor(); err != nil {
		return err
	}
	installed, err := e.writer.table.Read()
	if err != nil {
		return err
	}
	for _, net := range stored.SlotNets {
		remember(e.topology, &e.topology.slotNets, net, state.MaxSubjects)
	}
	d := state.NewDraft(e.cfg.Pod, overlay)
	if err := e.topology.readInto(d); err != nil {
		return err
	}
	for _, recorded := range stored.Subjects {
		left := installed[recorded.Network.Addr]
		switch {
		case d.Pod.Sidecar && left == nil:
			// Only a first start checks this. A reload may have forbidden a server since, and that must not stop a restart.
			rules := d.Rules(recorded.Policy)
			if err := cmp.Or(rules.CheckServers(), rules.CheckHTTPPorts()); err != nil {
				return fmt.Errorf("the policy in OPENSANDBOX_EGRESS_RULES or POLICY_FILE: %w", err)
			}
		case d.Pod.Sidecar:
			if left.Generation == 0 && !parseFingerprint(left.Fingerprint).quarantined {
				left = nil // the kernel has it closed, and no replay will come to open it
			}
		case d.At(recorded.Network.Addr) != nil:
			continue // a newer record has the address
		case !e.cfg.HadTable:
			left = nil
		case left == nil || parseFingerprint(left.Fingerprint).fence != fingerprintOf(&recorded, overlay).fence:
			continue // it was being removed, or had not reached the kernel
		}
		d.Put(e.planner.adopt(d.View, recorded, left, stored))
	}

	if err := e.writer.table.Rebuild(overlay, wholeView(d.View)); err != nil {
		return err
	}
	e.writer.publishView(d)
	// A process that died between a removal and its purge has left flows that the address's
	// next tenant must not inherit. Flows that are older than our table, as after
	// OpenSandbox's egress, are left for their subject to judge.
	e.sweeper.purgeWaiters.Add(1) // nothing is served until this pass is over
	defer e.sweeper.purgeWaiters.Add(-1)
	err = e.sweeper.sweep(func(t nft.Tenancy) bool {
		isSlot := installed[t.Source] != nil || d.InSlotNets(t.Source) && !slices.Contains(d.Pod.Addrs, t.Source)
		tenant := d.At(t.Source)
		isCurrent := tenant.Active() && nft.Zone(tenant.Zone) == t.Zone
		return isSlot && !isCurrent && (e.cfg.HadTable || t.Zone != 0)
	})
	if err == nil {
		e.writer.health.failure.Store(nil)
	}
	return err
}

// adopt carries on with a subject. left is what the kernel has of it, or nil if the table was gone.
func (p *planner) adopt(v *state.View, recorded state.Registration, left *nft.Installed, stored Stored) *state.Subject {
	s := &state.Subject{Registration: recorded}
	var then fingerprint
	if left == nil {
		s.PeerMAC = v.UnclaimedMAC(&recorded)
	} else {
		then = parseFingerprint(left.Fingerprint)
		s.PeerMAC = then.peerMAC // the sandbox may have taken a sibling's MAC since
		s.Quarantined = s.Quarantined || then.quarantined
		if left.Generation == 0 && !s.Quarantined {
			s.Ready = false // the kernel had it closed, so the replay decides
		}
	}
	if !s.Active() {
		return s
	}

	book, earnedUnder := stored.LoadBook(recorded)
	p.activations++
	s.Activation, s.Book = p.activations, book
	now := fingerprintOf(&s.Registration, v.Overlay)
	if p.hasZones {
		s.Zone = then.zone
	}
	now.zone = then.zone
	rejudge := false
	if left == nil {
		s.Generation = p.generations.after(0)
	} else {
		revised, reloaded := then.policy != now.policy, then.overlay != now.overlay
		s.Generation = uint16(left.Generation)
		rejudge = left.HalfChanged || revised && s.DropEstablished || (revised || reloaded) && alwaysRejudges(v, s)
	}
	p.rework(v, s, rejudge, leaseMode(earnedUnder, v.Overlay)).editBook() // the rebuild sends the whole book
	if then == now {
		held := make([]leases.Element, len(left.Leases))
		for i, lease := range left.Leases {
			held[i] = leases.Element{LeaseKey: lease.LeaseKey, Until: lease.Until, Held: true}
		}
		s.Book.Adopt(held)
	}
	return s
}
