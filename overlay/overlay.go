// Package overlay reads the operator's rules and notices when they change.
//
// A Source yields the Files of one revision, Parse turns them into a Revision,
// and a Reloader hands each good one to the code that enforces it. A revision
// is accepted or refused as a whole.
package overlay

import (
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/policy"
)

// Limits on one revision. They leave room for a feed of a million lines.
const (
	MaxKeys       = 4096
	MaxFileSize   = 64 << 20  // one file as it is stored
	MaxTotalSize  = 128 << 20 // all files as stored, and again with gzip expanded
	MaxConfigSize = 1 << 20   // one config.<id>.json
	MaxLineLength = 64 << 10
	MaxLines      = 5_000_000 // blank lines and comments included
	MaxEntries    = 1_500_000 // lines that are bad or skipped included
)

// Files is the content of one revision, by key. An unknown key is only
// named in a warning, so a source need not read its content.
type Files map[string][]byte

// Revision is what one good set of Files means. It is read-only.
type Revision struct {
	// Overlay holds the rules. Its Digest ignores the audit keys and the fields below.
	Overlay *policy.Overlay
	// LogSkip matches the names whose successful lookups are not logged.
	LogSkip policy.List
	// FlowLog says that flow records are logged.
	FlowLog bool
	// Configs holds each config.<id>.json by id, unparsed.
	Configs map[string][]byte

	identity  string // of the fields above
	keys      []*parsedKey
	fileBytes budget.Bytes
}

type checksum [sha256.Size]byte

// known returns the keys that have a meaning, sorted. That puts deny.always
// ahead of its feeds, so a verdict names the operator's own line first.
func (f Files) known() []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(f)), func(key string) bool { return kindOf(key) == unknownKey })
}

// size adds up the known keys.
func (f Files) size() (total int) {
	for _, key := range f.known() {
		total += len(f[key])
	}
	return total
}

// fileSums tells, without parsing, which of the known keys have changed.
type fileSums map[string]checksum

func (f Files) sums() fileSums {
	sums := fileSums{}
	for _, key := range f.known() {
		sums[key] = sha256.Sum256(f[key])
	}
	return sums
}

// publication is what a source or the store holds at one moment.
type publication struct {
	files Files
	sums  fileSums
	sum   checksum // of all known keys
}

func newPublication(files Files) publication {
	sums, hash := files.sums(), sha256.New()
	for _, key := range files.known() {
		fmt.Fprintf(hash, "%s %x\n", key, sums[key])
	}
	return publication{files, sums, checksum(hash.Sum(nil))}
}
