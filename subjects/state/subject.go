package state

import (
	"fastlet-egress/internal/credentials"
	"fastlet-egress/subjects/leases"
)

// PodUID is the one subject of a sidecar. Its address is 0.0.0.0, which stands
// for all of the pod's addresses.
const PodUID = "pod"

// MaxSubjects is a full /20 of slots.
const MaxSubjects = 4096

// MAC is an Ethernet address. The zero value means that it is not known.
type MAC [6]byte

// Registration is the part of a subject that requests change. It stays as it is
// for as long as a request holds the subject's key lock.
type Registration struct {
	UID string
	Record

	PeerMAC     MAC // of the sandbox's end of the veth
	Quarantined bool
	Vault       Vault

	// AwaitsReplay is set from adoption until the Fastlet confirms the subject.
	AwaitsReplay bool
}

// Vault is what is known of a subject's credential vault.
type Vault struct {
	Current *credentials.Vault // nil if there is none
	Sealed  bool               // from the export for a pause until the import that resumes the sandbox
	Fault   VaultFault
}

// VaultFault says why a stored vault is not in force.
type VaultFault uint8

// The faults.
const (
	NoVaultFault VaultFault = iota

	// VaultDegraded means that the record was corrupt or was refused. The next write replaces it.
	VaultDegraded

	// VaultUnreadable means that the disk failed or the format is a later one. The record is left as it is.
	VaultUnreadable
)

// Active reports whether the subject's policy is to be in force.
func (r *Registration) Active() bool { return r.Ready && r.Policy != nil && !r.Quarantined }

// Subject is a registration and what enforcing it has added. The additions are
// zero unless the subject is active.
type Subject struct {
	Registration

	Activation uint64 // see policy.Subject
	Generation uint16 // what the subject's admitted flows carry in their conntrack mark
	Zone       uint16 // the conntrack zone of its flows; see nft.Zone
	Book       *leases.Book
}

// Active is false for nil, which is an absent subject.
func (s *Subject) Active() bool { return s != nil && s.Registration.Active() }
