package store

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"fastlet-egress/internal/policy"
)

// The versions of a record: OpenSandbox's outer part, and ours inside it.
const (
	portableVersion = 1
	stateVersion    = 1
)

// Fence identifies one incarnation of a sandbox. Fences are only ever compared for equality.
type Fence struct {
	Incarnation string `json:"incarnation"`
	Attachment  string `json:"attachmentId"`
}

// Network is a sandbox's slot.
type Network struct {
	Addr    netip.Addr   `json:"ip"`
	Gateway netip.Addr   `json:"gateway,omitzero"`
	Net     netip.Prefix `json:"privateCidr,omitzero"`
	Port    string       `json:"hostVeth"`
}

// Device tells one network device from a later one of the same name.
// The zero value is none.
type Device struct {
	Index int    `json:"index"`
	MAC   string `json:"mac"`
}

// Portable is the part of a record that travels in snapshots. Its format is
// OpenSandbox's, so either egress can resume what the other paused.
type Portable struct {
	Fence
	Revision uint64
	Policy   *policy.Policy
}

// State is what we need on top to adopt a subject after a restart. It is zero in
// a record that was imported, or written by OpenSandbox's egress.
type State struct {
	Name      string  `json:"name,omitempty"`
	Namespace string  `json:"namespace,omitempty"`
	Network   Network `json:"network,omitzero"`
	Device    Device  `json:"device,omitzero"`

	// Input is the digest of the last binding input, to tell a replay from a change.
	Input string `json:"input,omitempty"`

	Ready    bool `json:"ready,omitempty"`    // its data plane is
	Sealed   bool `json:"sealed,omitempty"`   // exported for a pause
	Degraded bool `json:"degraded,omitempty"` // the policy stands in for one that could not be read

	// DropEstablished says that this revision was to end the flows it forbids,
	// in case we die before the kernel has it.
	DropEstablished bool `json:"dropEstablished,omitempty"`
}

// Record is all that is stored about a subject, apart from its leases.
type Record struct {
	Portable
	State
}

type recordFile struct {
	Version int `json:"v"`
	Fence
	Revision uint64          `json:"revision"`
	Policy   json.RawMessage `json:"policy"`
	State    *stateFile      `json:"fastletEgress,omitempty"`
}

type stateFile struct {
	Version int `json:"v"`
	State
}

func encodeRecord(p Portable, state *State) ([]byte, error) {
	file := recordFile{Version: portableVersion, Fence: p.Fence, Revision: p.Revision, Policy: json.RawMessage(p.Policy.String())}
	if state != nil {
		file.State = &stateFile{stateVersion, *state}
	}
	return json.Marshal(file)
}

// ErrUnreadable marks a record that is there but cannot be understood.
var ErrUnreadable = errors.New("unreadable record")

func decodeRecord(data []byte) (record Record, err error) {
	defer func() {
		if err != nil {
			record, err = Record{}, fmt.Errorf("%w: %w", ErrUnreadable, err)
		}
	}()
	var file recordFile
	if err := json.Unmarshal(data, &file); err != nil {
		return record, err
	}
	switch {
	case file.Version != portableVersion:
		return record, fmt.Errorf("v: format %d is not known to this release", file.Version)
	case file.State != nil && file.State.Version != stateVersion:
		return record, fmt.Errorf("fastletEgress.v: format %d is not known to this release", file.State.Version)
	case file.Revision == 0 || file.Revision > maxRevision:
		return record, fmt.Errorf("revision: want 1 to %d", maxRevision)
	case len(file.Policy) == 0 || file.Policy[0] != '{':
		return record, errors.New("policy: want an object")
	}
	record.Fence, record.Revision = file.Fence, file.Revision
	if file.State != nil {
		record.State = file.State.State
	}
	if record.Policy, err = policy.Parse(file.Policy); err != nil {
		return record, fmt.Errorf("policy: %w", err)
	}
	if record.Policy.Dialect() == policy.ConfigRef {
		return record, errors.New("policy: a record holds a policy, not the name of one")
	}
	return record, nil
}

// maxRevision is the largest integer that every JSON reader keeps exactly.
const maxRevision uint64 = 1 << 53

// Check reports the first field that a slot cannot do without, or that is not as it must be.
func (n Network) Check() error {
	const longestDeviceName = 15
	switch {
	case !n.Addr.IsValid():
		return errors.New("ip: required")
	case !n.Addr.Is4() || n.Addr.IsUnspecified() || n.Addr.IsLoopback() || n.Addr.IsMulticast():
		return fmt.Errorf("ip: %s is not a unicast IPv4 address", n.Addr)
	case n.Gateway.IsValid() && (!n.Gateway.Is4() || n.Gateway == n.Addr):
		return fmt.Errorf("gateway: %s is not an IPv4 address other than ip", n.Gateway)
	case n.Net.IsValid() && (!n.Net.Addr().Is4() || n.Net.Bits() < 8):
		return fmt.Errorf("privateCidr: %s is not an IPv4 range of /8 or smaller", n.Net)
	case n.Port == "":
		return errors.New("hostVeth: required")
	case len(n.Port) > longestDeviceName || strings.ContainsFunc(n.Port, func(r rune) bool { return r <= ' ' || r > '~' || strings.ContainsRune(`/:"\*`, r) }):
		return fmt.Errorf("hostVeth: %s is not a device name", policy.Quote(n.Port))
	}
	return nil
}
