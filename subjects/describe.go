package subjects

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects/leases"
	"fastlet-egress/subjects/state"
)

// State is where a subject is in its life.
type State string

// The states. An absent subject has none.
const (
	Denying     State = "denying"
	Active      State = "active"
	Quarantined State = "quarantined"
)

func stateOf(s *state.Subject) State {
	switch {
	case s.Quarantined:
		return Quarantined
	case s.Active():
		return Active
	}
	return Denying
}

// Degraded lists the subjects that are denied by default because their policy could not be read.
func (r *Registry) Degraded() []string {
	uids := r.unreadable.list()
	for s := range r.view().Subjects() {
		if s.Degraded {
			uids = append(uids, s.UID)
		}
	}
	slices.Sort(uids)
	return slices.Compact(uids)
}

// DegradedVaults lists the subjects whose stored vault is not in force.
func (r *Registry) DegradedVaults() (uids []string) {
	for s := range r.view().Subjects() {
		if s.Vault.Fault != state.NoVaultFault {
			uids = append(uids, s.UID)
		}
	}
	slices.Sort(uids)
	return uids
}

// Description is a subject as the commands show it.
type Description struct {
	UID, Name, Namespace string
	State                State
	Addr, Gateway        netip.Addr
	HostVeth             string
	Revision             uint64
	Sealed, Degraded     bool
	Proxied              bool

	// Rules has no Policy after a null binding.
	Rules policy.Evaluator

	// Book is for reading only. It is empty unless the subject is active.
	Book *leases.Book
}

var noLeases = leases.NewBook(0)

func describe(v *state.View, s *state.Subject) Description {
	rules := v.RulesOf(s)
	return Description{
		UID: s.UID, Name: s.Name, Namespace: s.Namespace, State: stateOf(s),
		Addr: s.Network.Addr, Gateway: s.Network.Gateway, HostVeth: s.Network.HostVeth,
		Revision: s.Revision, Sealed: s.Sealed, Degraded: s.Degraded, Proxied: s.Active() && rules.Proxied(),
		Rules: rules, Book: cmp.Or(s.Book, noLeases),
	}
}

// Describe lists the subjects by UID.
func (r *Registry) Describe() []Description {
	v := r.view()
	list := make([]Description, 0, v.Len())
	for s := range v.Subjects() {
		list = append(list, describe(v, s))
	}
	slices.SortFunc(list, func(a, b Description) int { return strings.Compare(a.UID, b.UID) })
	return list
}

// Find returns the one subject that a UID, an address, a sandbox's name or
// "namespace/name" stands for. A UID outranks the others, so that nobody can
// shield a sandbox by naming another after it.
func (r *Registry) Find(who string) (Description, error) {
	v := r.view()
	if s := v.Subject(who); s != nil {
		return describe(v, s), nil
	}
	addr, _ := netip.ParseAddr(who)
	addr = addr.Unmap()
	var uids []string
	for s := range v.Subjects() {
		named := s.Name != "" && (who == s.Name || who == s.Namespace+"/"+s.Name)
		if named || addr.IsValid() && (addr == s.Network.Addr || v.Pod.Sidecar && v.Pod.Local(addr)) {
			uids = append(uids, s.UID)
		}
	}
	slices.Sort(uids)
	switch len(uids) {
	case 0:
		return Description{}, refuse(ErrNotFound, "there is no subject with the UID, name or address %s", policy.Quote(who))
	case 1:
		return describe(v, v.Subject(uids[0])), nil
	}
	const listed = 5
	return Description{}, refuse(ErrConflict, "%s stands for %d subjects; use a UID, such as %q", policy.Quote(who), len(uids), uids[:min(len(uids), listed)])
}
