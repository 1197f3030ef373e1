package subjects

import (
	"cmp"
	"errors"
	"net/netip"
	"slices"
	"strings"

	"fastlet-egress/internal/policy"
	"fastlet-egress/nft"
	"fastlet-egress/subjects/leases"
)

// State is where a subject is in its life.
type State string

// The states. An absent subject has none.
const (
	Denying     State = "denying"
	Active      State = "active"
	Quarantined State = "quarantined"
)

func (s *registration) state() State {
	switch {
	case s.quarantined:
		return Quarantined
	case s.active():
		return Active
	}
	return Denying
}

// Healthy is nil while the kernel is known to enforce the current rules.
func (r *Registry) Healthy() error { return r.health.enforcementError() }

// Serving is nil unless a repair has failed. The Fastlet fails every binding at
// one bad probe, so a rebuild that takes milliseconds must not show here.
func (r *Registry) Serving() error { return r.health.repairFailure() }

// Ready is Healthy, and on a node also wants the slot interface: without it,
// nothing would be policed.
func (r *Registry) Ready() error {
	if r.cfg.Scope == nft.ScopeNode && !r.view().hasSlotInterface {
		return errors.New("there is no slot interface " + r.cfg.SlotInterface)
	}
	return r.Healthy()
}

// Degraded lists the subjects that are denied by default because their policy could not be read.
func (r *Registry) Degraded() []string {
	uids := r.marks.listUnreadable()
	for uid, s := range r.view().byUID {
		if s.Degraded {
			uids = append(uids, uid)
		}
	}
	slices.Sort(uids)
	return slices.Compact(uids)
}

// Description is a subject, for people.
type Description struct {
	UID, Name, Namespace string
	State                State
	Addr, Gateway        netip.Addr
	Port                 string
	Revision             uint64
	Sealed, Degraded     bool
	Proxied              bool

	// Rules has no Policy after a null binding.
	Rules policy.Evaluator

	// Book is for reading only. It is empty unless the subject is active.
	Book *leases.Book
}

var noLeases = leases.NewBook(0)

func (v *view) describe(s *subject) Description {
	rules := v.rules(s.Policy)
	return Description{
		UID: s.uid, Name: s.Name, Namespace: s.Namespace, State: s.state(),
		Addr: s.Network.Addr, Gateway: s.Network.Gateway, Port: s.Network.Port,
		Revision: s.Revision, Sealed: s.Sealed, Degraded: s.Degraded, Proxied: s.active() && rules.Proxied(),
		Rules: rules, Book: cmp.Or(s.book, noLeases),
	}
}

// Describe lists the subjects by UID.
func (r *Registry) Describe() []Description {
	v := r.view()
	list := make([]Description, 0, len(v.byUID))
	for _, s := range v.byUID {
		list = append(list, v.describe(s))
	}
	slices.SortFunc(list, func(a, b Description) int { return strings.Compare(a.UID, b.UID) })
	return list
}

// Find returns the one subject that a UID, an address, a sandbox's name or
// "namespace/name" stands for. A UID outranks the others, so that nobody can
// shield a sandbox by naming another after it.
func (r *Registry) Find(who string) (Description, error) {
	v := r.view()
	if s := v.byUID[who]; s != nil {
		return v.describe(s), nil
	}
	addr, _ := netip.ParseAddr(who)
	addr = addr.Unmap()
	var uids []string
	for uid, s := range v.byUID {
		named := s.Name != "" && (who == s.Name || who == s.Namespace+"/"+s.Name)
		if named || addr.IsValid() && (addr == s.Network.Addr || v.pod.Sidecar && v.pod.Local(addr)) {
			uids = append(uids, uid)
		}
	}
	switch slices.Sort(uids); len(uids) {
	case 0:
		return Description{}, refuse(ErrNotFound, "there is no subject with the UID, name or address %s", policy.Quote(who))
	case 1:
		return v.describe(v.byUID[uids[0]]), nil
	}
	const listed = 5
	return Description{}, refuse(ErrConflict, "%s stands for %d subjects; use a UID, such as %q", policy.Quote(who), len(uids), uids[:min(len(uids), listed)])
}

// Exists reports whether a UID is bound, in whatever state.
func (r *Registry) Exists(uid string) bool { return r.view().byUID[uid] != nil }

// UIDAt returns the subject that sends from an address, in whatever state, or "".
func (r *Registry) UIDAt(source netip.Addr) string {
	if s := r.view().at(source); s != nil {
		return s.uid
	}
	return ""
}

// OnDeparture has departed called for each subject that leaves, before its UID can be bound again.
func (r *Registry) OnDeparture(departed func(uid string)) { r.departed.Store(&departed) }
