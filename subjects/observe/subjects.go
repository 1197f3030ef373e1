// Package observe turns views and the kernel's reports into events and flow
// records. It changes no rule, and enforcement needs none of it.
package observe

import (
	"net/netip"
	"time"

	"fastlet-egress/internal/events"
	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects/state"
)

// Subjects answers the questions that the event stream has about subjects.
type Subjects struct{ Views state.Views }

// Exists reports whether a UID is bound, in whatever state.
func (o Subjects) Exists(uid string) bool { return o.Views().Subject(uid) != nil }

// Identity returns what the Fastlet calls a subject.
func (o Subjects) Identity(uid string) events.Identity {
	if s := o.Views().Subject(uid); s != nil {
		return events.Identity{Name: s.Name, Namespace: s.Namespace}
	}
	return events.Identity{}
}

// AddrOf returns a subject's address. A sidecar's subject has several, and gets the zero value.
func (o Subjects) AddrOf(uid string) netip.Addr {
	if v := o.Views(); v.Subject(uid) != nil && !v.Pod.Sidecar {
		return v.Subject(uid).Network.Addr
	}
	return netip.Addr{}
}

// NameOf returns the name that most lately led a subject to an address, or "".
func (o Subjects) NameOf(uid string, addr netip.Addr) (name policy.Name) {
	if s := o.Views().Subject(uid); s.Active() {
		name, _ = s.Book.Name(addr)
	}
	return name
}

// AuditFlow returns the audit rule that would deny an allowed flow, or "".
func (o Subjects) AuditFlow(uid string, target events.Target) string {
	v := o.Views()
	if v.Overlay.Audit == nil {
		return ""
	}
	rules, names := v.Rules(policy.DenyAll), []policy.Name(nil) // a closed subject's policy has gone
	if s := v.Subject(uid); s.Active() {
		rules = v.RulesOf(s)
		names = s.Book.LeasedNames(rules, target.Addr, time.Now())
	}
	if target.Name != "" {
		names = append(names, target.Name) // its lease may have run out under the open flow
	}
	if target.Relayed && target.Name != "" && policy.IsWebPort(target.Port) {
		to := netip.AddrPortFrom(target.Addr, target.Port)
		return rules.AuditRelay(policy.Relay{Destination: to, Name: target.Name, Peer: target.Addr, ByName: true, ByAddress: true}, names)
	}
	return rules.AuditFlow(target.Use().Flow, names)
}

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
