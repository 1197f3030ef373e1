package model

import (
	"math"
	"net/netip"
	"slices"
	"time"

	"fastlet-egress/verify/lab"
)

// seedTime is how long the addresses of deny_out names are closed unasked.
const seedTime = 30 * time.Second

// subject is what the reference knows of one slot, or of the sidecar's pod.
type subject struct {
	run  *run
	host *lab.Host
	box  *lab.Sandbox // nil in a sidecar
	uid  string

	bound, ready bool
	input        *string // the last binding's
	policy       *subjectPolicy

	sure, maybe book

	blocked      []string  // deny_out names whose addresses were seen to be closed
	blockedSince time.Time // no address was closed before this

	flows []*openFlow
}

// openFlow is a probe that passed and was kept open.
type openFlow struct {
	*probe
	openedAt int
	relay    bool
	read     bool // the proxy may be reading its requests
	was      verdict
	ended    bool
}

func (s *subject) active() bool {
	return s.bound && s.ready && s.policy != nil && !s.run.quarantined[s.uid]
}

func (s *subject) reference() reference { return reference{s.run.pod, s.run.overlay, s.policy} }

// mayRead reports whether the proxy may read a flow's requests, because of HTTP rules.
func (s *subject) mayRead(f flow) bool { return f.web() && f.name != "" && s.policy.hasHTTPRules() }

func (s *subject) addressesOf(names []string) (addrs []netip.Addr) {
	for _, name := range names {
		for _, ipv6 := range []bool{false, true} {
			if _, found := s.run.pod.zone.resolve(name, ipv6); !ipv6 || s.run.pod.sidecar {
				addrs = append(addrs, found...)
			}
		}
	}
	return addrs
}

// leases returns the least and the most that a flow can count on.
func (s *subject) leases(f flow, sureAfter, maybeAfter int) (least, most lease) {
	r := s.reference()
	least, most = s.sure.lease(r, f, sureAfter), s.maybe.lease(r, f, maybeAfter)
	least.blocked = slices.Contains(s.addressesOf(r.blockedNames()), f.to.Addr())
	most.blocked = slices.Contains(s.addressesOf(s.blocked), f.to.Addr()) && time.Since(s.blockedSince) < seedTime
	return least, most
}

// expect judges a new flow, unless the manual leaves its fate open.
func (s *subject) expect(f flow) (v verdict, certain bool) {
	if !s.active() {
		return verdict{outcome: lab.Dropped, by: "4"}, true
	}
	least, most := s.leases(f, math.MaxInt, math.MaxInt)
	v = s.reference().newFlow(f, least)
	return v, v.agrees(s.reference().newFlow(f, most))
}

// expectOpen says whether an open flow still carries data.
func (s *subject) expectOpen(f *openFlow) (v verdict, certain bool) {
	switch {
	case !f.tcp && (f.ended || s.policy.dialect == allowOut):
		f.openedAt = s.run.step // its next datagram is judged as a new flow
		return s.expect(f.flow)
	case f.ended:
		return verdict{outcome: lab.Dropped, by: "ended"}, true
	}
	return verdict{outcome: lab.Passes, by: "continues", peers: []netip.Addr{f.peer}}, true
}

// close is removal, rebind, takeover, a null binding or quarantine.
func (s *subject) close() {
	s.sure, s.maybe, s.blocked = nil, nil, nil
	for _, f := range s.flows {
		f.ended = true
	}
}

func (s *subject) replacePolicy(next *subjectPolicy, dropEstablished bool) {
	wasActive, previous := s.active(), s.policy
	if s.policy = next; wasActive {
		s.change(dropEstablished || previous.dialect == allowOut || next.hasHTTPRules(), false)
	}
}

// change follows a new policy or a reload.
func (s *subject) change(dropEstablished, dropLeases bool) {
	r := s.reference()
	dropEstablished = dropEstablished || r.overlay.dropEstablished || r.policy.dialect == allowOut
	s.sure = s.sure.changed(r, dropLeases && !dropEstablished, s.run.step)
	s.maybe = s.maybe.changed(r, dropLeases && !dropEstablished, s.run.step)
	s.blocked = slices.DeleteFunc(s.blocked, func(name string) bool { return !slices.Contains(r.blockedNames(), name) })
	// A connection whose requests are read meets every change, and an unread one is reset when its host gains
	// a rule. So a request that an HTTP rule forbids must fail on either. What else happens to them is left open.
	s.forgetFlows(func(f *openFlow) bool {
		if f.ended || !f.relay || !f.read && !s.mayRead(f.flow) {
			return false
		}
		name := r.name(f.name)
		f.ended = name.hasHTTPRules() && !slices.Contains(name.methods, "GET")
		return !f.ended
	})
	if !dropEstablished {
		return
	}
	s.forgetFlows(func(f *openFlow) bool {
		if f.ended {
			return false
		}
		least, most := s.leases(f.flow, f.openedAt, 0)
		goesOn, certain := r.judgeAgain(f, least)
		mayGoOn, certainToo := r.judgeAgain(f, most)
		f.ended = !goesOn
		return !certain || !certainToo || goesOn != mayGoOn
	})
}

func (r reference) judgeAgain(f *openFlow, held lease) (goesOn, certain bool) {
	if !f.relay {
		return r.table(f.flow, held).passes(), true
	}
	v := r.connection(f.flow, held)
	goesOn = v.passes() && slices.Contains(v.peers, f.peer)
	// The manual does not say what becomes of a relay whose far end would now be chosen another way.
	return goesOn, v.steered == f.was.steered || !v.steered && (goesOn || !v.passes())
}

func (s *subject) forgetFlows(which func(*openFlow) bool) {
	s.flows = slices.DeleteFunc(s.flows, func(f *openFlow) bool {
		forget := which(f)
		if forget {
			f.Close()
		}
		return forget
	})
}

// killed follows the death of the daemon. stored says that the book had been written.
func (s *subject) killed(stored bool) {
	for _, f := range s.flows {
		f.ended = f.ended || f.relay
	}
	if s.blocked = nil; !s.active() {
		return
	}
	if s.maybe = s.maybe.outdated(s.reference()); stored {
		s.sure = slices.DeleteFunc(s.sure, func(c claim) bool { return !c.live() })
	} else {
		s.sure = s.sure.forgotten()
	}
}
