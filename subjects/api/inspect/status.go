package inspect

import (
	"net/http"
	"time"

	"fastlet-egress/internal/budget"
	"fastlet-egress/subjects"
)

// Status says what a daemon runs and enforces, and whether it is well.
type Status struct {
	Version string    `json:"version"`
	Profile string    `json:"profile"`
	Mode    string    `json:"mode"`
	Started time.Time `json:"started"`

	RulesRevision
	ReloadError string `json:"reloadError,omitempty"` // why the published rules are not in force

	Subjects       SubjectCounts   `json:"subjects"`
	KernelFeatures map[string]bool `json:"kernelFeatures"` // false if missing or disabled
	Memory         Memory          `json:"memory"`
	CA             *CA             `json:"ca,omitempty"` // absent without a CA

	// A daemon is well if it has no problems. Warnings call for no action yet.
	Problems []string `json:"problems"`
	Warnings []string `json:"warnings,omitempty"`
}

// RulesRevision identifies the operator's rules that are in force.
type RulesRevision struct {
	Digest        string `json:"digest"`                // of the keys that are enforced
	ConfigsDigest string `json:"configsDigest"`         // of the tenant configs
	AuditDigest   string `json:"auditDigest,omitempty"` // of the audit keys, if there are any
	FlowLog       bool   `json:"flowLog"`
}

// SubjectCounts is the number of subjects, and of those in each state.
type SubjectCounts struct {
	Total       int `json:"total"`
	Active      int `json:"active"`
	Denying     int `json:"denying"`
	Quarantined int `json:"quarantined"`
}

// Memory is the memory budget, and what is used of it.
type Memory struct {
	Limit  budget.Bytes                 `json:"limit"`
	Usage  budget.Bytes                 `json:"usage,omitempty"` // the cgroup's working set, if it can be read
	Budget map[budget.Use]MemoryAccount `json:"budget"`
}

// MemoryAccount is what one use holds, and how much more it could take.
type MemoryAccount struct {
	Held budget.Bytes `json:"held"`
	Left budget.Bytes `json:"left"`
}

// CA is the certificate authority for decrypted connections.
type CA struct {
	Fingerprint string    `json:"fingerprint"`
	Expires     time.Time `json:"expires"`
}

func (p Parts) status(*http.Request) (Status, error) {
	status := p.Status()
	for _, d := range p.Registry.Describe() {
		status.Subjects.Total++
		switch d.State {
		case subjects.Active:
			status.Subjects.Active++
		case subjects.Denying:
			status.Subjects.Denying++
		case subjects.Quarantined:
			status.Subjects.Quarantined++
		}
	}
	return status, nil
}
