// Package inspect holds the routes behind the operator's commands: which subjects
// exist, what they did, and why a flow is allowed or denied. Only the quarantine
// routes change anything.
package inspect

import (
	"context"
	"encoding/json"
	"net/http"
	"strconv"
	"time"

	"fastlet-egress/internal/events"
	"fastlet-egress/internal/policy"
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

	// NoteDials reads conntrack into the usage history.
	NoteDials func() error
}

// Routes adds the routes that Prefix lists.
func Routes(mux *http.ServeMux, p Parts) {
	mux.Handle("GET "+Prefix+"subjects", route(p.list))
	mux.Handle("GET "+Prefix+"subjects/{who}", route(p.detail))
	mux.Handle("PUT "+Prefix+"subjects/{who}/quarantine", change(p.quarantine))
	mux.Handle("DELETE "+Prefix+"subjects/{who}/quarantine", change(p.quarantine))
	mux.Handle("GET "+Prefix+"explain", route(p.explain, "subject", "target", "protocol", "method"))
	mux.Handle("GET "+Prefix+"events", route(p.events, "subject", "denied", "after", "tail"))
	mux.Handle("GET "+Prefix+"suggest", route(p.suggest, "subject", "dialect"))
}

func (p Parts) subjectOf(r *http.Request) (subjects.Description, error) {
	who := r.FormValue("subject")
	if who == "" {
		return subjects.Description{}, api.Invalid("subject: required")
	}
	return p.Registry.Find(who)
}

func (p Parts) list(*http.Request) (SubjectList, error) {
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
	}
}

func (p Parts) detail(r *http.Request) (SubjectDetail, error) {
	d, err := p.Registry.Find(r.PathValue("who"))
	if err != nil {
		return SubjectDetail{}, err
	}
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

func (p Parts) events(r *http.Request) (page EventPage, err error) {
	var q events.Query
	if q.Denied, err = policy.ParseSwitch(r.FormValue("denied")); err != nil {
		return page, api.Invalid("denied: %w", err)
	}
	var tail uint64
	if q.After, err = number(r, "after", 64); err != nil {
		return page, err
	} else if tail, err = number(r, "tail", 31); err != nil {
		return page, err
	}
	if q.Tail = int(tail); r.URL.Query().Has("subject") {
		d, err := p.subjectOf(r)
		if err != nil {
			return page, err
		}
		q.Subject = d.UID
	}
	found := p.Events.Read(q)
	if found.Events == nil {
		found.Events = []events.Event{}
	}
	return EventPage{Subject: q.Subject, Events: found.Events, Cursor: found.Cursor, Missed: found.Missed}, nil
}

func number(r *http.Request, name string, bits int) (uint64, error) {
	text := r.FormValue(name)
	if text == "" {
		return 0, nil
	}
	n, err := strconv.ParseUint(text, 10, bits)
	if err != nil {
		return 0, api.Invalid("%s: %s: want a whole number of at most %d bits", name, policy.Quote(text), bits)
	}
	return n, nil
}

func (p Parts) suggest(r *http.Request) (Suggestion, error) {
	dialect, err := parseDialect(r.FormValue("dialect"))
	if err != nil {
		return Suggestion{}, api.Invalid("dialect: %w", err)
	}
	d, err := p.subjectOf(r)
	if err != nil {
		return Suggestion{}, err
	}
	if err := p.NoteDials(); err != nil {
		return Suggestion{}, err
	}
	suggestion := Suggest(d.Rules.Pod, d.Rules.Overlay, p.Events.Usage(d.UID), dialect)
	suggestion.Subject = d.UID
	return suggestion, nil
}
