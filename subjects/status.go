package subjects

import (
	"errors"
	"net/netip"
	"slices"
	"strings"
	"time"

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
func (r *Registry) Serving() error { return r.health.enforcementFailure() }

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
	Addr                 netip.Addr
	Port                 string
	Revision             uint64
	Sealed, Degraded     bool
	Proxied              bool

	// Rules has no Policy after a null binding.
	Rules policy.Evaluator

	book *leases.Book
}

// Leases lists the subject's leases in force.
func (d Description) Leases() []leases.Summary {
	if d.book == nil {
		return nil
	}
	return d.book.List(d.Rules, time.Now())
}

// Describe lists the subjects by UID.
func (r *Registry) Describe() []Description {
	v := r.view()
	list := make([]Description, 0, len(v.byUID))
	for _, s := range v.byUID {
		rules := v.rules(s.Policy)
		list = append(list, Description{
			UID: s.uid, Name: s.Name, Namespace: s.Namespace, State: s.state(), Addr: s.Network.Addr, Port: s.Network.Port,
			Revision: s.Revision, Sealed: s.Sealed, Degraded: s.Degraded, Proxied: s.active() && rules.Proxied(), Rules: rules, book: s.book,
		})
	}
	slices.SortFunc(list, func(a, b Description) int { return strings.Compare(a.UID, b.UID) })
	return list
}

// Identify returns the UID at a source address, and the name that led it to a destination.
func (r *Registry) Identify(source, destination netip.Addr) (uid string, name policy.Name) {
	s := r.view().at(source)
	if s == nil {
		return "", ""
	}
	if s.active() {
		name, _ = s.book.Name(destination)
	}
	return s.uid, name
}
