package proxy

import (
	"errors"
	"net/netip"
	"time"

	"fastlet-egress/internal/events"
	"fastlet-egress/internal/policy"
)

// refusal is an error that is recorded as an event. Any other error means that a
// peer has gone away, which is no decision of ours.
type refusal struct {
	allowed bool // the policy allows the connection, but its server could not be resolved or reached
	rule    string
	cause   error
	denial  *policy.Verdict // set if the rules have denied the connection
}

func (r *refusal) Error() string { return "refused by " + r.rule }

func denied(verdict policy.Verdict) error { return &refusal{rule: verdict.Rule(), denial: &verdict} }

func isDenial(err error) bool {
	r, refused := errors.AsType[*refusal](err)
	return refused && r.denial != nil
}

func failed(verdict policy.Verdict, cause error) error {
	return &refusal{allowed: true, rule: verdict.Rule(), cause: cause}
}

func (c *conn) event(name policy.Name, destination netip.AddrPort, rule string) events.Event {
	return events.Event{Subject: c.uid, Source: c.source, Name: name, Destination: destination, Rule: rule}
}

func (c *conn) reportRefusal(name policy.Name, r *refusal) {
	event := c.event(name, c.destination, r.rule)
	event.Allowed = r.allowed
	if r.cause != nil {
		event.Error = r.cause.Error()
	}
	c.server.record(event)
}

// reportAllowed records the relay once, and a second time if it shows a name later.
func (c *conn) reportAllowed() {
	if c.reported && c.relay.Name == "" {
		return
	}
	c.reported = true
	event := c.event(c.relay.Name, peerOf(c.relay), c.verdict.Rule())
	event.Allowed = true
	if subject, active := c.subject(); active && subject.Rules.Overlay.Audit != nil {
		event.WouldDeny = subject.Rules.AuditRelay(c.relay, c.server.subjects.LeasedNames(subject, c.relay.Destination.Addr()))
	}
	c.server.record(event)
}

func (s *Server) record(event events.Event) {
	switch {
	case event.Rule == ruleLimit: // turnAway has counted it
	case !event.Allowed:
		s.metrics.denied.Inc()
	case event.Error != "":
		s.metrics.failed.Inc()
	default:
		s.metrics.allowed.Inc()
	}
	event.Time, event.Kind, event.Protocol = time.Now(), events.Connection, "tcp"
	s.recorder.Record(event)
}
