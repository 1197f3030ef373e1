package inspect

import (
	"encoding/json"
	"net/netip"
	"time"

	"fastlet-egress/internal/events"
	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects"
	"fastlet-egress/subjects/api"
)

// Prefix is the common path of the routes. {who} and the parameter "subject" take a UID,
// an address, a sandbox's name or "namespace/name".
//
//	GET    subjects                              SubjectList
//	GET    subjects/{who}                        SubjectDetail
//	PUT    subjects/{who}/quarantine             Quarantine
//	DELETE subjects/{who}/quarantine             Quarantine
//	GET    explain?subject&target[&protocol&method]  Explanation
//	GET    events[?subject&denied&wouldDeny&since&to&after&tail]  EventPage
//	GET    flows[?subject&since&to]              FlowPage
//	GET    find?subject                          Match
//	GET    status                                Status
//	GET    subjects/{who}/policy                 SubjectPolicy
//	PUT    subjects/{who}/policy                 PolicyChange
//	PATCH  subjects/{who}/policy                 PolicyChange, for an AmendRequest
//	GET    suggest?subject[&dialect&ports&wildcards]  Suggestion
//	POST   preview[?subject]                     Preview, for a policy
//	GET    uses[?subject&after]                  HistoryPage
//
// An error is one line of plain text: 400 for a bad parameter, 404 for no such
// subject, 409 for a name that several have, 503 while stopping, else 500.
const Prefix = "/_egress/v1/"

// SubjectList is every subject, by UID.
type SubjectList struct {
	Subjects []Subject `json:"subjects"`
}

// Subject is one sandbox, or the sidecar's pod.
type Subject struct {
	UID       string         `json:"uid"`
	Name      string         `json:"name,omitempty"`
	Namespace string         `json:"namespace,omitempty"`
	State     subjects.State `json:"state"`
	Address   netip.Addr     `json:"address"`
	Device    string         `json:"device,omitempty"`
	Revision  uint64         `json:"revision"`
	Sealed    bool           `json:"sealed"`
	Degraded  bool           `json:"degraded"` // its stored policy could not be read
	Proxied   bool           `json:"proxied"`

	LeaseCount int             `json:"leaseCount"`
	Counters   events.Counters `json:"counters"`
	Traffic    *events.Traffic `json:"traffic,omitempty"` // absent only in the reply of an older version
}

// SubjectDetail is a subject with its policy and leases.
type SubjectDetail struct {
	Subject
	Policy   json.RawMessage `json:"policy,omitempty"` // absent after a null binding
	Warnings []string        `json:"warnings,omitempty"`
	Leases   []Lease         `json:"leases"`
}

// Lease is an address that lookups have opened, or closed.
type Lease struct {
	Address     netip.Addr    `json:"address"`
	Names       []policy.Name `json:"names,omitempty"`
	Opens       Opens         `json:"opens"`
	Ports       string        `json:"ports,omitempty"` // with OpensPorts, as in "80, 8000-8010"
	Expires     time.Time     `json:"expires"`
	SecondsLeft int           `json:"secondsLeft"`
}

// Opens is what a lease does.
type Opens string

// The effects of a lease.
const (
	OpensAlways  Opens = "always"  // through allow.always, so the subject's denies do not count
	OpensAll     Opens = "all"     // every port and protocol that no rule denies
	OpensPorts   Opens = "ports"   // some TCP ports
	OpensNothing Opens = "nothing" // the address is internal
	OpensBlocked Opens = "blocked" // the address of a name in deny_out
)

// Quarantine is a subject's state after a quarantine or a release.
type Quarantine struct {
	UID   string         `json:"uid"`
	State subjects.State `json:"state"` // or Absent; after a dry run, the state that it still has
	api.Remarks
}

// Absent is the state of a UID that is not bound. A quarantine waits for it.
const Absent subjects.State = "absent"

// Protocol is the IP protocol of a flow to be explained.
type Protocol string

// The protocols. Any other is judged as ICMP is.
const (
	TCP  Protocol = "tcp"
	UDP  Protocol = "udp"
	ICMP Protocol = "icmp"
)

// Explanation is the verdict that a new flow would get, and the reasons for it.
type Explanation struct {
	Subject  string   `json:"subject,omitempty"` // empty offline
	Host     string   `json:"host"`
	Port     uint16   `json:"port,omitempty"`
	Protocol Protocol `json:"protocol"`

	// Method and Path are set if HTTP rules have judged a request.
	Method string `json:"method,omitempty"`
	Path   string `json:"path,omitempty"`

	// FullName is the name that was judged, if the pod's search list has completed Host.
	FullName policy.Name `json:"fullName,omitempty"`

	// The decision is that of the first allowed path, or else of the first.
	Decision

	// WouldDeny is the audit rule that would deny an allowed flow, if it were enforced.
	WouldDeny string `json:"wouldDeny,omitempty"`

	// Layers are those that hold for every address: the subject's and the name's.
	Layers []Layer  `json:"layers"`
	Paths  []Path   `json:"paths"`
	Notes  []string `json:"notes,omitempty"`

	// Error says why an allowed name could not be looked up. Nothing is decided then.
	Error string `json:"error,omitempty"`
}

// Decision is a verdict and the edit that would reverse it.
type Decision struct {
	Allowed bool   `json:"allowed"`
	Rule    string `json:"rule"`             // a place such as "deny.always:12" or "egress[3]", or a reason
	Change  string `json:"change,omitempty"` // what would give the opposite verdict

	// Command is an egress command that makes that edit, if one does so alone.
	Command string `json:"command,omitempty"`
}

// Path explains a group of the host's addresses that are all judged in the same way.
type Path struct {
	Addresses []netip.Addr `json:"addresses"` // empty stands for any public address that no rule names
	Decision
	Layers []Layer `json:"layers"`
}

// Layer is the result of one stage of the decision.
type Layer struct {
	Name    LayerName `json:"layer"`
	Verdict Verdict   `json:"verdict"`
	Rule    string    `json:"rule,omitempty"`
	Detail  string    `json:"detail"`
}

// LayerName names a stage.
type LayerName string

// The layers, in order.
const (
	LayerSubject LayerName = "subject"
	LayerHost    LayerName = "name"
	LayerAddress LayerName = "address"
	LayerPort    LayerName = "port"
	LayerLease   LayerName = "lease"
	LayerProxy   LayerName = "proxy"
	LayerHTTP    LayerName = "http"
)

// Verdict is the result of one layer.
type Verdict string

// The verdicts.
const (
	Allow Verdict = "allow"
	Deny  Verdict = "deny"
	None  Verdict = "none" // it leaves the decision to the others
)

// EventPage is the events that are still kept, oldest first.
type EventPage struct {
	Subject string         `json:"subject,omitempty"` // the UID, if one was asked for
	Events  []events.Event `json:"events"`
	Cursor  uint64         `json:"cursor"` // the next request's "after"

	// Missed lists the subjects that had more events than are shown; "" is unknown sources.
	Missed []string `json:"missed,omitempty"`
}

// Suggestion is the tightest policy that covers what a subject has used.
type Suggestion struct {
	Subject    string          `json:"subject"`
	Policy     json.RawMessage `json:"policy"`
	Overflowed bool            `json:"overflowed"` // it used more than could be remembered
	Notes      []string        `json:"notes,omitempty"`
}
