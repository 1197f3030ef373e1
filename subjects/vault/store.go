// Package vault stores subjects' vaults and their seals, in the format of
// OpenSandbox's egress, so that either egress can resume what the other paused.
// Package credentials says what a vault holds and does. docs/state.md describes the files.
package vault

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"sync"
	"time"

	"fastlet-egress/subjects/state"
	"fastlet-egress/subjects/store"
)

const (
	recordSuffix = ".json"
	sealSuffix   = ".json.sealed"
	sealVersion  = 1
)

// Store is safe for concurrent use, but calls for one UID must not overlap.
// A UID must be a valid file name.
type Store struct {
	files     store.Files
	undeleted sync.Map // the UIDs whose files count as gone, though the disk refused to delete them
}

// NewStore returns a store that keeps vaults in files.
func NewStore(files store.Files) *Store { return &Store{files: files} }

// Load returns a record, fs.ErrNotExist, ErrCorrupt, ErrUnknownVersion or a failure of the disk.
func (s *Store) Load(uid string) (Record, error) {
	if s.AwaitsDeletion(uid) {
		return Record{}, fs.ErrNotExist
	}
	data, err := s.files.Read(uid + recordSuffix)
	if err != nil {
		return Record{}, err
	}
	return Decode(data)
}

// Save replaces a record.
func (s *Store) Save(uid string, record Record) error {
	data, err := record.Encode()
	if err == nil {
		err = s.write(uid, recordSuffix, data)
	}
	return err
}

func (s *Store) write(uid, suffix string, data []byte) error {
	if s.AwaitsDeletion(uid) { // or the write would bring the other file back
		if err := s.Forget(uid); err != nil {
			return err
		}
	}
	if err := s.files.Write(uid+suffix, data, store.ProcessCrash); err != nil {
		return fmt.Errorf("storing the vault: %w", err)
	}
	return nil
}

// Delete removes a record, and leaves the seal. If it fails, the record stays.
func (s *Store) Delete(uid string) error { return s.files.Remove(uid + recordSuffix) }

// Forget removes a record and its seal. Even if it fails, neither is found any more.
func (s *Store) Forget(uid string) error {
	if err := errors.Join(s.Delete(uid), s.Unseal(uid)); err != nil {
		s.undeleted.Store(uid, true)
		return fmt.Errorf("deleting the vault: %w", err)
	}
	s.undeleted.Delete(uid)
	return nil
}

// AwaitsDeletion reports whether Forget has failed, and should be called again.
func (s *Store) AwaitsDeletion(uid string) bool {
	_, undeleted := s.undeleted.Load(uid)
	return undeleted
}

type sealFile struct {
	Version int `json:"v"`
	state.Fence
}

// Seal notes that one incarnation's vault has been exported for a pause.
func (s *Store) Seal(uid string, fence state.Fence) error {
	data, err := json.Marshal(sealFile{sealVersion, fence})
	if err != nil {
		return err
	}
	return s.write(uid, sealSuffix, append(data, '\n'))
}

// Unseal removes the seal, if there is one.
func (s *Store) Unseal(uid string) error { return s.files.Remove(uid + sealSuffix) }

// Sealed reports whether an incarnation's vault is sealed. A seal that names no
// fence, because it is damaged or OpenSandbox's egress wrote it, holds for any.
func (s *Store) Sealed(uid string, fence state.Fence) bool {
	data, err := s.files.Read(uid + sealSuffix)
	if errors.Is(err, fs.ErrNotExist) || s.AwaitsDeletion(uid) {
		return false
	}
	var seal sealFile
	return json.Unmarshal(data, &seal) != nil || seal.Fence == state.Fence{} || seal.Fence == fence
}

// List returns the UIDs that have a record or a seal, and when the later of the two was written.
func (s *Store) List() (map[string]time.Time, error) {
	files, err := s.files.List("")
	uids := map[string]time.Time{}
	for name, written := range files {
		for _, suffix := range []string{recordSuffix, sealSuffix} {
			if uid, ours := strings.CutSuffix(name, suffix); ours && uid != "" && written.After(uids[uid]) {
				uids[uid] = written
			}
		}
	}
	return uids, err
}
