package nft

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"

	"github.com/google/nftables"
	"github.com/google/nftables/userdata"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// ErrUnknownOutcome marks a transaction that may or may not have been applied.
var ErrUnknownOutcome = errors.New("the kernel's answer was lost")

// elementsPerMessage keeps an element list within its 16-bit length. The
// library lets that overflow, and the kernel then accepts the truncated list without an error.
const elementsPerMessage = 500

// batch is a netlink batch that is being put together. The library only encodes it.
// If the library sent it, the kernel would acknowledge every message and echo every
// rule, which overflows the socket after the transaction has already been committed.
type batch struct {
	*encoder  // nil once the batch has been committed
	messages  []message
	bytes     int // of messages
	lastSetID uint32
	err       error // the first error in encoding
}

// encoder is a connection of the library that hands its messages to a batch.
type encoder struct {
	*nftables.Conn
	into *batch
}

// encoders keeps the idle ones. The library seeds a random number generator for each
// connection, which takes longer than encoding a message does.
var encoders = sync.Pool{New: func() any {
	e := &encoder{}
	e.Conn, _ = nftables.New(nftables.AsLasting(), nftables.WithTestDial(e.receive)) // it opens no socket, so it cannot fail
	return e
}}

func (e *encoder) receive(encoded []netlink.Message) ([]netlink.Message, error) {
	for _, m := range encoded {
		flags := uint16(m.Header.Flags) &^ (unix.NLM_F_ACK | unix.NLM_F_ECHO)
		if m.Header.Type != unix.NFNL_MSG_BATCH_BEGIN && m.Header.Type != unix.NFNL_MSG_BATCH_END {
			e.into.insert(message{kind: uint16(m.Header.Type), flags: flags, body: m.Data})
		}
	}
	return nil, io.EOF
}

func newBatch() *batch {
	b := &batch{encoder: encoders.Get().(*encoder)}
	b.into = b
	return b
}

// insert adds a message between the batch's two markers.
func (b *batch) insert(m message) {
	if len(b.messages) == 0 {
		marker := []byte{0, 0, 0, unix.NFNL_SUBSYS_NFTABLES}
		b.messages = []message{{kind: unix.NFNL_MSG_BATCH_BEGIN, body: marker}, {kind: unix.NFNL_MSG_BATCH_END, body: marker}}
	}
	b.messages = slices.Insert(b.messages, len(b.messages)-1, m)
	b.bytes += unix.NLMSG_HDRLEN + len(m.body)
}

// addMessage adds a message that the library has not encoded, after those that it has.
func (b *batch) addMessage(m message) {
	b.check(b.Flush())
	b.insert(m)
}

// size is the batch's length so far, in bytes.
func (b *batch) size() int {
	b.check(b.Flush())
	return b.bytes
}

// check remembers the first error, for commit to return.
func (b *batch) check(err error) {
	if b.err == nil {
		b.err = err
	}
}

// addSet numbers the set itself; the library's counter is an unlocked global.
func (b *batch) addSet(s *nftables.Set, elements []nftables.SetElement) {
	b.lastSetID++
	s.ID = b.lastSetID
	if s.Anonymous {
		b.check(b.AddSet(s, elements))
		return
	}
	b.check(b.AddSet(s, nil))
	b.addElements(s, elements)
}

// chainWriter appends rules to one chain.
type chainWriter struct {
	batch *batch
	chain *nftables.Chain
}

func (b *batch) rulesOf(table *nftables.Table, chain string) chainWriter {
	return chainWriter{b, &nftables.Chain{Table: table, Name: chain}}
}

// add appends a rule. The comment, if any, is for whoever lists the table.
func (w chainWriter) add(comment string, parts ...clause) {
	rule := &nftables.Rule{Table: w.chain.Table, Chain: w.chain, Exprs: slices.Concat(parts...)}
	if comment != "" {
		rule.UserData = userdata.AppendString(nil, userdata.TypeComment, comment)
	}
	w.batch.AddRule(rule)
}

// commit applies the batch wholly or not at all. It reports whether there was
// anything to apply.
func (b *batch) commit(s *socket) (sent bool, err error) {
	b.check(b.Flush())
	if b.err != nil {
		return false, fmt.Errorf("encoding a transaction: %w", b.err)
	}
	b.into = nil
	encoders.Put(b.encoder) // not after an error, which the library would repeat for ever
	b.encoder = nil
	if len(b.messages) == 0 {
		return false, nil
	}
	last := len(b.messages) - 2 // the one before the end marker
	b.finish(last)
	first, err := s.send(b.messages...)
	if err != nil {
		return false, fmt.Errorf("sending a transaction: %w", err)
	}
	return true, b.outcome(s, first, last)
}

// finish corrects the rules that the library has encoded, and asks for an acknowledgement of the message at last.
func (b *batch) finish(last int) {
	for _, m := range b.messages {
		if m.kind&0xff == unix.NFT_MSG_NEWRULE {
			finishTupleLoads(m.attributes())
		}
	}
	b.messages[last].flags |= unix.NLM_F_ACK
}

// outcome drains the replies. The kernel runs a transaction inside the send
// call, so they are all there: errors, if any, and the one acknowledgement.
func (b *batch) outcome(s *socket, first uint32, last int) error {
	var refusal, lost error
	acknowledged := false
	for {
		datagram, err := s.receive(unix.MSG_DONTWAIT)
		if errors.Is(err, unix.ENOBUFS) {
			lost = err
			continue
		}
		if err != nil {
			break
		}
		for reply := range messagesIn(datagram) {
			index := int(reply.sequence - first)
			if reply.kind != unix.NLMSG_ERROR || index >= len(b.messages) {
				continue
			}
			if errno := reply.errno(); errno == nil {
				acknowledged = acknowledged || index == last
			} else if refusal == nil {
				refusal = fmt.Errorf("%s: %w", describe(b.messages[index]), errno)
			}
		}
	}
	if refusal == nil && (!acknowledged || lost != nil) {
		return errors.Join(ErrUnknownOutcome, lost)
	}
	return refusal
}

// objectName returns the chain, set or stateful object that an nftables message is about.
func objectName(m message) string {
	if command := m.kind & 0xff; command == unix.NFT_MSG_NEWCHAIN || command == unix.NFT_MSG_DELCHAIN {
		return m.attributes().get(unix.NFTA_CHAIN_NAME).text()
	}
	const nameAttribute = 2 // the name of a set or object, the set of an element, or the chain of a rule
	return m.attributes().get(nameAttribute).text()
}

// describe names the operation and the object of an nftables message.
func describe(m message) string {
	name := objectName(m)
	if m.kind>>8 != unix.NFNL_SUBSYS_NFTABLES {
		return "transaction"
	}
	switch m.kind & 0xff {
	case unix.NFT_MSG_NEWTABLE:
		return "add table"
	case unix.NFT_MSG_DELTABLE:
		return "delete table"
	case unix.NFT_MSG_NEWCHAIN:
		return "add chain " + name
	case unix.NFT_MSG_DELCHAIN:
		return "delete chain " + name
	case unix.NFT_MSG_NEWRULE:
		return "add rule to " + name
	case unix.NFT_MSG_DELRULE:
		return "delete rules of " + name
	case unix.NFT_MSG_NEWSET:
		return "add set " + name
	case unix.NFT_MSG_DELSET:
		return "delete set " + name
	case unix.NFT_MSG_NEWSETELEM:
		return "add elements to " + name
	case unix.NFT_MSG_DELSETELEM, msgDestroyElements:
		return "delete elements of " + name
	}
	return "change " + name
}
