package overlay

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/fsnotify/fsnotify"
	"go.uber.org/zap"

	"fastlet-egress/internal/background"
)

const (
	// DefaultTick is how often a Folder looks for changes that raised no event.
	DefaultTick = time.Minute

	// eventDelay gathers the events of one save into one notice.
	eventDelay = 10 * time.Millisecond

	// vanishGrace is how long a file of a plain folder may be gone or empty
	// before its rules go. It covers "rm -r; cp -r" and "generate > file".
	vanishGrace = 500 * time.Millisecond
)

// Folder is the Source for a mounted ConfigMap or a plain folder. It starts no goroutine that outlasts Watch.
type Folder struct {
	dir        string
	tick       time.Duration
	log        *zap.Logger
	newWatcher func() (*fsnotify.Watcher, error)

	filled    []string // only Read uses it: the keys that had content last time
	unwatched bool     // only Watch uses it: inotify is unavailable, and that has been logged
}

// NewFolder returns the source for dir, which need not exist yet. It warns of
// files that can never change. A tick of zero means DefaultTick.
func NewFolder(dir string, tick time.Duration, log *zap.Logger) *Folder {
	if tick <= 0 {
		tick = DefaultTick
	}
	if absolute, err := filepath.Abs(dir); err == nil {
		dir = absolute
	}
	warnOfSubPaths(dir, log)
	return &Folder{dir: dir, tick: tick, log: log, newWatcher: fsnotify.NewWatcher}
}

// Locate returns the path of a key.
func (f *Folder) Locate(key string) string { return filepath.Join(f.dir, key) }

// errNoKeys is how the kubelet shows a volume whose optional ConfigMap has been deleted.
var errNoKeys = errors.New("the ConfigMap volume has no keys, as when its ConfigMap is deleted; to remove all rules, leave one empty key")

// Read returns the folder's present revision.
func (f *Folder) Read(ctx context.Context, reserve Reserve) (Files, error) {
	files, found, err := readDir(ctx, f.dir, reserve)
	if err == nil && len(files) == 0 && found.dataDir != "" {
		return nil, fmt.Errorf("%s: %w", f.dir, errNoKeys)
	}
	if err == nil && f.hasEmptiedKey(files) && found.dataDir == "" {
		background.Sleep(ctx, vanishGrace) // readDir fails if ctx has ended
		files, _, err = readDir(ctx, f.dir, reserve)
	}
	if err != nil {
		return nil, err
	}
	f.filled = f.filled[:0]
	for key, data := range files {
		if len(data) > 0 {
			f.filled = append(f.filled, key)
		}
	}
	return files, nil
}

func (f *Folder) hasEmptiedKey(files Files) bool {
	for _, key := range f.filled {
		if len(files[key]) == 0 {
			return true
		}
	}
	return false
}

// Watch reports changes that raise an inotify event at once, and others at the next tick.
func (f *Folder) Watch(ctx context.Context, changed func()) {
	ticker := time.NewTicker(f.tick)
	defer ticker.Stop()
	var last listing
	var watcher *fsnotify.Watcher
	defer func() { closeWatcher(watcher) }()
	for hadEvent := true; ctx.Err() == nil; {
		// A new watcher in each round follows a folder that was replaced. The folder is
		// listed only once the watcher runs, so no change can fall between the two.
		previous := watcher
		watcher = f.startWatcher()
		if now := listFolder(f.dir); hadEvent || !now.same(last) {
			last = now
			changed()
		}
		closeWatcher(previous) // only now, because the kernel takes some milliseconds for it
		hadEvent = f.await(ctx, watcher, ticker.C)
	}
}

func closeWatcher(watcher *fsnotify.Watcher) {
	if watcher != nil {
		watcher.Close()
	}
}

// await returns true after an event that matters, and false at a tick or when ctx ends.
func (f *Folder) await(ctx context.Context, watcher *fsnotify.Watcher, tick <-chan time.Time) bool {
	var events <-chan fsnotify.Event
	var failures <-chan error
	if watcher != nil {
		events, failures = watcher.Events, watcher.Errors
	}
	for {
		select {
		case <-ctx.Done():
			return false
		case <-tick:
			return false
		case err := <-failures:
			f.log.Debug("events of the rules folder were lost; looking at it again", zap.Error(err))
		case event := <-events:
			if !f.matters(event) {
				continue
			}
			if filepath.Base(event.Name) == dataLink && event.Has(fsnotify.Create) {
				return true // the kubelet's swap is one step
			}
		}
		return background.Sleep(ctx, eventDelay)
	}
}

func (f *Folder) matters(event fsnotify.Event) bool {
	path := filepath.Clean(event.Name)
	if filepath.Dir(path) != f.dir {
		return strings.HasPrefix(f.dir+"/", path+"/") // the folder itself, or one above it
	}
	name := filepath.Base(path)
	if name == dataLink || IsKey(name) {
		return true
	}
	return event.Has(fsnotify.Create) && !strings.HasPrefix(name, ".") // perhaps a misspelt key
}

// startWatcher returns nil if inotify is unavailable.
func (f *Folder) startWatcher() *fsnotify.Watcher {
	watcher, err := f.newWatcher()
	if err == nil {
		err = watchDownTo(watcher, f.dir)
	}
	if err != nil && !f.unwatched {
		f.log.Warn("cannot watch the rules folder; changes may wait for the periodic check",
			zap.String("dir", f.dir), zap.Duration("interval", f.tick), zap.Error(err))
	}
	f.unwatched = err != nil
	return watcher
}

// watchDownTo watches dir and its parent or, if they are missing, the nearest
// folder above. It goes from the top down, so that a folder made meanwhile is
// either found or raises an event.
func watchDownTo(watcher *fsnotify.Watcher, dir string) error {
	var aboveErr error
	if parent := filepath.Dir(dir); parent != dir {
		if _, err := os.Stat(parent); err != nil {
			aboveErr = watchDownTo(watcher, parent)
		} else {
			aboveErr = watchIfPresent(watcher, parent)
		}
	}
	return errors.Join(aboveErr, watchIfPresent(watcher, dir))
}

func watchIfPresent(watcher *fsnotify.Watcher, dir string) error {
	err := watcher.Add(dir)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) {
		return nil
	}
	return err
}
