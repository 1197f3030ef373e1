// Package events takes the decisions that the DNS server, the proxy and the kernel
// make, and passes each to its sinks: a journal for each subject, the log and the webhook.
// It also keeps each subject's flow records.
package events

import (
	"net/netip"
	"slices"
	"strings"
	"time"
	"unsafe"

	"fastlet-egress/internal/policy"
)

// Kind is where a decision was made.
type Kind string

// The kinds of event.
const (
	Lookup     Kind = "lookup"     // a DNS question
	Connection Kind = "connection" // a connection through the proxy
	Request    Kind = "request"    // an HTTP request that a rule judged or a binding matched
	Packet     Kind = "packet"     // a packet that the kernel dropped
	OpenFlow   Kind = "flow"       // an allowed flow that an audit rule would deny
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

	// WouldDeny is the audit rule that would deny what was allowed.
	WouldDeny string `json:"wouldDeny,omitempty"`

	Name policy.Name `json:"name,omitempty"`

	// These fields describe a lookup.
	Type       string       `json:"type,omitempty"`          // "A", "TXT", ...
	Addrs      []netip.Addr `json:"addresses,omitempty"`     // the answer; shared, so read-only
	MoreAddrs  int          `json:"moreAddresses,omitempty"` // how many more addresses the answer had
	Cached     bool         `json:"cached,omitempty"`        // no upstream was asked
	Records    int          `json:"-"`                       // how many records the answer has, of any type
	SearchList bool         `json:"searchList,omitempty"`    // the name lies under one of the pod's search domains
	Incidental bool         `json:"incidental,omitempty"`    // denied, but no denial: see policy.Evaluator.Incidental

	// These fields describe a connection, a flow or a packet.
	Protocol    string         `json:"protocol,omitempty"`
	Destination netip.AddrPort `json:"destination,omitzero"`

	// These fields describe a request, beside Name and Destination.
	Method   string   `json:"method,omitempty"`
	Path     string   `json:"path,omitempty"`     // as the sandbox sent it, so with no secret; Record drops the query
	Status   int      `json:"status,omitempty"`   // of the reply that the sandbox got
	Bindings []string `json:"bindings,omitempty"` // the credential bindings that matched

	// Error says what went wrong with something that was allowed.
	Error string `json:"error,omitempty"`
}

// Recorder takes events. Record never blocks.
type Recorder interface {
	Record(Event)
}

// isDenial is false for the lookups that clients make by themselves on the way to something else.
func (e *Event) isDenial() bool { return !e.Allowed && !e.Incidental }

// routine reports whether the event is of no interest to an operator who asks why something was blocked.
func (e *Event) routine() bool { return e.Error == "" && e.WouldDeny == "" && !e.isDenial() }

// Whoever owns a name or a server chooses the size of its answer or its error, and a sandbox
// the length of a path, so all are cut.
const (
	keptAddrs      = 8
	keptErrorBytes = 512
	keptPathBytes  = 256
)

// trim makes the event keep alive no more memory than extraBytes counts.
func (e *Event) trim() {
	if extra := len(e.Addrs) - keptAddrs; extra > 0 {
		e.Addrs, e.MoreAddrs = slices.Clone(e.Addrs[:keptAddrs]), extra
	}
	e.Error = shorten(e.Error, keptErrorBytes)
	if e.Kind == Connection || e.Kind == Request {
		// These texts may be parts of a whole preamble or request head.
		path, _, _ := strings.Cut(e.Path, "?")
		e.Name = policy.Name(strings.Clone(string(e.Name)))
		e.Method = strings.Clone(shorten(e.Method, policy.MaxMethodLength))
		e.Path = strings.Clone(shorten(path, keptPathBytes))
	}
}

func shorten(text string, limit int) string {
	if len(text) <= limit {
		return text
	}
	return strings.ToValidUTF8(text[:limit], "") + "..."
}

const eventBytes = int(unsafe.Sizeof(Event{}))

// extraBytes is the memory that the event's fields point to.
func (e *Event) extraBytes() int {
	size := len(e.Method) + len(e.Path)
	for _, name := range e.Bindings {
		size += int(unsafe.Sizeof(name)) + len(name)
	}
	return size + len(e.Name) + len(e.Rule) + len(e.WouldDeny) + len(e.Error) + cap(e.Addrs)*int(unsafe.Sizeof(netip.Addr{}))
}
