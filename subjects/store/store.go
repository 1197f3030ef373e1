// Package store keeps subjects' records, lease books and quarantine marker files, and
// moves records in and out of snapshots. docs/state.md describes the files.
package store

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"strings"
	"sync"
	"time"

	"fastlet-egress/subjects/leases"
	"fastlet-egress/subjects/state"
)

const (
	booksFolder      = "leases"
	unreadableFolder = "unreadable"
	extension        = ".json"

	quarantineMarker = `{"v":1}`
)

// QuarantineFolder holds the marker files. Have OpenDisk make it, so that a quarantine needs no free block.
const QuarantineFolder = "quarantine"

// Store is safe for concurrent use, but calls for one UID must not overlap.
// A UID must be a valid file name.
type Store struct {
	files      Files
	policyFile string
	undeleted  sync.Map // the UIDs whose record counts as gone, though the disk refused to delete it
}

// New returns a store that keeps its state in files.
func New(files Files) *Store { return &Store{files: files} }

func file(folder, uid string) string { return path.Join(folder, uid+extension) }

// Load returns a record, fs.ErrNotExist, or ErrUnreadable.
func (s *Store) Load(uid string) (state.Record, error) {
	if _, gone := s.undeleted.Load(uid); gone {
		return state.Record{}, fs.ErrNotExist
	}
	data, err := s.files.Read(file("", uid))
	if errors.Is(err, fs.ErrNotExist) {
		return state.Record{}, err
	} else if err != nil {
		return state.Record{}, fmt.Errorf("%w: %w", ErrUnreadable, err)
	}
	return decodeRecord(data)
}

// Save replaces a record.
func (s *Store) Save(uid string, record state.Record) error {
	data, err := encodeRecord(record.Portable, &record.Local)
	if err == nil {
		err = s.files.Write(file("", uid), data, ProcessCrash)
	}
	if err == nil && s.policyFile != "" {
		err = writePolicyFile(s.policyFile, record.Policy)
	}
	if err != nil {
		return fmt.Errorf("storing the record: %w", err)
	}
	s.undeleted.Delete(uid)
	return nil
}

// Delete removes a record and its book. Even if it fails, Load no longer finds the record.
func (s *Store) Delete(uid string) error {
	if err := errors.Join(s.files.Remove(file("", uid)), s.DeleteBook(uid)); err != nil {
		s.undeleted.Store(uid, true)
		return fmt.Errorf("deleting the record: %w", err)
	}
	s.undeleted.Delete(uid)
	return nil
}

// KeepUnreadable copies a record that is about to be overwritten, for whoever wants to mend it.
func (s *Store) KeepUnreadable(uid string) error {
	data, err := s.files.Read(file("", uid))
	if err != nil {
		return err
	}
	return s.files.Write(file(unreadableFolder, uid), data, ProcessCrash)
}

// Records lists the UIDs that have a record, and when each was written.
func (s *Store) Records() (map[string]time.Time, error) { return s.list("") }

func (s *Store) list(folder string) (map[string]time.Time, error) {
	files, err := s.files.List(folder)
	uids := map[string]time.Time{}
	for name, written := range files {
		if uid, ok := strings.CutSuffix(name, extension); ok && uid != "" {
			uids[uid] = written
		}
	}
	return uids, err
}

// SaveBook replaces a subject's lease book.
func (s *Store) SaveBook(uid string, book *leases.Book, header leases.Header) error {
	var data bytes.Buffer
	if err := book.Encode(&data, header); err != nil {
		return err
	}
	return s.files.Write(file(booksFolder, uid), data.Bytes(), ProcessCrash)
}

// OpenBook returns the file of a subject's lease book, or fs.ErrNotExist. It may be too large to read at once.
func (s *Store) OpenBook(uid string) (io.ReadCloser, error) {
	return s.files.Open(file(booksFolder, uid))
}

// DeleteBook removes a subject's book, if it has one.
func (s *Store) DeleteBook(uid string) error { return s.files.Remove(file(booksFolder, uid)) }

// SetQuarantined writes or deletes a UID's marker file. Only the file's presence
// counts, so no damage to a record can lift a quarantine.
func (s *Store) SetQuarantined(uid string, quarantined bool) error {
	if !quarantined {
		return s.files.Remove(file(QuarantineFolder, uid))
	}
	if s.files.Write(file(QuarantineFolder, uid), []byte(quarantineMarker), ProcessCrash) == nil {
		return nil
	}
	return s.files.Write(file(QuarantineFolder, uid), nil, ProcessCrash) // an empty file fits on a full disk
}

// Quarantined lists the UIDs that have a marker file, and since when.
func (s *Store) Quarantined() (map[string]time.Time, error) { return s.list(QuarantineFolder) }
