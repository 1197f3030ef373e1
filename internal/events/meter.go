package events

import (
	"net/netip"
	"sync/atomic"
	"time"

	"fastlet-egress/internal/policy"
)

// Meter counts the bytes of one connection through the proxy. Its methods are safe for
// concurrent use, and do nothing on a nil Meter. Sent and Received take no lock.
type Meter struct {
	stream         *Stream
	subject        *subjectState
	target         Target        // guarded by subject.mu
	sent, received atomic.Uint64 // since the last reading

	audited atomic.Bool // an audit rule that would deny the connection has been reported
}

// Meter counts a new allowed connection, which the caller must Close. The stream reads the
// meter every few seconds. A target without a name gets the one that led to its address.
func (s *Stream) Meter(uid string, target Target) *Meter {
	target.Protocol, target.Relayed = "tcp", true
	m := &Meter{stream: s, subject: s.stateOf(uid)}
	if s.subjects != nil {
		if target.Name == "" {
			target.Name = s.subjects.NameOf(uid, target.Addr)
		}
		m.audited.Store(s.subjects.AuditFlow(uid, target) != "") // the connection's own event reports it
	}
	m.target = target

	m.subject.mu.Lock()
	defer m.subject.mu.Unlock()
	if m.subject.meters == nil {
		m.subject.meters = map[*Meter]struct{}{}
	}
	m.subject.meters[m] = struct{}{}
	s.flows.add(m.subject, target, Traffic{Flows: 1}, time.Now())
	return m
}

// Sent counts bytes from the sandbox.
func (m *Meter) Sent(bytes int) {
	if m != nil && bytes > 0 {
		m.sent.Add(uint64(bytes))
	}
}

// Received counts bytes to the sandbox.
func (m *Meter) Received(bytes int) {
	if m != nil && bytes > 0 {
		m.received.Add(uint64(bytes))
	}
}

// Rename counts further bytes under a name that the connection has shown late. It stays one flow.
func (m *Meter) Rename(name policy.Name) {
	if m == nil {
		return
	}
	m.subject.mu.Lock()
	defer m.subject.mu.Unlock()
	now := time.Now()
	m.read(now)
	m.target.Name = name
	m.stream.flows.add(m.subject, m.target, Traffic{}, now)
}

// Close takes the last reading.
func (m *Meter) Close() {
	if m == nil {
		return
	}
	m.subject.mu.Lock()
	defer m.subject.mu.Unlock()
	delete(m.subject.meters, m)
	m.read(time.Now())
}

// read moves the meter's counts to the flow record, and reports whether there were any. It needs subject.mu.
func (m *Meter) read(now time.Time) bool {
	traffic := Traffic{Sent: m.sent.Swap(0), Received: m.received.Swap(0)}
	if traffic == (Traffic{}) {
		return false
	}
	m.stream.flows.add(m.subject, m.target, traffic, now)
	return true
}

// readMeters brings a subject's flow records up to date with its open connections, and
// holds those in use against the audit rules, which may be newer than they are.
func (s *Stream) readMeters(subject *subjectState) {
	inUse, now := map[*Meter]Target{}, time.Now()
	subject.mu.Lock()
	for m := range subject.meters {
		if m.read(now) && !m.audited.Load() {
			inUse[m] = m.target
		}
	}
	subject.mu.Unlock()
	for m, target := range inUse {
		m.audited.Store(s.AuditFlow(subject.uid, target))
	}
}

// AuditFlow records an event, and returns true, if an audit rule would deny a subject's flow.
func (s *Stream) AuditFlow(uid string, target Target) bool {
	if s.subjects == nil {
		return false
	}
	rule := s.subjects.AuditFlow(uid, target)
	if rule != "" {
		s.Record(Event{
			Time: time.Now(), Kind: OpenFlow, Subject: uid, Source: s.sourceOf(s.stateOf(uid)), Allowed: true, Rule: rule, WouldDeny: rule,
			Name: target.Name, Protocol: target.Protocol, Destination: netip.AddrPortFrom(target.Addr, target.Port),
		})
	}
	return rule != ""
}
