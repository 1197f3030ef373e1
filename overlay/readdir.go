package overlay

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"fastlet-egress/internal/background"
	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/regularfile"
)

const (
	// dataLink is the symlink that the kubelet swaps to publish a revision.
	dataLink = "..data"

	// settleTime is how long a plain folder must be left alone before it is
	// read: far longer than the gaps within an editor's save.
	settleTime = 150 * time.Millisecond

	readAttempts = 20
)

// ReadDir reads one consistent revision from a mounted ConfigMap or a plain
// folder. A missing folder holds no rules.
func ReadDir(dir string) (Files, error) {
	files, _, err := readDir(context.Background(), dir, new(charge).reserveFiles)
	return files, err
}

func readDir(ctx context.Context, dir string, reserve Reserve) (Files, listing, error) {
	for range readAttempts {
		before := listFolder(dir)
		if !background.Sleep(ctx, before.unsettledFor()) {
			return nil, before, ctx.Err()
		}
		// An error counts only if the folder has not changed: the kubelet deletes the old revision under its readers.
		files, err := before.read(reserve)
		if listFolder(dir).sameRules(before) {
			return files, before, err
		}
	}
	return nil, listing{}, fmt.Errorf("%s: the files keep changing while they are read", dir)
}

// listing is what a folder looks like at one moment, without the content.
type listing struct {
	dataDir string                 // the target of dataLink; empty in a plain folder
	rules   map[string]fileVersion // the known keys
	others  map[string]bool        // the keys that are ignored
	touched time.Time              // the latest change to the folder or a known key
	err     error
}

// fileVersion changes whenever the file does. The inode and ctime catch a
// replacement that keeps the size and mtime, as cp -p and rsync make.
type fileVersion struct {
	path         string
	inode        uint64
	size         int64
	mtime, ctime int64
}

func listFolder(dir string) listing {
	l := listing{rules: map[string]fileVersion{}, others: map[string]bool{}}
	if target, err := os.Readlink(filepath.Join(dir, dataLink)); err == nil {
		l.dataDir = target
		if !filepath.IsAbs(target) {
			target = filepath.Join(dir, target)
		}
		if l.err = l.addFolder(target); l.err != nil {
			return l
		}
	}
	if err := l.addFolder(dir); !errors.Is(err, fs.ErrNotExist) {
		l.err = err
	}
	return l
}

func (l *listing) addFolder(dir string) error {
	// O_DIRECTORY, since opening a FIFO would block.
	folder, err := os.OpenFile(dir, os.O_RDONLY|syscall.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer folder.Close()
	l.stat(dir)
	for {
		entries, err := folder.ReadDir(256)
		for _, entry := range entries {
			l.addEntry(dir, entry)
		}
		switch {
		case len(l.rules)+len(l.others) > MaxKeys:
			return fmt.Errorf("%s: %w", dir, errKeys)
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		}
	}
}

func (l *listing) addEntry(dir string, entry fs.DirEntry) {
	name := entry.Name()
	path := filepath.Join(dir, name)
	switch {
	case strings.HasPrefix(name, "."):
	case l.dataDir != "" && isKubeletLink(path, entry): // the kubelet updates these links after the swap
	case IsKey(name):
		l.rules[name] = l.stat(path)
	default:
		l.others[name] = true
	}
}

func isKubeletLink(path string, entry fs.DirEntry) bool {
	if entry.Type() != fs.ModeSymlink {
		return false
	}
	target, err := os.Readlink(path)
	return err != nil || filepath.Base(filepath.Dir(target)) == dataLink && filepath.Base(target) == entry.Name()
}

// stat ignores a file that cannot be examined. Reading the file reports the error.
func (l *listing) stat(path string) fileVersion {
	var stat syscall.Stat_t
	if syscall.Stat(path, &stat) != nil {
		return fileVersion{path: path}
	}
	if changed := time.Unix(stat.Ctim.Unix()); changed.After(l.touched) {
		l.touched = changed
	}
	return fileVersion{path, stat.Ino, stat.Size, stat.Mtim.Nano(), stat.Ctim.Nano()}
}

func (l listing) unsettledFor() time.Duration {
	if l.dataDir != "" {
		return 0
	}
	return min(settleTime, time.Until(l.touched.Add(settleTime)))
}

func (l listing) sameRules(other listing) bool {
	return l.dataDir == other.dataDir && maps.Equal(l.rules, other.rules) && (l.err == nil) == (other.err == nil)
}

func (l listing) same(other listing) bool {
	return l.sameRules(other) && maps.Equal(l.others, other.others)
}

func (l listing) read(reserve Reserve) (Files, error) {
	if l.err != nil {
		return nil, l.err
	}
	files := Files{}
	for name := range l.others {
		files[name] = nil
	}
	for key := range l.rules {
		files[key] = nil
	}
	var total int64
	for _, key := range files.known() {
		version := l.rules[key]
		if version.size > MaxFileSize {
			return nil, fmt.Errorf("%s: %w", version.path, errFileSize)
		}
		total += version.size
		if total > MaxTotalSize {
			return nil, fmt.Errorf("%s: %w", version.path, errTotalSize)
		}
	}
	if err := reserve(budget.Bytes(total)); err != nil {
		return nil, err
	}
	for _, key := range files.known() {
		data, err := regularfile.Read(l.rules[key].path, MaxFileSize)
		if err != nil {
			return nil, err
		}
		files[key] = data
	}
	return files, nil
}
