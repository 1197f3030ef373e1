package vault

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"

	"fastlet-egress/internal/credentials"
	"fastlet-egress/subjects/state"
)

const (
	recordVersion = 1

	// MaxRecordBytes is OpenSandbox's limit: the largest document, and room for the fields around it.
	MaxRecordBytes = credentials.MaxDocumentBytes + 4<<10

	// maxRevision is the largest integer that every JSON reader keeps exactly.
	maxRevision = 1 << 53
)

// The ways in which a record cannot be used. No error quotes the file, which holds secrets.
var (
	ErrCorrupt        = errors.New("the vault's record is corrupt")
	ErrUnknownVersion = errors.New("the vault's record has a format that this release does not know")
	ErrTooLarge       = fmt.Errorf("with its defaults filled in, the vault would have more than %d bytes", MaxRecordBytes)
)

// Record is a vault as it is stored, and as it travels in a snapshot.
type Record struct {
	state.Fence
	Revision int64
	Document credentials.Document
}

// RecordOf returns the record of a vault under a fence.
func RecordOf(v *credentials.Vault, fence state.Fence) Record {
	return Record{fence, v.Revision(), v.Document()}
}

type recordFile[Document any] struct {
	Version int `json:"v"`
	state.Fence
	Revision int64    `json:"revision"`
	Vault    Document `json:"vault"`
}

// Encode returns the file's bytes, secrets included.
func (r Record) Encode() ([]byte, error) {
	var data bytes.Buffer
	encoder := json.NewEncoder(&data)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(recordFile[credentials.Revealed]{recordVersion, r.Fence, r.Revision, r.Document.Reveal()}); err != nil {
		return nil, err
	}
	if data.Len() > MaxRecordBytes {
		return nil, ErrTooLarge
	}
	return data.Bytes(), nil
}

// Decode reads a file's bytes. Its errors are or wrap ErrCorrupt and ErrUnknownVersion.
func Decode(data []byte) (Record, error) {
	var head struct {
		Version int `json:"v"`
	}
	if json.Unmarshal(data, &head) != nil || head.Version < recordVersion {
		return Record{}, fmt.Errorf("%w: it is no JSON object with a version", ErrCorrupt)
	}
	if head.Version > recordVersion {
		return Record{}, fmt.Errorf("%w: %d", ErrUnknownVersion, head.Version)
	}
	var file recordFile[json.RawMessage]
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.DisallowUnknownFields()
	switch {
	case decoder.Decode(&file) != nil:
		return Record{}, fmt.Errorf("%w: a field is unknown, or has the wrong type", ErrCorrupt)
	case file.Revision < 1 || file.Revision > maxRevision:
		return Record{}, fmt.Errorf("%w: revision: want 1 to %d", ErrCorrupt, int64(maxRevision))
	}
	document, err := credentials.ParseDocument(file.Vault)
	if err != nil {
		return Record{}, fmt.Errorf("%w: vault: %w", ErrCorrupt, err)
	}
	return Record{file.Fence, file.Revision, document}, nil
}
