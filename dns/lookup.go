package dns

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"github.com/miekg/dns"

	"fastlet-egress/internal/policy"
	"fastlet-egress/internal/resolver"
)

var (
	errOverQuota   = errors.New("too many DNS queries in flight")
	errNoMemory    = errors.New("not enough memory for so large an answer")
	errUnsupported = errors.New("only class IN is served, and no zone transfers")
)

// outcome is how a query ended.
type outcome uint8

const (
	outcomeFailed outcome = iota // the zero value, so that an undecided lookup fails
	outcomeAnswered
	outcomeDenied
	outcomeIncidental // denied, but see policy.Evaluator.Incidental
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

	// answerBytes is what the lookup has taken of Server.largeAnswers.
	answerBytes int

	// followsA is set for an AAAA question where sandboxes have no IPv6. It is looked up as A,
	// and gets an empty answer only if that succeeds. Beside a failed A lookup, an empty
	// answer would tell glibc that the name has no address, which is a permanent error.
	followsA bool

	outcome   outcome
	rcode     int
	soa       bool             // the reply carries denialSOA
	answer    *resolver.Answer // if set, the reply is this and not rcode
	blockedBy string           // if set, the reply has an extended error with this text
	err       error
}

// waits reports whether finish has to run before there is a reply.
func (l *lookup) waits() bool { return l.quota != nil }

// release gives back all that a lookup has taken.
func (s *Server) release(l *lookup) {
	if l.quota != nil {
		l.quota.release(l.subject.UID)
	}
	if l.answerBytes > 0 {
		s.largeAnswers.Release(l.subject.UID, l.answerBytes)
	}
}

// begin does all that needs no waiting. It returns false if the packet gets no reply.
func (s *Server) begin(l *lookup, source netip.Addr, packet []byte, overTCP bool) bool {
	*l = lookup{source: source}
	if len(packet) < headerSize || packet[2]&flagResponse != 0 {
		s.metrics.queries[outcomeMalformed].Inc()
		return false
	}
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
	default:
		l.followsA = l.qtype == dns.TypeAAAA && !s.cfg.IPv6
		s.tryCache(l)
	}
}

func (s *Server) tryCache(l *lookup) {
	l.answer = s.resolver.Cached(l.query())
	l.cached = l.answer != nil
	if l.cached && len(l.resolution().Addrs) <= manyAddresses && s.subjects.Leased(l.subject, l.resolution()) {
		// A reply over TCP may have to wait for the client.
		if !l.overTCP || s.chargeAnswer(l) {
			s.succeed(l)
		}
		return
	}
	quota := s.resolving
	switch {
	case l.followsA:
		quota = s.following
	case l.cached:
		quota = s.leasing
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
	if l.answer == nil && !s.resolve(ctx, l) {
		return
	}
	if !s.chargeAnswer(l) {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, s.cfg.AdmitTimeout)
	defer cancel()
	if err := s.paceLeases(ctx, l); err != nil {
		l.fail(fmt.Errorf("waiting for the CPU: %w", err))
		return
	}
	if l.cached && len(l.resolution().Addrs) > manyAddresses && s.subjects.Leased(l.subject, l.resolution()) {
		s.succeed(l)
		return
	}
	verdict, err := s.subjects.Admit(ctx, l.subject, l.resolution())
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
		s.succeed(l)
	}
}

// resolve asks the upstream. If it returns false, the lookup has failed.
func (s *Server) resolve(ctx context.Context, l *lookup) bool {
	var err error
	l.answer, err = s.resolver.Resolve(resolver.WithSubject(ctx, l.subject.UID), l.query())
	if errors.Is(err, resolver.ErrBusy) {
		l.quota.countRefusal(l.subject.UID)
	}
	if err != nil {
		l.fail(err)
	}
	return err == nil
}

// unpackFactor bounds the memory that miekg/dns needs to unpack and pack a byte of a reply.
const unpackFactor = 128

// chargeAnswer pays for a large answer and its reply, which the lookup keeps
// alive even if the cache drops the answer. If it returns false, the lookup has failed.
func (s *Server) chargeAnswer(l *lookup) bool {
	size := l.answer.Size()
	if size <= smallAnswer {
		return true
	}
	reply := min(size, l.maxReply())
	if !l.fastPath {
		reply *= unpackFactor
	}
	if s.largeAnswers.Take(l.subject.UID, size+reply) != nil {
		s.metrics.answerRefused.Inc()
		l.fail(errNoMemory)
		return false
	}
	l.answerBytes = size + reply
	return true
}

func (l *lookup) query() resolver.Query {
	q := resolver.Query{Name: l.name, Type: l.qtype, DNSSECOK: l.dnssecOK, CheckingDisabled: l.checkingDisabled, Servers: l.verdict.Servers}
	if l.followsA {
		q.Type = dns.TypeA
	}
	return q
}

// resolution is what the client will learn from the answer, and so what it needs leases for.
func (l *lookup) resolution() policy.Resolution {
	if l.followsA {
		return policy.Resolution{Name: l.name}
	}
	return l.answer.Resolution
}

func (s *Server) succeed(l *lookup) {
	l.outcome = outcomeAnswered
	if l.followsA {
		s.followA(l)
		return
	}
	// An encrypted ClientHello would hide the name that the proxy judges.
	if plain := l.answer.WithoutECH(); plain != l.answer && l.subject.Rules.Proxied() {
		l.answer = plain
	}
}

// followA turns the answer to an A lookup into the reply to an AAAA question.
func (s *Server) followA(l *lookup) {
	l.verdict.Verdict = l.subject.Rules.CheckCNAMEs(l.verdict.Verdict, l.answer.Resolution.Via())
	switch {
	case !l.verdict.Allowed:
		s.deny(l)
	case !l.answer.NameError():
		l.answer = nil
	}
}

func (l *lookup) fail(err error) {
	l.outcome, l.rcode, l.answer, l.err = outcomeFailed, dns.RcodeServerFailure, nil, err
}

func (s *Server) deny(l *lookup) {
	l.outcome, l.rcode, l.answer = outcomeDenied, dns.RcodeNameError, nil
	if l.verdict.Reason == policy.ReasonInactive {
		// Without an SOA nobody caches this, and the subject may be active in a moment.
		l.outcome = outcomeUnknownSource
		return
	}
	if l.subject.Rules.Incidental(l.name, l.verdict.Verdict) {
		l.outcome = outcomeIncidental
	}
	if l.verdict.Refuse {
		l.rcode = dns.RcodeRefused
	}
	l.soa = !l.verdict.Refuse
	if l.edns {
		l.blockedBy = s.rules.of(l.verdict.Verdict).public
	}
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
