package overlay

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/fsnotify/fsnotify"
	"go.uber.org/zap"
)

// publish swaps in a revision as the kubelet does, short of making the top-level links.
func publish(dir string, files Files) error {
	old, _ := os.Readlink(filepath.Join(dir, dataLink))
	revision, err := os.MkdirTemp(dir, "..rev")
	for key, data := range files {
		err = errors.Join(err, os.WriteFile(filepath.Join(revision, key), data, 0o600))
	}
	link := filepath.Join(dir, "..data_tmp")
	err = errors.Join(err, os.Symlink(filepath.Base(revision), link), os.Rename(link, filepath.Join(dir, dataLink)))
	if old != "" {
		err = errors.Join(err, os.RemoveAll(filepath.Join(dir, old)))
	}
	return err
}

func write(t *testing.T, dir, name, text string) {
	t.Helper()
	must(t, os.MkdirAll(dir, 0o700))
	must(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !holds(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out: %s", what)
		}
	}
}

func TestReadDirOfAPlainFolder(t *testing.T) {
	t.Parallel()
	dir := filepath.Join(t.TempDir(), "rules")
	files, err := ReadDir(dir)
	must(t, err)
	same(t, "missing folder", files, Files{})

	for _, name := range []string{KeyDeny, ".deny.always.swp", "deny.always.bak"} {
		write(t, dir, name, "a.test")
	}
	must(t, syscall.Mkfifo(filepath.Join(dir, "pipe"), 0o600))
	files, err = ReadDir(dir)
	must(t, err)
	same(t, "files", files, Files{KeyDeny: []byte("a.test"), "deny.always.bak": nil, "pipe": nil})

	_, err = ReadDir(filepath.Join(dir, "pipe"))
	mentions(t, err, "not a directory")
}

func TestReadDirRefusesWhatItCannotRead(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		create func(path string) error
		cause  string
	}{
		"FIFO":      {func(path string) error { return syscall.Mkfifo(path, 0o600) }, "not a regular file"},
		"folder":    {func(path string) error { return os.Mkdir(path, 0o700) }, "not a regular file"},
		"dead link": {func(path string) error { return os.Symlink("nowhere", path) }, "no such file"},
		"huge": {func(path string) error {
			return errors.Join(os.WriteFile(path, nil, 0o600), os.Truncate(path, MaxFileSize+1))
		}, "larger than 64 MiB"},
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			must(t, c.create(filepath.Join(dir, KeyDeny)))
			_, err := ReadDir(dir)
			mentions(t, err, KeyDeny, c.cause)
		})
	}
}

func TestReadDirGoesByTheDataLink(t *testing.T) {
	dir := t.TempDir()
	must(t, publish(dir, filesOf(KeyDeny, "a.test")))
	must(t, os.Symlink("..data/"+KeyAllow, filepath.Join(dir, KeyAllow)))
	write(t, dir, feed, "b.test")
	files, err := ReadDir(dir)
	must(t, err)
	same(t, "a key with no link yet, a link with no key, a file beside them", files, filesOf(KeyDeny, "a.test", feed, "b.test"))

	revision, err := filepath.EvalSymlinks(filepath.Join(dir, dataLink))
	must(t, err)
	must(t, os.RemoveAll(revision))
	_, err = ReadDir(dir)
	mentions(t, err, "no such file")
}

func TestReadDirNeverMixesRevisions(t *testing.T) {
	dir := t.TempDir()
	revision := func(text string) Files { return filesOf(KeyDeny, text, KeyAllow, text, KeyDeny+"."+text, text) }
	must(t, publish(dir, revision("0")))
	swapped := make(chan error, 1)
	go func() {
		var err error
		for i := range 200 {
			err = errors.Join(err, publish(dir, revision(fmt.Sprint(i))))
		}
		swapped <- err
	}()
	for len(swapped) == 0 {
		if files, err := ReadDir(dir); err != nil {
			mentions(t, err, "keep changing")
		} else {
			same(t, "revision", files, revision(string(files[KeyDeny])))
		}
	}
	must(t, <-swapped)
}

func TestASaveInProgressIsWaitedFor(t *testing.T) {
	for name, c := range map[string]struct {
		meanwhile string
		takes     time.Duration
	}{
		"half written": {"10.0.0.0/1", settleTime / 2},
		"truncated":    {"", vanishGrace},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				dir := t.TempDir()
				folder := NewFolder(dir, 0, zap.NewNop())
				write(t, dir, KeyDeny, "a.test")
				_, err := folder.Read(t.Context(), new(charge).reserveFiles)
				must(t, err)

				write(t, dir, KeyDeny, c.meanwhile)
				time.AfterFunc(c.takes, func() { write(t, dir, KeyDeny, "10.0.0.0/16") })
				files, err := folder.Read(t.Context(), new(charge).reserveFiles)
				must(t, err)
				same(t, "files", files, filesOf(KeyDeny, "10.0.0.0/16"))
			})
		})
	}
}

// follow runs a reloader on a folder, and returns a function that waits for a deny list.
func follow(t *testing.T, folder *Folder) func(want string) {
	reloader, current, err := Open(t.Context(), Config{Source: folder}, zap.NewNop(), nil)
	must(t, err)
	var mutex sync.Mutex
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	running.Go(func() {
		reloader.Run(t.Context(), func(_ context.Context, revision Revision) error {
			mutex.Lock()
			defer mutex.Unlock()
			current = revision
			return nil
		})
	})
	return func(want string) {
		t.Helper()
		eventually(t, "denying "+want, func() bool {
			mutex.Lock()
			defer mutex.Unlock()
			return listed(current.Overlay.Deny) == want
		})
	}
}

func TestChangesAreNoticed(t *testing.T) {
	t.Parallel()
	for _, way := range []string{"events", "tick"} {
		t.Run(way, func(t *testing.T) {
			t.Parallel()
			top := filepath.Join(t.TempDir(), "egress")
			dir := filepath.Join(top, "rules")
			folder := NewFolder(dir, time.Hour, zap.NewNop())
			if way == "tick" {
				folder.tick = 20 * time.Millisecond
				folder.newWatcher = func() (*fsnotify.Watcher, error) { return nil, syscall.EMFILE }
			}
			denies := follow(t, folder)

			write(t, dir, KeyDeny, "made.test")
			denies("made.test")
			write(t, dir, KeyDeny, "edit.test")
			denies("edit.test")
			write(t, dir, "deny.always.tmp", "renamed.test")
			must(t, os.Rename(filepath.Join(dir, "deny.always.tmp"), filepath.Join(dir, KeyDeny)))
			denies("renamed.test")
			must(t, os.RemoveAll(top))
			denies("")
			must(t, os.MkdirAll(dir, 0o700))
			for _, key := range []string{KeyDeny, feed, KeyDeny + ".other"} {
				must(t, publish(dir, filesOf(key, key)))
				denies(key)
			}
			must(t, publish(dir, filesOf(KeyDeny, "")))
			denies("")
		})
	}
}

func TestMountedKeys(t *testing.T) {
	const mountinfo = `30 1 8:1 /v /var/my\040rules ro - ext4 /dev/sda1 rw
31 30 8:1 /v/..1/deny.always /var/my\040rules/deny.always ro - ext4 /dev/sda1 rw
32 30 8:1 /v/notes /var/my\040rules/notes ro - ext4 /dev/sda1 rw
33 1 8:1 /v/allow.always /etc/allow.always ro - ext4 /dev/sda1 rw
`
	same(t, "keys", mountedKeys(mountinfo, "/var/my rules"), []string{KeyDeny})
}
