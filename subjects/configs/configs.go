// Package configs holds the named tenant configs: those put through the API,
// which it stores, and those in the operator's rules, which outrank them.
package configs

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"sync"

	"go.uber.org/zap"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects/store"
)

// Limits on the configs that are put through the API.
const (
	MaxConfigs   = 4096
	MaxTotalSize = 16 << 20
)

const (
	folder        = "configs"
	extension     = ".json"
	formatVersion = 1
)

// The kinds of refusal. Any other error is a failure of the disk.
var (
	ErrNotFound = errors.New("there is no such config")
	ErrReadOnly = errors.New("this config comes from the operator's rules; edit it there")
	ErrFull     = fmt.Errorf("this pod already holds its limit of %d configs or %d bytes of them", MaxConfigs, MaxTotalSize)
)

// Set is safe for concurrent use.
type Set struct {
	files  store.Files
	memory *budget.Account // pays for the stored configs

	writing sync.Mutex // guards size, and is held across the disk, so that readers need not wait for that
	size    int        // of the stored configs

	mu            sync.RWMutex // guards the maps, and is taken after writing
	stored, fleet map[string]Config
}

type file[Document any] struct {
	Version  int      `json:"v"`
	Document Document `json:"document"`
}

func fileOf(id string) string { return path.Join(folder, id+extension) }

// Open loads the stored configs. One that cannot be read is left on the disk and
// counts as unknown, so that a binding which names it opens nothing.
func Open(files store.Files, memory *budget.Account, log *zap.Logger) (*Set, error) {
	s := &Set{files: files, memory: memory, stored: map[string]Config{}}
	names, err := files.List(folder)
	if err != nil {
		return nil, fmt.Errorf("listing stored configs: %w", err)
	}
	for name := range names {
		id, ours := strings.CutSuffix(name, extension)
		if !ours {
			continue
		}
		c, err := s.load(id)
		if err != nil {
			log.Error("a stored config cannot be read; bindings that name it are refused", zap.String("config", id), zap.Error(err))
			continue
		}
		s.stored[id], s.size = c.uncompiled(), s.size+c.size()
		s.memory.Force(c.cost())
	}
	return s, nil
}

func (s *Set) load(id string) (Config, error) {
	data, err := s.files.Read(fileOf(id))
	if err != nil {
		return Config{}, err
	}
	var stored file[json.RawMessage]
	if err := json.Unmarshal(data, &stored); err != nil {
		return Config{}, err
	}
	if stored.Version != formatVersion {
		return Config{}, fmt.Errorf("format %d is not known to this release", stored.Version)
	}
	return parse(id, stored.Document)
}

func (c Config) size() int { return len(c.Name) + len(c.Description) + len(c.Config) }

func (c Config) cost() budget.Cost {
	if c.ID == "" {
		return budget.Cost{}
	}
	return budget.Cost{Heap: budget.Bytes(512 + c.size() + c.size()/8)}
}

// uncompiled drops the compiled policy, which can take thirty times the memory of its text.
func (c Config) uncompiled() Config {
	c.policy = nil
	return c
}

// Get returns a config.
func (s *Set) Get(id string) (Config, bool) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	if c, found := s.fleet[id]; found {
		return c, true
	}
	c, found := s.stored[id]
	return c, found
}

// Policy returns a config's policy as it is now.
func (s *Set) Policy(id string) (*policy.Policy, bool) {
	c, found := s.Get(id)
	if !found {
		return nil, false
	}
	return c.Policy(), true
}

// List returns all configs, by id.
func (s *Set) List() []Config {
	s.mu.RLock()
	all := maps.Clone(s.stored)
	maps.Copy(all, s.fleet)
	s.mu.RUnlock()
	list := slices.AppendSeq(make([]Config, 0, len(all)), maps.Values(all))
	slices.SortFunc(list, func(a, b Config) int { return strings.Compare(a.ID, b.ID) })
	return list
}

// reserve checks that c may take the place of old, which may be zero, and charges for that. It needs writing.
func (s *Set) reserve(old, c Config) error {
	switch {
	case old.ReadOnly:
		return ErrReadOnly
	case old.ID == "" && len(s.stored) >= MaxConfigs, s.size-old.size()+c.size() > MaxTotalSize:
		return ErrFull
	}
	return s.memory.Resize(old.cost(), c.cost())
}

func (s *Set) unreserve(old, c Config) {
	s.memory.Release(c.cost())
	s.memory.Force(old.cost())
}

// CheckPut is the dry run of Put.
func (s *Set) CheckPut(c Config) (created bool, err error) {
	s.writing.Lock()
	defer s.writing.Unlock()
	old, replaces := s.Get(c.ID)
	if err := s.reserve(old, c); err != nil {
		return false, err
	}
	s.unreserve(old, c)
	return !replaces, nil
}

// Put stores a config. If it fails, the one before stays.
func (s *Set) Put(c Config) (created bool, err error) {
	s.writing.Lock()
	defer s.writing.Unlock()
	old, replaces := s.Get(c.ID)
	if err := s.reserve(old, c); err != nil {
		return false, err
	}
	data, err := encode(c)
	if err == nil {
		// Nothing replays a config, so unlike a record it has to outlast the machine.
		err = s.files.Write(fileOf(c.ID), data, store.PowerLoss)
	}
	if err != nil {
		s.unreserve(old, c)
		return false, fmt.Errorf("storing the config: %w", err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stored[c.ID], s.size = c.uncompiled(), s.size-old.size()+c.size()
	return !replaces, nil
}

func encode(c Config) ([]byte, error) {
	var data bytes.Buffer
	encoder := json.NewEncoder(&data)
	encoder.SetEscapeHTML(false)
	err := encoder.Encode(file[Config]{formatVersion, c})
	return data.Bytes(), err
}

// CheckDelete is the dry run of Delete.
func (s *Set) CheckDelete(id string) error {
	switch old, found := s.Get(id); {
	case !found:
		return ErrNotFound
	case old.ReadOnly:
		return ErrReadOnly
	}
	return nil
}

// Delete removes a stored config.
func (s *Set) Delete(id string) error {
	s.writing.Lock()
	defer s.writing.Unlock()
	if err := s.CheckDelete(id); err != nil {
		return err
	}
	old, _ := s.Get(id)
	if err := s.files.Remove(fileOf(id)); err != nil {
		return fmt.Errorf("deleting the config: %w", err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.stored, id)
	s.size -= old.size()
	s.memory.Release(old.cost())
	return nil
}

// SetFleet replaces the operator's configs. A stored one of the same id is
// hidden for as long as the operator's is there.
func (s *Set) SetFleet(fleet Fleet) {
	s.writing.Lock()
	defer s.writing.Unlock()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.fleet = fleet.configs
}
