package events

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"fastlet-egress/internal/policy"
)

// Target is what a subject's flows are summed by.
type Target struct {
	Name     policy.Name // the host that the connection showed, or else the name that led to Addr; may be empty
	Addr     netip.Addr
	Port     uint16 // zero for a protocol without ports
	Protocol string // "tcp", "udp", "icmp", or "ip-" and a number
	Relayed  bool   // through the proxy
}

// Use returns the target as the evaluator judges it.
func (t Target) Use() policy.Use {
	return policy.Use{Name: t.Name, Flow: policy.Flow{Addr: t.Addr, TCP: t.Protocol == "tcp", Port: t.Port}, Relayed: t.Relayed}
}

func (t Target) compare(other Target) int {
	return cmp.Or(cmp.Compare(t.Name, other.Name), t.Addr.Compare(other.Addr), cmp.Compare(t.Port, other.Port), cmp.Compare(t.Protocol, other.Protocol))
}

// Traffic is a number of new flows, and the bytes that a subject has sent and received. The
// kernel counts whole IP packets, and the proxy the TCP payload between itself and the server.
type Traffic struct {
	Flows    uint64 `json:"flows"`
	Sent     uint64 `json:"sent"`
	Received uint64 `json:"received"`
}

// Plus adds two sums.
func (t Traffic) Plus(other Traffic) Traffic {
	return Traffic{t.Flows + other.Flows, t.Sent + other.Sent, t.Received + other.Received}
}

// weight ranks traffic when not all can be kept. What leaves a sandbox matters most.
func (t Traffic) weight() uint64 { return t.Sent + t.Received/16 }

// Flow is a flow record: the sum of one subject's flows to one target.
type Flow struct {
	Subject string
	Target
	Traffic
	First, Last time.Time // when the first and the last of its traffic was counted
}

// MaxPageFlows bounds the answer to a FlowQuery.
const MaxPageFlows = 16384

// FlowQuery selects flow records. The zero value selects all.
type FlowQuery struct {
	Subject string
	To      To

	// Since leaves out older traffic. A record keeps only a few periods apart, so it may
	// still hold some; its First then says from when.
	Since time.Time
}

// FlowPage is the answer to a FlowQuery.
type FlowPage struct {
	Flows []Flow // by subject, and then by target

	// Missing holds, by subject, the traffic whose records have been dropped for lack of
	// room, in the history or in the page. FlowQuery.To does not narrow it.
	Missing map[string]Traffic
}

// Flows returns the flow records that are still kept. The proxy's counts are current, and
// the kernel's as of the last pass over conntrack.
func (s *Stream) Flows(q FlowQuery) FlowPage {
	page := FlowPage{Missing: map[string]Traffic{}}
	for _, subject := range s.selectStates(q.Subject) {
		s.readMeters(subject)
		subject.mu.Lock()
		history := &subject.flows
		page.Flows = history.appendRecords(page.Flows, subject.uid, q)
		if history.evicted != (Traffic{}) && !history.lastEviction.Before(q.Since) {
			page.Missing[subject.uid] = history.evicted
		}
		subject.mu.Unlock()
	}
	if len(page.Flows) > MaxPageFlows {
		slices.SortFunc(page.Flows, func(a, b Flow) int { return cmp.Compare(b.weight(), a.weight()) })
		for _, left := range page.Flows[MaxPageFlows:] {
			page.Missing[left.Subject] = page.Missing[left.Subject].Plus(left.Traffic)
		}
		page.Flows = page.Flows[:MaxPageFlows]
	}
	slices.SortFunc(page.Flows, func(a, b Flow) int { return cmp.Or(cmp.Compare(a.Subject, b.Subject), a.compare(b.Target)) })
	return page
}

// Totals returns all the traffic of a subject that has been counted, whether or not its records are still kept.
func (s *Stream) Totals(uid string) Traffic {
	subject := s.find(uid)
	if subject == nil {
		return Traffic{}
	}
	s.readMeters(subject)
	subject.mu.Lock()
	defer subject.mu.Unlock()
	return subject.flows.total
}

// AddTraffic adds to a subject's flow record.
func (s *Stream) AddTraffic(uid string, target Target, traffic Traffic) {
	subject := s.stateOf(uid)
	subject.mu.Lock()
	defer subject.mu.Unlock()
	s.flows.add(subject, target, traffic, time.Now())
}
