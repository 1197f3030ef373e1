// Package events takes the decisions that the DNS server, the proxy and the kernel
// make, and passes each to its sinks: a journal for each subject, the log and the webhook.
package events

import (
	"net/netip"
	"time"

	"fastlet-egress/internal/policy"
)

// Kind is where a decision was made.
type Kind string

// The kinds of event.
const (
	Lookup     Kind = "lookup"     // a DNS question
	Connection Kind = "connection" // a connection through the proxy
	Packet     Kind = "packet"     // a packet that the kernel dropped
)

// PodSubject is the UID of the sidecar's one subject.
const PodSubject = "pod"

// Event is one decision.
type Event struct {
	// Sequence orders the events. Stream.Record sets it.
	Sequence uint64 `json:"sequence"`

	Time    time.Time  `json:"time"`
	Kind    Kind       `json:"kind"`
	Subject string     `json:"subject,omitempty"` // the UID; empty for an unknown source
	Source  netip.Addr `json:"source,omitzero"`
	Allowed bool       `json:"allowed"`
	Rule    string     `json:"rule"` // what decided, as policy.Verdict.Rule writes it

	Name policy.Name `json:"name,omitempty"`

	// These fields describe a lookup.
	Type       string       `json:"type,omitempty"`          // "A", "TXT", ...
	Addrs      []netip.Addr `json:"addresses,omitempty"`     // the answer; shared, so read-only
	MoreAddrs  int          `json:"moreAddresses,omitempty"` // how many more addresses the answer had
	Cached     bool         `json:"cached,omitempty"`        // no upstream was asked
	Records    int          `json:"-"`                       // how many records the answer has, of any type
	SearchList bool         `json:"searchList,omitempty"`    // the name lies under one of the pod's search domains

	// These fields describe a connection or a packet.
	Protocol    string         `json:"protocol,omitempty"`
	Destination netip.AddrPort `json:"destination,omitzero"`

	// Error says what went wrong with something that was allowed.
	Error string `json:"error,omitempty"`
}

// Recorder takes events. Record never blocks.
type Recorder interface {
	Record(Event)
}

// routine reports whether the event is of no interest to an operator who asks why something
// was blocked. That includes denied names under a search domain, which a client's resolver
// tries before the name itself.
func (e *Event) routine() bool { return e.Error == "" && (e.Allowed || e.SearchList) }
