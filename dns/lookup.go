package dns

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/miekg/dns"

	"fastlet-egress/internal/policy"
	"fastlet-egress/internal/resolver"
)

var (
	errOverQuota   = errors.New("too many DNS queries in flight")
	errUnsupported = errors.New("only class IN is served, and no zone transfers")
)

// outcome is how a query ended.
type outcome uint8

const (
	outcomeFailed outcome = iota // the zero value, so that an undecided lookup fails
	outcomeAnswered
	outcomeDenied
	outcomeUnknownSource
	outcomeUnsupported
	outcomeMalformed
	outcomes // the number of outcomes
)

// lookup is one query on its way from packet to reply.
type lookup struct {
	request
	source  netip.Addr
	subject policy.Subject
	verdict policy.Lookup
	cached  bool

	// quota is the quota that counts the lookup while it waits, or nil.
	quota *quota

	outcome outcome
	rcode   int
	soa     bool             // the reply carries denialSOA
	answer  *resolver.Answer // if set, the reply is this and not rcode
	err     error
}

// waits reports whether finish has to run before there is a reply.
func (l *lookup) waits() bool { return l.quota != nil }

// release takes a lookup that waited off its quota.
func (l *lookup) release() { l.quota.release(l.subject.UID) }

// begin does all that needs no waiting. It returns false if the packet gets no reply.
func (s *Server) begin(l *lookup, source netip.Addr, packet []byte, overTCP bool) bool {
	if len(packet) < headerSize || packet[2]&flagResponse != 0 {
		s.metrics.queries[outcomeMalformed].Inc()
		return false
	}
	*l = lookup{source: source}
	if !l.parseFast(packet) {
		l.rcode = l.parseGeneral(packet)
	}
	l.overTCP = overTCP
	if l.rcode != dns.RcodeSuccess {
		l.outcome = outcomeMalformed
		s.metrics.queries[outcomeMalformed].Inc()
		return true
	}
	s.judge(l)
	if !l.waits() {
		s.report(l)
	}
	return true
}

func (s *Server) judge(l *lookup) {
	l.subject, l.verdict = s.subjects.Ask(l.source, l.name, l.qtype == dns.TypeA || l.qtype == dns.TypeAAAA)
	switch {
	case !l.verdict.Allowed:
		s.deny(l)
	case l.verdict.Fault != nil:
		l.fail(l.verdict.Fault)
	case !l.supported():
		l.outcome, l.rcode, l.err = outcomeUnsupported, dns.RcodeRefused, errUnsupported
	case l.qtype == dns.TypeAAAA && !s.cfg.IPv6:
		l.outcome, l.cached = outcomeAnswered, true
	default:
		s.tryCache(l)
	}
}

func (s *Server) tryCache(l *lookup) {
	quota := s.resolving
	if l.answer = s.resolver.Cached(l.query()); l.answer != nil {
		l.cached, quota = true, s.leasing
		if s.subjects.Leased(l.subject, l.answer.Resolution) {
			l.succeed()
			return
		}
	}
	if !quota.take(l.subject.UID) {
		l.fail(errOverQuota)
		return
	}
	l.quota = quota
}

// finish waits for the upstream and for the kernel.
func (s *Server) finish(ctx context.Context, l *lookup) {
	defer s.report(l)
	if l.answer == nil {
		var err error
		if l.answer, err = s.resolver.Resolve(ctx, l.query()); err != nil {
			l.fail(err)
			return
		}
	}
	ctx, cancel := context.WithTimeout(ctx, s.cfg.AdmitTimeout)
	defer cancel()
	verdict, err := s.subjects.Admit(ctx, l.subject, l.answer.Resolution)
	if err != nil {
		s.metrics.admitFailed.Inc()
		l.fail(fmt.Errorf("leasing the answer: %w", err))
		return
	}
	l.verdict = verdict
	switch {
	case !verdict.Allowed:
		s.deny(l)
	case verdict.Fault != nil:
		l.fail(verdict.Fault)
	default:
		l.succeed()
	}
}

func (l *lookup) query() resolver.Query {
	return resolver.Query{
		Name: l.name, Type: l.qtype, DNSSECOK: l.dnssecOK, CheckingDisabled: l.checkingDisabled, Servers: l.verdict.Servers,
	}
}

func (l *lookup) succeed() {
	l.outcome = outcomeAnswered
	// An encrypted ClientHello would hide the name that the proxy judges.
	if plain := l.answer.WithoutECH(); plain != l.answer && l.subject.Rules.Proxied() {
		l.answer = plain
	}
}

func (l *lookup) fail(err error) {
	l.outcome, l.rcode, l.answer, l.err = outcomeFailed, dns.RcodeServerFailure, nil, err
}

func (s *Server) deny(l *lookup) {
	l.outcome, l.rcode, l.answer = outcomeDenied, dns.RcodeNameError, nil
	switch {
	case l.verdict.Reason == policy.ReasonInactive:
		// Without an SOA nobody caches this, and the subject may be active in a moment.
		l.outcome = outcomeUnknownSource
	case l.verdict.Refuse && !s.onSearchList(l.name):
		l.rcode = dns.RcodeRefused
	default:
		l.soa = true
	}
}

func (s *Server) onSearchList(name policy.Name) bool {
	return slices.ContainsFunc(s.cfg.SearchDomains, name.Below)
}

// appendReply packs the reply into buf, which must be empty.
func (s *Server) appendReply(buf []byte, l *lookup) []byte {
	now := s.cfg.Now()
	if l.fastPath {
		return l.packFast(buf, now)
	}
	reply, err := l.packGeneral(now)
	if err != nil {
		s.metrics.replyFailed[l.outcome].Inc()
		return l.appendHeader(buf, dns.RcodeServerFailure)
	}
	return append(buf, reply...)
}
