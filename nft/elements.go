package nft

import (
	"encoding/binary"
	"slices"
	"time"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"
)

// keyWriter adds or deletes set elements that have a key and no data. Feeds and leases have hundreds
// of thousands of them, and the library allocates a dozen times to encode each.
type keyWriter struct {
	batch   *batch
	set     *nftables.Set
	command uint16
	list    []byte // the elements of the next message
	count   int
}

func (b *batch) keysOf(s *nftables.Set) *keyWriter {
	return &keyWriter{batch: b, set: s, command: unix.NFT_MSG_NEWSETELEM}
}

func (w *keyWriter) add(key []byte, flags uint32, timeout time.Duration) {
	w.list = appendElement(w.list, key, flags, timeout)
	w.count++
	if w.count == elementsPerMessage {
		w.close()
	}
}

// close ends the current message. The writer can go on afterwards.
func (w *keyWriter) close() {
	if w.count == 0 {
		return
	}
	m := listRequest(w.command, w.set.Table,
		textAttribute(unix.NFTA_SET_ELEM_LIST_SET, w.set.Name),
		attribute(unix.NLA_F_NESTED|unix.NFTA_SET_ELEM_LIST_ELEMENTS, w.list))
	if w.command == unix.NFT_MSG_NEWSETELEM {
		m.flags = unix.NLM_F_CREATE
	}
	w.batch.addMessage(m)
	w.list, w.count = w.list[:0], 0
}

// appendElement leaves out flags and a timeout that are zero.
func appendElement(list, key []byte, flags uint32, timeout time.Duration) []byte {
	start := len(list)
	list = appendHeader(list, unix.NLA_F_NESTED|unix.NFTA_LIST_ELEM, 0)
	list = appendHeader(list, unix.NLA_F_NESTED|unix.NFTA_SET_ELEM_KEY, unix.NLA_HDRLEN+align(len(key)))
	list = append(appendHeader(list, unix.NFTA_DATA_VALUE, len(key)), key...)
	list = append(list, make([]byte, align(len(key))-len(key))...)
	if flags != 0 {
		list = binary.BigEndian.AppendUint32(appendHeader(list, unix.NFTA_SET_ELEM_FLAGS, 4), flags)
	}
	if timeout != 0 {
		list = binary.BigEndian.AppendUint64(appendHeader(list, unix.NFTA_SET_ELEM_TIMEOUT, 8), uint64(timeout.Milliseconds()))
	}
	binary.NativeEndian.PutUint16(list[start:], uint16(len(list)-start))
	return list
}

func appendHeader(wire []byte, kind uint16, valueSize int) []byte {
	wire = binary.NativeEndian.AppendUint16(wire, uint16(unix.NLA_HDRLEN+valueSize))
	return binary.NativeEndian.AppendUint16(wire, kind)
}

func (b *batch) addElements(s *nftables.Set, elements []nftables.SetElement) {
	if slices.ContainsFunc(elements, hasMoreThanKey) {
		for chunk := range slices.Chunk(elements, elementsPerMessage) {
			b.check(b.SetAddElements(s, chunk))
		}
		return
	}
	w := b.keysOf(s)
	for _, e := range elements {
		w.add(e.Key, flagsOf(e), e.Timeout)
	}
	w.close()
}

func (b *batch) deleteElements(s *nftables.Set, elements []nftables.SetElement) {
	b.removeElements(unix.NFT_MSG_DELSETELEM, s, elements)
}

// msgDestroyElements deletes the elements that are there and skips the others. Linux 6.3 added it.
const msgDestroyElements = 30 // NFT_MSG_DESTROYSETELEM

// deleteIfThere is for elements that may be absent or may have expired, as deleting one such would fail the transaction.
func (l *layout) deleteIfThere(b *batch, s *nftables.Set, elements []nftables.SetElement) {
	if l.canDestroy {
		b.removeElements(msgDestroyElements, s, elements)
		return
	}
	if s.HasTimeout {
		for i := range elements {
			elements[i].Timeout = time.Hour // must not run out before the deletion, however large the batch
		}
	}
	b.addElements(s, elements)
	b.deleteElements(s, elements)
}

// probeDestroy tries the command on an absent element, which some kernels before 6.7 know but still refuse.
// The transaction changes nothing, so the kernel does not count it.
func (t *Table) probeDestroy() {
	b := newBatch()
	b.removeElements(msgDestroyElements, t.revisions.Set, []nftables.SetElement{{Key: []byte{255, 255, 255, 255}}})
	_, err := b.commit(t.socket)
	t.canDestroy = err == nil
}

func (b *batch) removeElements(command uint16, s *nftables.Set, elements []nftables.SetElement) {
	w := &keyWriter{batch: b, set: s, command: command}
	for _, e := range elements {
		w.add(e.Key, flagsOf(e), 0)
	}
	w.close()
}

func flagsOf(e nftables.SetElement) uint32 {
	if e.IntervalEnd {
		return unix.NFT_SET_ELEM_INTERVAL_END
	}
	return 0
}

func hasMoreThanKey(e nftables.SetElement) bool {
	return e.KeyEnd != nil || e.Val != nil || e.VerdictData != nil || e.Comment != ""
}
