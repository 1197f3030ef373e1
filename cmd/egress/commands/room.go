package commands

import (
	"encoding/binary"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime/debug"

	"github.com/KimMachineGun/automemlimit/memlimit"

	"fastlet-egress/internal/budget"
	"fastlet-egress/overlay"
)

// heapPerRuleByte is what it takes to parse a feed, for each byte of its text.
const heapPerRuleByte = 5

// checkRoomFor refuses rules that are too large to be parsed in this cgroup. A command that runs in the
// daemon's container shares its memory limit, and going over that would get the daemon killed too.
func checkRoomFor(path string, root fs.FS) error {
	limit, err := memlimit.FromCgroup()
	if err != nil {
		return nil //nolint:nilerr // there is no limit
	}
	usage, err := budget.CgroupUsage(root)
	if err != nil {
		return nil //nolint:nilerr // nothing can be told
	}
	room := (budget.Bytes(limit) - usage) / 4 * 3
	if err := checkFits(path, room); err != nil {
		return err
	}
	debug.SetMemoryLimit(int64(room))
	return nil
}

func checkFits(path string, room budget.Bytes) error {
	size := textSize(path)
	entries, _ := os.ReadDir(path) // none for a file; the parser reports a path that cannot be read
	for _, entry := range entries {
		if overlay.IsKey(entry.Name()) {
			size += textSize(filepath.Join(path, entry.Name()))
		}
	}
	if need := size * heapPerRuleByte; need > room {
		return fmt.Errorf("parsing them takes about %s, and this container can spare %s; run the command on your own machine, with --pool or --pod", need, max(room, 0))
	}
	return nil
}

// textSize is the size of a regular file, with gzip expanded.
func textSize(path string) budget.Bytes {
	info, err := os.Stat(path)
	if err != nil || !info.Mode().IsRegular() {
		return 0
	}
	size := budget.Bytes(info.Size())
	file, err := os.Open(path)
	if err != nil {
		return size
	}
	defer file.Close()
	var magic [2]byte
	var trailer [4]byte // gzip ends with the length of its content
	if _, err := file.ReadAt(magic[:], 0); err != nil || magic != [2]byte{0x1f, 0x8b} {
		return size
	}
	if _, err := file.ReadAt(trailer[:], info.Size()-int64(len(trailer))); err != nil {
		return size
	}
	return max(size, budget.Bytes(binary.LittleEndian.Uint32(trailer[:])))
}
