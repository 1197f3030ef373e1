package dns

import (
	"sync/atomic"

	"github.com/miekg/dns"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"fastlet-egress/internal/events"
	"fastlet-egress/internal/policy"
)

// report counts and records a lookup that has been decided.
func (s *Server) report(l *lookup) {
	s.metrics.queries[l.outcome].Inc()
	if l.outcome == outcomeDenied {
		s.metrics.denied.Inc()
	}
	event := events.Event{
		Time:       s.cfg.Now(),
		Kind:       events.Lookup,
		Subject:    l.subject.UID,
		Source:     l.source,
		Allowed:    l.verdict.Allowed,
		Rule:       s.rules.of(l.verdict.Verdict).text,
		Name:       l.name,
		Type:       dns.Type(l.qtype).String(),
		Cached:     l.cached,
		Incidental: l.outcome == outcomeIncidental,
	}
	if pod := l.subject.Rules.Pod; pod != nil {
		event.SearchList = pod.UnderSearchDomain(l.name)
	}
	if l.answer != nil {
		event.Addrs, event.Records = l.answer.Addrs, l.answer.Records()
	}
	if overlay := l.subject.Rules.Overlay; l.verdict.Allowed && !l.followsA && overlay != nil && overlay.Audit != nil {
		var via []policy.Name
		if l.answer != nil {
			via = l.answer.Resolution.Via()
		}
		event.WouldDeny = l.subject.Rules.AuditLookup(l.name, via)
	}
	if l.err != nil {
		event.Error = l.err.Error()
	}
	s.recorder.Record(event)
}

// ruleTexts remembers recent results of Verdict.Rule and PublicRule, which would otherwise
// cost a cached lookup more than all the rest of its work.
type ruleTexts [256]atomic.Pointer[ruleText]

type ruleText struct {
	place        policy.Place
	text, public string
}

func (t *ruleTexts) of(verdict policy.Verdict) ruleText {
	if verdict.Place.File == "" {
		return ruleText{text: verdict.Rule(), public: verdict.PublicRule()}
	}
	slot := &t[uint(verdict.Place.Number+41*len(verdict.Place.File))%uint(len(t))]
	known := slot.Load()
	if known == nil || known.place != verdict.Place {
		known = &ruleText{verdict.Place, verdict.Rule(), verdict.PublicRule()}
		slot.Store(known)
	}
	return *known
}

type metrics struct {
	queries, replyFailed [outcomes]prometheus.Counter
	denied, admitFailed  prometheus.Counter
	answerRefused        prometheus.Counter
	overLimit            *prometheus.CounterVec
}

func newMetrics(reg prometheus.Registerer, dropped func() float64) *metrics {
	with := promauto.With(reg)
	counter := func(name, help string) prometheus.Counter {
		return with.NewCounter(prometheus.CounterOpts{Name: name, Help: help})
	}
	counters := func(name, label, help string) *prometheus.CounterVec {
		return with.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, []string{label})
	}
	with.NewCounterFunc(prometheus.CounterOpts{
		Name: "egress_dns_datagrams_dropped_total", Help: "UDP queries that the kernel dropped because their queue was full.",
	}, dropped)
	m := &metrics{
		denied:      counter("egress_policy_denied_total", "Lookups that a policy or the overlay denied."),
		admitFailed: counter("egress_dns_lease_failed_total", "Answers withheld because their leases could not be installed."),
		overLimit:   counters("egress_dns_turned_away_total", "limit", "Queries and connections refused for being over a limit."),
	}
	m.answerRefused = m.overLimit.WithLabelValues("large_answers")
	queries := counters("egress_dns_queries_total", "outcome", "DNS messages from sandboxes, by how they ended.")
	replyFailed := counters("egress_dns_reply_failed_total", "stage", "DNS replies that could not be sent.")
	for o, labels := range [outcomes]struct{ outcome, stage string }{
		outcomeFailed:        {"failed", "upstream_error"},
		outcomeAnswered:      {"answered", "answer"},
		outcomeDenied:        {"denied", "deny"},
		outcomeIncidental:    {"incidental", "deny"},
		outcomeUnknownSource: {"unknown_source", "unknown_source"},
		outcomeUnsupported:   {"unsupported", "malformed"},
		outcomeMalformed:     {"malformed", "malformed"},
	} {
		m.queries[o] = queries.WithLabelValues(labels.outcome)
		m.replyFailed[o] = replyFailed.WithLabelValues(labels.stage)
	}
	return m
}
