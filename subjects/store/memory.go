package store

import (
	"bytes"
	"io"
	"io/fs"
	"path"
	"slices"
	"sync"
	"time"
)

// Memory keeps files for the life of the process. The zero value is ready.
type Memory struct {
	mu    sync.Mutex
	files map[string]memoryFile
}

type memoryFile struct {
	data    []byte
	written time.Time
}

func (m *Memory) Read(name string) ([]byte, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if file, ok := m.files[name]; ok {
		return file.data, nil
	}
	return nil, fs.ErrNotExist
}

// Open implements Files.
func (m *Memory) Open(name string) (io.ReadCloser, error) {
	data, err := m.Read(name)
	return io.NopCloser(bytes.NewReader(data)), err
}

func (m *Memory) Write(name string, data []byte, _ Durability) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.files == nil {
		m.files = map[string]memoryFile{}
	}
	m.files[name] = memoryFile{slices.Clone(data), time.Now()}
	return nil
}

// Remove implements Files.
func (m *Memory) Remove(name string) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.files, name)
	return nil
}

// List implements Files.
func (m *Memory) List(folder string) (map[string]time.Time, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	files := map[string]time.Time{}
	for name, file := range m.files {
		if path.Dir(name) == path.Clean(folder) {
			files[path.Base(name)] = file.written
		}
	}
	return files, nil
}
