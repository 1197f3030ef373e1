package lint

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"

	"fastlet-egress/internal/budget"
	"fastlet-egress/overlay"
)

// heapPerByte is what it takes to parse a feed, for each byte of its text.
const heapPerByte = 5

// checkFits refuses text of this size if parsing it could take more than Options.Room.
func (o Options) checkFits(size budget.Bytes) error {
	if need := size * heapPerByte; o.Room > 0 && need > o.Room {
		return fmt.Errorf("parsing this takes %s or more, and the daemon's container can spare %s; "+
			"run the command on your own machine, with --pool or --pod if it asks a daemon", need, o.Room)
	}
	return nil
}

// readLimit is the largest file that checkFits can accept.
func (o Options) readLimit() int64 {
	if o.Room == 0 {
		return overlay.MaxFileSize
	}
	return min(overlay.MaxFileSize, int64(o.Room/heapPerByte))
}

// folderSize adds up the files of a folder's keys, without reading them.
func folderSize(dir string) (size budget.Bytes) {
	entries, _ := os.ReadDir(dir) // the reader reports a folder that cannot be read
	for _, entry := range entries {
		if info, err := os.Stat(filepath.Join(dir, entry.Name())); err == nil && overlay.IsKey(entry.Name()) {
			size += budget.Bytes(info.Size())
		}
	}
	return size
}

// textSize adds up the files, with gzip expanded.
func textSize(files overlay.Files) (size budget.Bytes) {
	const trailerSize = 4 // gzip ends with the length of its content
	for _, data := range files {
		length := budget.Bytes(len(data))
		if bytes.HasPrefix(data, []byte{0x1f, 0x8b}) && len(data) > trailerSize {
			length = max(length, budget.Bytes(binary.LittleEndian.Uint32(data[len(data)-trailerSize:])))
		}
		size += length
	}
	return size
}
