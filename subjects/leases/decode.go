package leases

import (
	"encoding/json"
	"errors"
	"fmt"
	"hash/maphash"
	"io"
	"net/netip"
	"time"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/policy"
)

// maxRecordSize is far above a record with the longest chain that a resolver passes on.
const maxRecordSize = 256 << 10

// Decode reads what Encode wrote, in this release or an earlier one, one record at a time. It stops
// at the first record that the subject's quota cannot pay for, because a book is only a cache.
// After an error the book is empty. It has no elements until it is Reworked.
func (q *Quota) Decode(uid string, grace time.Duration, r io.Reader, now time.Time) (*Book, Header, error) {
	d := decoder{input: io.LimitedReader{R: r}, restorer: newRestorer(q.NewBook(uid, grace), now)}
	d.json = json.NewDecoder(&d.input)
	if err := d.readFile(); err != nil && !errors.Is(err, errBookFull) {
		d.book.settle()
		return d.book, Header{}, fmt.Errorf("at byte %d: %w", d.json.InputOffset(), err)
	}
	return d.finish(), d.header, nil
}

type decoder struct {
	*restorer
	input   io.LimitedReader // is given maxRecordSize anew for each value
	json    *json.Decoder
	version int
	header  Header
}

func (d *decoder) read(value any) error {
	d.input.N = maxRecordSize
	return d.json.Decode(value)
}

func (d *decoder) token() (json.Token, error) {
	d.input.N = maxRecordSize
	return d.json.Token()
}

func (d *decoder) expect(delimiter json.Delim) error {
	token, err := d.token()
	if err == nil && token != delimiter {
		return fmt.Errorf("want %s", delimiter)
	}
	return err
}

func (d *decoder) readFile() error {
	if err := d.expect('{'); err != nil {
		return err
	}
	fields := map[json.Token]any{"v": &d.version, "incarnation": &d.header.RuntimeInstanceID, "attachmentId": &d.header.AttachmentID, "overlay": &d.header.Overlay}
	for d.json.More() {
		name, err := d.token()
		switch {
		case err != nil:
		case name == "claims":
			err = d.readRecords()
		case fields[name] != nil:
			err = d.read(fields[name])
		default:
			err = d.read(new(json.RawMessage))
		}
		if err != nil {
			return err
		}
	}
	if err := d.expect('}'); err != nil {
		return err
	}
	return d.checkVersion()
}

func (d *decoder) checkVersion() error {
	if d.version < 1 || d.version > fileVersion {
		return fmt.Errorf("format %d is not known to this release", d.version)
	}
	return nil
}

func (d *decoder) readRecords() error {
	if err := d.checkVersion(); err != nil {
		return err
	}
	if err := d.expect('['); err != nil {
		return err
	}
	for d.json.More() {
		var r record
		if err := d.read(&r); err != nil {
			return err
		}
		if err := d.add(r); err != nil {
			return err
		}
	}
	return d.expect(']')
}

// restorer makes a book of records.
type restorer struct {
	book      *Book
	now       time.Time
	addresses map[netip.Addr]*entry
	aliases   map[policy.Name]*entry
	cost      budget.Cost // at least that of the entries

	// Version 1 repeats a chain for each address, in no order.
	chains   map[uint64]*chain // by a hash of their names
	seed     maphash.Seed
	previous mapping
}

func newRestorer(book *Book, now time.Time) *restorer {
	return &restorer{
		book: book, now: now, seed: maphash.MakeSeed(),
		addresses: map[netip.Addr]*entry{}, aliases: map[policy.Name]*entry{}, chains: map[uint64]*chain{},
	}
}

var (
	errBookFull = errors.New("the quota has no room for more")
	errNoName   = errors.New("the first record has no name")
)

func (s *restorer) add(r record) error {
	m := mapping{chain: s.previous.chain, expires: s.previous.expires, blocks: r.Blocks, retired: r.Retired, droppedByReload: r.DroppedByReload}
	if r.Name != nil {
		m.chain = s.share(&chain{*r.Name, r.Via})
	}
	if m.chain == nil {
		return errNoName
	}
	// No time is taken for later than it can be, in case the clock was set back.
	if r.Expires != nil {
		m.expires = earlier(*r.Expires, s.now.Add(policy.MaxTTL))
	}
	m.renewed = earlier(r.Renewed, s.now.Add(policy.MaxTTL+s.book.grace))
	s.previous = m

	switch {
	case r.Addr != r.Addr.Unmap().WithZone(""):
		return nil // no packet has such a destination, so the file is damaged
	case r.Addr.IsValid():
		return restore(s, s.addresses, r.Addr, m, earlier(r.LastTCP, s.now), maxNamesPerAddress)
	case len(m.via) > 0 && !m.retired && !m.blocks:
		return restore(s, s.aliases, m.target(), m, time.Time{}, maxNamesPerAlias)
	}
	return nil
}

func restore[K comparable](s *restorer, entries map[K]*entry, key K, m mapping, lastTCP time.Time, limit int) error {
	e := entries[key]
	if e == nil {
		e = noEntry.clone()
		s.cost = s.cost.Plus(entryCost)
	}
	s.cost = s.cost.Plus(mappingCost)
	if s.book.quota.memory.Raise(s.book.uid, s.cost) != nil {
		return errBookFull
	}
	e.addMapping(m, limit)
	e.lastTCP = later(e.lastTCP, lastTCP)
	e.used.Store(max(e.used.Load(), m.expires.Add(-policy.MaxTTL).UnixMicro()))
	entries[key] = e
	return nil
}

// share returns an equal chain from an earlier record, or else c.
func (s *restorer) share(c *chain) *chain {
	key := maphash.Comparable(s.seed, c.name)
	for _, name := range c.via {
		key = 31*key + maphash.Comparable(s.seed, name)
	}
	if known := s.chains[key]; known != nil && known.equal(c) {
		return known
	}
	s.chains[key] = c
	s.cost = s.cost.Plus(c.cost())
	return c
}

func (s *restorer) finish() *Book {
	d := s.book.draft()
	for addr, e := range s.addresses {
		d.addresses.put(addr, e)
		d.keep()
	}
	for target, e := range s.aliases {
		d.aliases.put(target, e)
		d.keep()
	}
	d.commit()
	s.book.version.Store(0) // the file has all this
	return s.book
}

func earlier(a, b time.Time) time.Time {
	if b.Before(a) {
		return b
	}
	return a
}
