package store

import (
	"encoding/json"
	"errors"
	"fmt"

	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects/state"
)

// The versions of a record: OpenSandbox's outer part, and ours inside it.
const (
	portableVersion = 1
	localVersion    = 1
)

type recordFile struct {
	Version int `json:"v"`
	state.Fence
	Revision uint64          `json:"revision"`
	Policy   json.RawMessage `json:"policy"`
	Local    *localFile      `json:"fastletEgress,omitempty"`
}

type localFile struct {
	Version int `json:"v"`
	state.Local
}

func encodeRecord(p state.Portable, local *state.Local) ([]byte, error) {
	file := recordFile{Version: portableVersion, Fence: p.Fence, Revision: p.Revision, Policy: json.RawMessage(p.Policy.String())}
	if local != nil {
		file.Local = &localFile{localVersion, *local}
	}
	return json.Marshal(file)
}

// ErrUnreadable marks a record that is there but cannot be understood.
var ErrUnreadable = errors.New("unreadable record")

func decodeRecord(data []byte) (record state.Record, err error) {
	defer func() {
		if err != nil {
			record, err = state.Record{}, fmt.Errorf("%w: %w", ErrUnreadable, err)
		}
	}()
	var file recordFile
	if err := json.Unmarshal(data, &file); err != nil {
		return record, err
	}
	switch {
	case file.Version != portableVersion:
		return record, fmt.Errorf("v: format %d is not known to this release", file.Version)
	case file.Local != nil && file.Local.Version != localVersion:
		return record, fmt.Errorf("fastletEgress.v: format %d is not known to this release", file.Local.Version)
	case file.Revision == 0 || file.Revision > maxRevision:
		return record, fmt.Errorf("revision: want 1 to %d", maxRevision)
	case len(file.Policy) == 0 || file.Policy[0] != '{':
		return record, errors.New("policy: want an object")
	}
	record.Fence, record.Revision = file.Fence, file.Revision
	if file.Local != nil {
		record.Local = file.Local.Local
	}
	if record.Policy, err = policy.ParseLenient(file.Policy); err != nil {
		return record, fmt.Errorf("policy: %w", err)
	}
	if record.Policy.Dialect() == policy.ConfigRef {
		return record, errors.New("policy: a record holds a policy, not the name of one")
	}
	return record, nil
}

// maxRevision is the largest integer that every JSON reader keeps exactly.
const maxRevision uint64 = 1 << 53
