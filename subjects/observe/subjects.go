// Package observe turns views and the kernel's reports into events. It changes
// nothing, and enforcement needs none of it.
package observe

import (
	"net/netip"

	"fastlet-egress/internal/events"
	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects/state"
)

// Subjects answers the questions that the event stream has about subjects.
type Subjects struct{ Views state.Views }

// Exists reports whether a UID is bound, in whatever state.
func (o Subjects) Exists(uid string) bool { return o.Views().Subject(uid) != nil }

// UIDAt returns the subject that sends from an address, in whatever state, or "".
func (o Subjects) UIDAt(source netip.Addr) string {
	if s := o.Views().At(source); s != nil {
		return s.UID
	}
	return ""
}

// NeedsAddressRule reports whether allowing the names that a subject has used
// would not be enough for one of its connections through the proxy.
func (o Subjects) NeedsAddressRule(connection events.Event) bool {
	v, to := o.Views(), connection.Destination
	s := v.Subject(connection.Subject)
	switch {
	case !s.Active():
		return false
	case connection.Name != "":
		return !isLeasable(v, to.Addr())
	}
	return policy.IsWebPort(to.Port()) || !openedByLookup(v, s, to.Addr())
}

// isLeasable reports whether addr would get a lease as the answer to an allowed name.
func isLeasable(v *state.View, addr netip.Addr) bool {
	return v.Rules(policy.DenyAll).LeaseFor(policy.Verdict{Allowed: true}, addr).Open
}

func openedByLookup(v *state.View, s *state.Subject, addr netip.Addr) bool {
	_, named := s.Book.Name(addr)
	return named && isLeasable(v, addr)
}
