package policy

import (
	"bytes"
	"encoding/binary"
	"hash/maphash"
	"iter"
)

// nameTable holds the patterns "a.test" and "*.a.test" of one file. A Go map would take
// three times the memory for a large feed, and give the collector a pointer for each name.
type nameTable struct {
	records      []byte   // one after the other
	slots        []uint32 // a hash table with linear probing; a slot is zero, or a record's offset plus one
	count        int      // of records
	hasWildcards bool

	// The last record, while the table is being built.
	lastName   Name
	lastLine   uint32
	lastOffset int
}

// nameRecord is a line number, the forms in which that line has the name, the name's length and the name.
type nameRecord []byte

const (
	formsOffset, lengthOffset, nameOffset = 4, 5, 6

	exactForm, wildcardForm = 1 << 0, 1 << 1

	// slotBytes is what a record takes of the hash table, which is two thirds full.
	slotBytes = 6
)

func (r nameRecord) line() uint32 { return binary.NativeEndian.Uint32(r) }
func (r nameRecord) name() []byte { return r[nameOffset : nameOffset+int(r[lengthOffset])] }
func (r nameRecord) size() int    { return nameOffset + int(r[lengthOffset]) }

func formOf(p Pattern) byte {
	if p.Wildcard {
		return wildcardForm
	}
	return exactForm
}

// nameSeed is random, so that no feed can be made to fill one run of slots.
var nameSeed = maphash.MakeSeed()

// add returns the bytes that the pattern takes. Both forms of "||a.test^" share a record.
func (t *nameTable) add(p Pattern, line uint32, countOnly bool) (size int) {
	t.hasWildcards = t.hasWildcards || p.Wildcard
	if t.count == 0 || p.Name != t.lastName || line != t.lastLine {
		t.lastName, t.lastLine, t.lastOffset = p.Name, line, len(t.records)
		t.count++
		size = nameOffset + len(p.Name) + slotBytes
	}
	if countOnly {
		return size
	}
	if size > 0 {
		t.records = binary.NativeEndian.AppendUint32(t.records, line)
		t.records = append(t.records, 0, byte(len(p.Name)))
		t.records = append(t.records, p.Name...)
	}
	t.records[t.lastOffset+formsOffset] |= formOf(p)
	return size
}

// finish builds the hash table, and returns the bytes that the whole table keeps.
func (t *nameTable) finish(step func()) int {
	if t.count == 0 {
		return 0
	}
	t.records, t.lastName = bytes.Clone(t.records), ""
	t.slots = make([]uint32, t.count*slotBytes/4+1)
	for offset := 0; offset < len(t.records); {
		record := nameRecord(t.records[offset:])
		slot := t.firstSlot(maphash.Bytes(nameSeed, record.name()))
		for ; t.slots[slot] != 0; slot = t.nextSlot(slot) {
			if earlier := t.recordIn(slot); bytes.Equal(earlier.name(), record.name()) {
				record[formsOffset] &^= earlier[formsOffset] // the first line stands for its repeats
			}
		}
		if record[formsOffset] != 0 {
			t.slots[slot] = uint32(offset) + 1
		}
		offset += record.size()
		step()
	}
	return len(t.records) + 4*len(t.slots)
}

func (t *nameTable) firstSlot(hash uint64) int    { return int(hash % uint64(len(t.slots))) }
func (t *nameTable) nextSlot(slot int) int        { return (slot + 1) % len(t.slots) }
func (t *nameTable) recordIn(slot int) nameRecord { return t.records[t.slots[slot]-1:] }

// find returns the first line that holds this very pattern.
func (t *nameTable) find(p Pattern) (line uint32, found bool) {
	if t.count == 0 {
		return 0, false
	}
	for slot := t.firstSlot(maphash.String(nameSeed, string(p.Name))); t.slots[slot] != 0; slot = t.nextSlot(slot) {
		if record := t.recordIn(slot); record[formsOffset]&formOf(p) != 0 && string(record.name()) == string(p.Name) {
			return record.line(), true
		}
	}
	return 0, false
}

// covering returns the first line whose pattern matches all that p matches.
func (t *nameTable) covering(p Pattern) (line uint32, found bool) {
	line, found = t.find(p)
	if !t.hasWildcards {
		return line, found
	}
	for parent := range p.Name.parents() {
		if parentLine, ok := t.find(Pattern{Name: parent, Wildcard: true}); ok && (!found || parentLine < line) {
			line, found = parentLine, true
		}
	}
	return line, found
}

// all yields each distinct pattern with its first line.
func (t *nameTable) all() iter.Seq2[Pattern, uint32] {
	return func(yield func(Pattern, uint32) bool) {
		for record := nameRecord(t.records); len(record) > 0; record = record[record.size():] {
			name := Name(record.name())
			for _, p := range [...]Pattern{{Name: name}, {Name: name, Wildcard: true}} {
				if record[formsOffset]&formOf(p) != 0 && !yield(p, record.line()) {
					return
				}
			}
		}
	}
}
