package leases

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"io"
	"maps"
	"net/netip"
	"slices"
	"time"

	"fastlet-egress/internal/policy"
)

// fileVersion 2 lets a record leave out what it shares with the record before it. Version 1 is otherwise the same.
const fileVersion = 2

// Header says under which fence and which rule files a book was written.
type Header struct {
	RuntimeInstanceID string `json:"incarnation"`
	AttachmentID      string `json:"attachmentId"`
	Overlay           string `json:"overlay"`
}

// record is one mapping in a book's file. Without an address it is an alias.
// Without a name it has the chain of the record before it, and likewise for Expires.
type record struct {
	Addr            netip.Addr    `json:"address,omitzero"`
	Name            *policy.Name  `json:"name,omitempty"`
	Via             []policy.Name `json:"via,omitempty"`
	Expires         *time.Time    `json:"expires,omitempty"`
	Renewed         time.Time     `json:"renewed,omitzero"`
	LastTCP         time.Time     `json:"lastTcp,omitzero"`
	Blocks          bool          `json:"blocks,omitempty"`
	Retired         bool          `json:"retired,omitempty"`
	DroppedByReload bool          `json:"droppedByReload,omitempty"`
}

// Version changes whenever there is something new to Encode. Read it before calling Encode.
func (b *Book) Version() uint64 { return b.version.Load() }

// chainGroup is the mappings that share a chain.
type chainGroup struct {
	members []groupMember
	rank    rank  // the highest of their entries
	used    int64 // the latest of their entries
}

type groupMember struct {
	addr    netip.Addr
	entry   *entry
	mapping *mapping
}

// byChain returns the most valuable mappings first, as a reader that runs out of room keeps the start of a file.
func (b *Book) byChain() []*chainGroup {
	groups := map[*chain]*chainGroup{}
	add := func(addr netip.Addr, e *entry) {
		rank := e.rank()
		for i, m := range e.mappings {
			if groups[m.chain] == nil {
				groups[m.chain] = &chainGroup{}
			}
			g := groups[m.chain]
			g.members = append(g.members, groupMember{addr, e, &e.mappings[i]})
			g.rank, g.used = max(g.rank, rank), max(g.used, e.used.Load())
		}
	}
	for addr, e := range b.addresses.all {
		add(addr, e)
	}
	for _, e := range b.aliases.all {
		add(netip.Addr{}, e)
	}
	return slices.SortedFunc(maps.Values(groups), func(x, y *chainGroup) int {
		return cmp.Or(cmp.Compare(y.rank, x.rank), cmp.Compare(y.used, x.used))
	})
}

// Encode writes the book's names as JSON, each chain once. What the kernel holds is not
// among them: the kernel remembers that better than a file that is written lazily.
func (b *Book) Encode(w io.Writer, header Header) error {
	head, err := json.Marshal(struct {
		Version int `json:"v"`
		Header
	}{fileVersion, header})
	if err != nil {
		return err
	}
	// The writer keeps its first error for Flush.
	out := bufio.NewWriter(w)
	_, _ = out.Write(bytes.TrimSuffix(head, []byte("}")))
	_, _ = out.WriteString(`,"claims":[`)

	separator, previous := "\n", &mapping{}
	for _, group := range b.byChain() {
		for _, member := range group.members {
			text, err := json.Marshal(member.record(previous))
			if err != nil {
				return err
			}
			_, _ = out.WriteString(separator)
			_, _ = out.Write(text)
			separator, previous = ",\n", member.mapping
		}
	}
	_, _ = out.WriteString("]}\n")
	return out.Flush()
}

func (g groupMember) record(previous *mapping) record {
	m := g.mapping
	r := record{
		Addr: g.addr, Renewed: m.renewed.UTC(), LastTCP: g.entry.lastTCP.UTC(),
		Blocks: m.blocks, Retired: m.retired, DroppedByReload: m.droppedByReload,
	}
	if m.chain != previous.chain {
		r.Name, r.Via = &m.name, m.via
	}
	if r.Name != nil || !m.expires.Equal(previous.expires) {
		r.Expires = new(m.expires.UTC())
	}
	return r
}
