package state

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"fastlet-egress/internal/policy"
)

// Fence identifies one incarnation of a sandbox. Fences are only ever compared for equality.
type Fence struct {
	Incarnation string `json:"incarnation"`
	Attachment  string `json:"attachmentId"`
}

// Network is a sandbox's slot.
type Network struct {
	Addr     netip.Addr   `json:"ip"`
	Gateway  netip.Addr   `json:"gateway,omitzero"`
	Net      netip.Prefix `json:"privateCidr,omitzero"`
	HostVeth string       `json:"hostVeth"` // the pod's end of the sandbox's veth
}

// Check reports the first field that is missing or invalid.
func (n Network) Check() error {
	const longestDeviceName = 15
	notInADeviceName := func(r rune) bool { return r <= ' ' || r > '~' || strings.ContainsRune(`/:"\*`, r) }
	switch {
	case !n.Addr.IsValid():
		return errors.New("ip: required")
	case !n.Addr.Is4() || n.Addr.IsUnspecified() || n.Addr.IsLoopback() || n.Addr.IsMulticast():
		return fmt.Errorf("ip: %s is not a unicast IPv4 address", n.Addr)
	case n.Gateway.IsValid() && (!n.Gateway.Is4() || n.Gateway == n.Addr):
		return fmt.Errorf("gateway: %s is not an IPv4 address other than ip", n.Gateway)
	case n.Net.IsValid() && (!n.Net.Addr().Is4() || n.Net.Bits() < 8):
		return fmt.Errorf("privateCidr: %s is not an IPv4 range of /8 or smaller", n.Net)
	case n.HostVeth == "":
		return errors.New("hostVeth: required")
	case len(n.HostVeth) > longestDeviceName || strings.ContainsFunc(n.HostVeth, notInADeviceName):
		return fmt.Errorf("hostVeth: %s is not a device name", policy.Quote(n.HostVeth))
	}
	return nil
}

// SlotNet is the range of slots that this one belongs to, or else its address alone.
func (n Network) SlotNet() netip.Prefix {
	if n.Net.Contains(n.Addr) {
		return n.Net.Masked()
	}
	return netip.PrefixFrom(n.Addr, n.Addr.BitLen())
}

// Device tells one network device from a later one of the same name.
// The zero value means that there is no device.
type Device struct {
	Index int    `json:"index"`
	MAC   string `json:"mac"`
}

// Record is all that is stored about a subject, apart from its leases.
type Record struct {
	Portable
	Local
}

// Portable is the part of a record that travels in snapshots. Its format is
// OpenSandbox's, so either egress can resume a sandbox that the other paused.
type Portable struct {
	Fence
	Revision uint64
	Policy   *policy.Policy // nil after a binding with a null input
}

// Local is the part of a record that this pod needs to adopt the subject after a
// restart. It is zero in a record that was imported, or written by OpenSandbox's egress.
type Local struct {
	Name      string  `json:"name,omitempty"`
	Namespace string  `json:"namespace,omitempty"`
	Network   Network `json:"network,omitzero"`
	Device    Device  `json:"device,omitzero"`

	// Input is the digest of the last binding's input, to tell a replay from a change.
	Input string `json:"input,omitempty"`

	// Ready is set once the Fastlet has sent sandbox.data-plane-ready.
	Ready bool `json:"ready,omitempty"`

	// Sealed is set between the export for a pause and the import that resumes the sandbox.
	Sealed bool `json:"sealed,omitempty"`

	// Degraded says that the policy is default deny because the real one could not be read.
	Degraded bool `json:"degraded,omitempty"`

	// DropEstablished says that this revision is to end the flows that it forbids.
	// It is stored in case the process dies before the kernel has the revision.
	DropEstablished bool `json:"dropEstablished,omitempty"`
}

// Revise gives the record a new policy under the next revision number.
func (r *Record) Revise(p *policy.Policy, dropEstablished bool) {
	r.Policy, r.Revision = p, r.Revision+1
	r.Degraded, r.DropEstablished = false, dropEstablished
}
