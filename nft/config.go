package nft

import (
	"net/netip"
	"time"

	"fastlet-egress/internal/policy"
)

// Scope is the traffic that the table polices.
type Scope uint8

// The scopes.
const (
	ScopePod     Scope = iota // everything that is forwarded
	ScopeNode                 // only traffic from or to the slot interface
	ScopeSidecar              // the namespace's own traffic, as one subject
)

// Config is what stays the same for the life of a table.
type Config struct {
	Scope Scope

	// SlotInterface is where sandboxes' packets arrive. A final * makes it a prefix.
	SlotInterface string

	// PodInterfaces are the pod's own devices, which lead to no sandbox, beside
	// those that carry a default route. A final * makes a name a prefix.
	PodInterfaces []string

	// Without lists the optional features that the ruleset must not use.
	Without []Feature

	DNSPort, ProxyPort uint16
	PodPorts           policy.Ports // the pod's own ports that active subjects may reach

	// These two apply to a sidecar only.
	NamesOnly       bool         // redirect DNS, and filter nothing
	ExemptResolvers []netip.Addr // the workload may query these directly

	ExtraPorts policy.Ports // redirected for an intercepted subject, beside 80 and 443
	ChainPort  uint16       // of the chained proxy; zero if there is none

	BlockDoH   bool
	DoHServers policy.List

	// MaxFlows is a subject's quota of conntrack entries. Its DNS queries have a
	// separate quota of twice that, because each leaves an entry for half a minute.
	MaxFlows uint32

	// SampleRate limits the dropped packets reported to a Sampler, for each subject.
	// The zero value reports none.
	SampleRate Rate
}

// Rate is Count events in each Period, which is a second, a minute, an hour or a day.
type Rate struct {
	Count  uint64
	Period time.Duration
}

// Generation is the number that a subject's chain writes into the conntrack mark
// of each flow that it admits. A flow that carries its subject's current
// generation is accepted without being judged again. Zero means not admitted.
type Generation uint16

// Subject is one sandbox as the kernel knows it.
type Subject struct {
	UID     string
	Addr    netip.Addr
	Gateway netip.Addr // may be unset
	Device  string     // the pod's end of its veth
	MAC     MAC        // of the sandbox's end of the veth; zero if unknown

	Policy      *policy.Policy // nil while the subject is denying
	Proxied     bool           // all of its TCP goes to the proxy
	Intercepted bool           // its TCP on the intercepted ports does, once its chain has admitted the flow
	Generation  Generation
	Zone        Zone // must be zero in a sidecar, and without FeatureZones

	// Fingerprint is stored in the table, where it tells the next process which
	// fence, policy and overlay were in force.
	Fingerprint string

	oldPortBlocks policy.PortBlock // see keepPortRules
}

// MAC is an Ethernet address.
type MAC [6]byte

// Topology is the network around the subjects: where sandboxes live, bound or not.
type Topology struct {
	Nets        []netip.Prefix // the slots' address ranges, which must not overlap
	BridgePorts []string       // the devices attached to the slot bridge

	// Trusted is where a sidecar's own sockets may go whatever the overlay says.
	Trusted []netip.AddrPort

	Routing policy.Routing
}

// LeaseElement is a timed element in a kernel lease set, for the subject at Source.
type LeaseElement struct {
	Source netip.Addr
	policy.LeaseKey
	Until time.Time

	// Held says that the kernel may have the element already.
	Held bool
}

// Change is one caller's part of a transaction.
type Change struct {
	// Overlay replaces the operator's rules. Its sets must have been filled, and
	// every active subject must be in Put.
	Overlay *StagedOverlay

	Topology *Topology
	Remove   []string // UIDs
	Put      []Subject

	DropLeases    bool // removes every lease element, before Grant is applied
	Grant, Revoke []LeaseElement
}

// Empty reports whether the change leaves the kernel as it is.
func (c Change) Empty() bool {
	return c.Overlay == nil && c.Topology == nil && !c.DropLeases &&
		len(c.Remove)+len(c.Put)+len(c.Grant)+len(c.Revoke) == 0
}
