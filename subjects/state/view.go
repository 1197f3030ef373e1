// Package state holds the values that describe subjects: a subject's record, and
// the view of everything that the kernel enforces. It does no I/O and starts no
// goroutine. A view never changes once it is published, so readers need no lock.
package state

import (
	"iter"
	"maps"
	"net/netip"
	"slices"
	"time"

	"fastlet-egress/internal/credentials"
	"fastlet-egress/internal/policy"
)

// View is everything that the kernel enforces at one instant. Only the lease
// books that its subjects point to go on changing.
type View struct {
	Pod     *policy.Pod
	Overlay *policy.Overlay

	HasSlotInterface bool
	BridgePorts      []string // of the slot bridge, where the rules name them
	Routing          policy.Routing
	Trusted          []netip.AddrPort // where a sidecar's own sockets may go

	// GenerationsIssued is how many generations had been issued when the view was published.
	GenerationsIssued uint32

	byUID  map[string]*Subject
	byAddr map[netip.Addr]*Subject
}

// Draft is a view that has not been published yet, and so may be changed.
type Draft struct{ *View }

// NewDraft returns a draft with no subjects.
func NewDraft(pod policy.Pod, overlay *policy.Overlay) Draft {
	return Draft{&View{Pod: &pod, Overlay: overlay, byUID: map[string]*Subject{}, byAddr: map[netip.Addr]*Subject{}}}
}

// Edit returns a copy of the view to change.
func (v *View) Edit() Draft {
	next := *v
	next.byUID, next.byAddr = maps.Clone(v.byUID), maps.Clone(v.byAddr)
	return Draft{&next}
}

// Put adds a subject or replaces it.
func (d Draft) Put(s *Subject) { d.byUID[s.UID], d.byAddr[s.Network.Addr] = s, s }

// Remove takes a subject away.
func (d Draft) Remove(s *Subject) {
	delete(d.byUID, s.UID)
	delete(d.byAddr, s.Network.Addr)
}

// Subjects yields the subjects in no order.
func (v *View) Subjects() iter.Seq[*Subject] { return maps.Values(v.byUID) }

// Len is the number of subjects.
func (v *View) Len() int { return len(v.byUID) }

// Subject returns the subject with a UID, or nil.
func (v *View) Subject(uid string) *Subject { return v.byUID[uid] }

// At returns the subject that sends from an address, or nil.
func (v *View) At(source netip.Addr) *Subject {
	if v.Pod.Sidecar {
		return v.byUID[PodUID]
	}
	return v.byAddr[source]
}

// Rules returns the evaluator for a policy under this view's overlay.
func (v *View) Rules(p *policy.Policy) policy.Evaluator {
	return policy.Evaluator{Pod: v.Pod, Overlay: v.Overlay, Policy: p}
}

// RulesOf returns the evaluator for a subject, which also knows the hosts that its vault binds.
func (v *View) RulesOf(s *Subject) policy.Evaluator {
	rules := v.Rules(s.Policy)
	if v.Pod.Interception.Enabled && s.Vault.Current.HasBindings() {
		rules.Vault = s.Vault.Current
	}
	return rules
}

// Public returns an active subject as DNS and the proxy see it.
func (v *View) Public(s *Subject) policy.Subject {
	return policy.Subject{UID: s.UID, Addr: s.Network.Addr, Activation: s.Activation, Rules: v.RulesOf(s)}
}

// StillActive finds a subject again, or returns nil if it has been closed since.
func (v *View) StillActive(earlier policy.Subject) *Subject {
	if s := v.byUID[earlier.UID]; s.Active() && s.Activation == earlier.Activation {
		return s
	}
	return nil
}

// InSlotNets reports whether an address lies where sandboxes live.
func (v *View) InSlotNets(addr netip.Addr) bool {
	return slices.ContainsFunc(v.Pod.SlotNets, func(net netip.Prefix) bool { return net.Contains(addr) })
}

// UnclaimedMAC returns r's PeerMAC, or zero if a subject on another device had
// that address first. A sandbox chooses its MAC, and must not get a sibling's frames that way.
func (v *View) UnclaimedMAC(r *Registration) MAC {
	for other := range v.Subjects() {
		if other.PeerMAC == r.PeerMAC && other.Network.HostVeth != r.Network.HostVeth {
			return MAC{}
		}
	}
	return r.PeerMAC
}

// Views returns the view that is current. It never waits, and gives no way to publish one.
type Views func() *View

// Active returns the active subject at an address.
func (current Views) Active(source netip.Addr) (policy.Subject, bool) {
	v := current()
	if s := v.At(source); s.Active() {
		return v.Public(s), true
	}
	return policy.Subject{}, false
}

// Lease is what a subject's lookups have earned an address, for a new connection.
func (current Views) Lease(of policy.Subject, addr netip.Addr) policy.Lease {
	if s := current().StillActive(of); s != nil {
		return s.Book.Lease(addr, time.Now())
	}
	return policy.Lease{}
}

// LeasedNames lists the names through which a subject holds a lease for an address.
func (current Views) LeasedNames(of policy.Subject, addr netip.Addr) []policy.Name {
	if s := current().StillActive(of); s != nil {
		return s.Book.LeasedNames(of.Rules, addr, time.Now())
	}
	return nil
}

// Vault returns a subject's vault as it is now, or nil if it has none or interception is off.
func (current Views) Vault(of policy.Subject) *credentials.Vault {
	v := current()
	if s := v.StillActive(of); s != nil && v.Pod.Interception.Enabled {
		return s.Vault.Current
	}
	return nil
}

// Remembered is Lease for a connection that is already open.
func (current Views) Remembered(of policy.Subject, addr netip.Addr) policy.Lease {
	if s := current().StillActive(of); s != nil {
		return s.Book.Remembered(of.Rules, addr, time.Now())
	}
	return policy.Lease{}
}
