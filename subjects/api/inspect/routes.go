// Package inspect holds the routes behind the operator's commands: which subjects
// exist, what they did, and why a flow is allowed or denied. Only the routes of
// a quarantine and of a policy change anything.
package inspect

import (
	"context"
	"encoding/json"
	"net/http"
	"time"

	"fastlet-egress/internal/events"
	"fastlet-egress/internal/resolver"
	"fastlet-egress/subjects"
	"fastlet-egress/subjects/api"
	"fastlet-egress/subjects/leases"
)

// Parts are the dependencies of the routes.
type Parts struct {
	Registry *subjects.Registry
	Events   *events.Stream
	Resolver *resolver.Resolver
	Exceptions

	// MaxRules is a sidecar's MAX_RULES.
	MaxRules int

	// CollectFlows reads conntrack into the history.
	CollectFlows func() error

	// Status gives all of the status but the numbers of subjects.
	Status func() Status
}

// Routes adds the routes that Prefix lists.
func Routes(mux *http.ServeMux, p Parts) {
	mux.Handle("GET "+Prefix+"subjects", route(p.list))
	mux.Handle("GET "+Prefix+"subjects/{who}", route(p.detail))
	mux.Handle("PUT "+Prefix+"subjects/{who}/quarantine", change(p.quarantine))
	mux.Handle("DELETE "+Prefix+"subjects/{who}/quarantine", change(p.quarantine))
	mux.Handle("GET "+Prefix+"explain", route(p.explain, "subject", "target", "protocol", "method"))
	mux.Handle("GET "+Prefix+"events", route(p.events, "subject", "denied", "wouldDeny", "since", "to", "after", "tail"))
	mux.Handle("GET "+Prefix+"flows", route(p.flows, "subject", "since", "to"))
	mux.Handle("GET "+Prefix+"find", route(p.find, "subject"))
	mux.Handle("GET "+Prefix+"status", route(p.status))
	p.policyRoutes(mux)
}

func (p Parts) subjectOf(r *http.Request) (subjects.Description, error) {
	who := r.FormValue("subject")
	if who == "" {
		return subjects.Description{}, api.Invalid("subject: required")
	}
	return p.Registry.Find(who)
}

func (p Parts) list(*http.Request) (SubjectList, error) {
	_ = p.CollectFlows() // the totals of its last pass will do
	list, now := SubjectList{Subjects: []Subject{}}, time.Now()
	for _, d := range p.Registry.Describe() {
		list.Subjects = append(list.Subjects, p.summary(d, len(d.Book.List(d.Rules, now))))
	}
	return list, nil
}

func (p Parts) summary(d subjects.Description, leaseCount int) Subject {
	return Subject{
		UID: d.UID, Name: d.Name, Namespace: d.Namespace, State: d.State, Address: d.Addr, Device: d.HostVeth, Revision: d.Revision,
		Sealed: d.Sealed, Degraded: d.Degraded, Proxied: d.Proxied, LeaseCount: leaseCount, Counters: p.Events.Counters(d.UID),
		Traffic: new(p.Events.Totals(d.UID)),
	}
}

func (p Parts) detail(r *http.Request) (SubjectDetail, error) {
	d, err := p.Registry.Find(r.PathValue("who"))
	if err != nil {
		return SubjectDetail{}, p.explainAbsence(r.PathValue("who"), err)
	}
	_ = p.CollectFlows() // the totals of its last pass will do
	detail, now := SubjectDetail{Leases: []Lease{}}, time.Now()
	for _, lease := range d.Book.List(d.Rules, now) {
		detail.Leases = append(detail.Leases, leaseOf(lease, now))
	}
	if detail.Subject = p.summary(d, len(detail.Leases)); d.Rules.Policy != nil {
		detail.Policy, detail.Warnings = json.RawMessage(d.Rules.Policy.String()), d.Rules.Warnings()
	}
	return detail, nil
}

func leaseOf(s leases.Summary, now time.Time) Lease {
	lease := Lease{
		Address: s.Addr, Names: s.Names, Opens: OpensNothing,
		Expires: s.Until.UTC().Truncate(time.Second), SecondsLeft: int(s.Until.Sub(now) / time.Second),
	}
	switch {
	case s.Lease.Always:
		lease.Opens = OpensAlways
	case s.Lease.Blocked:
		lease.Opens = OpensBlocked
	case s.Lease.Open:
		lease.Opens = OpensAll
	case len(s.Lease.Ports) > 0:
		lease.Opens, lease.Ports = OpensPorts, s.Lease.Ports.String()
	}
	return lease
}

func (p Parts) explain(r *http.Request) (Explanation, error) {
	target, err := ParseTarget(r.FormValue("target"), r.FormValue("protocol"))
	if err == nil {
		target, err = target.WithMethod(r.FormValue("method"))
	}
	if err != nil {
		return Explanation{}, api.Invalid("%w", err)
	}
	d, err := p.subjectOf(r)
	if err != nil {
		return Explanation{}, err
	}
	ctx, cancel := context.WithTimeout(r.Context(), resolveTimeout)
	defer cancel()
	return Case{Subject: d, Exceptions: p.Exceptions, Resolve: p.resolve}.Explain(ctx, target), nil
}
