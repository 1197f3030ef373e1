package events

import (
	"cmp"

	"go.uber.org/zap"
)

// Identity is what the Fastlet calls a sandbox. Both parts may be empty.
type Identity struct{ Name, Namespace string }

// SubjectFields returns the fields by which every log line names its subject. It leaves out the empty ones.
func SubjectFields(uid string, id Identity) []zap.Field {
	return appendTexts(nil, text{"subject", uid}, text{"sandbox.name", id.Name}, text{"sandbox.namespace", id.Namespace})
}

type text struct{ key, value string }

func appendTexts(fields []zap.Field, texts ...text) []zap.Field {
	for _, each := range texts {
		if each.value != "" {
			fields = append(fields, zap.String(each.key, each.value))
		}
	}
	return fields
}

// verdict sorts events for the log, which limits each sort apart.
type verdict uint8

const (
	verdictAllowed verdict = iota
	verdictDenied
	verdictWouldDeny
	verdicts
)

// verdictLines holds each verdict's message, and its value of opensandbox.event.
var verdictLines = [verdicts]struct{ message, event string }{
	verdictAllowed:   {"egress outbound", "egress.outbound"},
	verdictDenied:    {"egress denied", "egress.denied"},
	verdictWouldDeny: {"egress would be denied", "egress.would_deny"},
}

func (e *Event) verdict() verdict {
	switch {
	case !e.Allowed:
		return verdictDenied
	case e.WouldDeny != "":
		return verdictWouldDeny
	}
	return verdictAllowed
}

func (e *Event) loggedRule() string { return cmp.Or(e.WouldDeny, e.Rule) }

func (e *queuedEvent) fields() []zap.Field {
	fields := []zap.Field{zap.String("opensandbox.event", verdictLines[e.verdict()].event), zap.String("kind", string(e.Kind))}
	if e.Source.IsValid() {
		fields = append(fields, zap.Stringer("source", e.Source))
	}
	fields = append(fields, SubjectFields(e.Subject, *e.identity)...)
	fields = appendTexts(fields, text{"rule", e.loggedRule()}, text{"target.host", string(e.Name)}, text{"type", e.Type},
		text{"protocol", e.Protocol}, text{"method", e.Method}, text{"path", e.Path}, text{"error", e.Error})
	if len(e.Addrs) > 0 {
		fields = append(fields, zap.Stringers("target.ips", e.Addrs))
	}
	if e.Destination.IsValid() {
		fields = append(fields, zap.Strings("target.ips", []string{e.Destination.Addr().String()}), zap.Uint16("target.port", e.Destination.Port()))
	}
	if e.Status != 0 {
		fields = append(fields, zap.Int("status", e.Status))
	}
	if len(e.Bindings) > 0 {
		fields = append(fields, zap.Strings("bindings", e.Bindings))
	}
	return append(fields, e.leftOut.fields()...)
}

// leftOut counts the events that the log has left out, and that no line has reported yet.
type leftOut struct{ all, firstSightings, denials uint64 }

func (l *leftOut) count(v verdict, n novelty) {
	l.all++
	if n != repeat {
		l.firstSightings++
	}
	if v == verdictDenied {
		l.denials++
	}
}

func (l *leftOut) add(more leftOut) {
	l.all += more.all
	l.firstSightings += more.firstSightings
	l.denials += more.denials
}

func (l leftOut) fields() []zap.Field {
	if l.all == 0 {
		return nil
	}
	return []zap.Field{zap.Uint64("suppressed", l.all), zap.Uint64("suppressed_new", l.firstSightings), zap.Uint64("suppressed_denied", l.denials)}
}
