package nft

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/userdata"
	"golang.org/x/sys/unix"
)

// tableAttribute is where every kind of nftables message names its table.
const tableAttribute = 1

func listRequest(command uint16, table *nftables.Table, more ...[]byte) message {
	attributes := append([][]byte{textAttribute(tableAttribute, table.Name)}, more...)
	return request(unix.NFNL_SUBSYS_NFTABLES, command, uint8(table.Family), attributes...)
}

// each visits the table's objects of one kind. A missing table has none.
func (t *Table) each(command uint16, table *nftables.Table, visit func(attributes), more ...[]byte) error {
	err := t.socket.dump(listRequest(command, table, more...), func(m message) {
		if m.attributes().get(tableAttribute).text() == table.Name {
			visit(m.attributes())
		}
	})
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("listing table %s: %w", table.Name, err)
	}
	return nil
}

type listedSet struct {
	comment string
	flags   uint64
}

// listSets returns the sets that are not part of a rule, by name.
func (t *Table) listSets(table *nftables.Table) (map[string]listedSet, error) {
	sets := map[string]listedSet{}
	err := t.each(unix.NFT_MSG_GETSET, table, func(a attributes) {
		if a.get(unix.NFTA_SET_FLAGS).number()&unix.NFT_SET_ANONYMOUS == 0 {
			comment, _ := userdata.GetString(a.get(unix.NFTA_SET_USERDATA), userdata.NFTNL_UDATA_SET_COMMENT)
			sets[a.get(unix.NFTA_SET_NAME).text()] = listedSet{comment, a.get(unix.NFTA_SET_FLAGS).number()}
		}
	})
	return sets, err
}

type listing struct {
	sets    map[string]listedSet
	chains  map[string]listedChain
	objects []*nftables.NamedObj
}

// listedChain is the zero value for a regular chain.
type listedChain struct {
	kind     nftables.ChainType
	hook     nftables.ChainHook
	priority nftables.ChainPriority
}

func (c listedChain) isBase() bool { return c != listedChain{} }

func describeChain(chain *nftables.Chain) listedChain {
	if chain.Hooknum == nil {
		return listedChain{}
	}
	return listedChain{chain.Type, *chain.Hooknum, *chain.Priority}
}

func (t *Table) list(table *nftables.Table) (found listing, err error) {
	found.chains = map[string]listedChain{}
	found.sets, err = t.listSets(table)
	err = errors.Join(err,
		t.each(unix.NFT_MSG_GETCHAIN, table, func(a attributes) {
			found.chains[a.get(unix.NFTA_CHAIN_NAME).text()] = listedChain{
				kind:     nftables.ChainType(a.get(unix.NFTA_CHAIN_TYPE).text()),
				hook:     nftables.ChainHook(a.get(unix.NFTA_CHAIN_HOOK, unix.NFTA_HOOK_HOOKNUM).number()),
				priority: nftables.ChainPriority(a.get(unix.NFTA_CHAIN_HOOK, unix.NFTA_HOOK_PRIORITY).number()),
			}
		}),
		t.each(unix.NFT_MSG_GETOBJ, table, func(a attributes) {
			found.objects = append(found.objects, &nftables.NamedObj{
				Table: table, Name: a.get(unix.NFTA_OBJ_NAME).text(), Type: nftables.ObjType(a.get(unix.NFTA_OBJ_TYPE).number()),
			})
		}))
	return found, err
}

// eachElement visits a set's elements. A catch-all element has an empty key.
func (t *Table) eachElement(s *set, visit func(key []byte, element attributes)) error {
	return t.each(unix.NFT_MSG_GETSETELEM, s.Table, func(a attributes) {
		for _, element := range a.get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).each {
			visit(element.get(unix.NFTA_SET_ELEM_KEY, unix.NFTA_DATA_VALUE), element)
		}
	}, textAttribute(unix.NFTA_SET_ELEM_LIST_SET, s.Name))
}

// eachKey is eachElement for the elements whose key can be parsed as the set's type.
func (t *Table) eachKey(s *set, visit func(key []byte, element attributes)) error {
	return t.eachElement(s, func(key []byte, element attributes) {
		if len(key) == int(s.KeyType.Bytes) {
			visit(key, element)
		}
	})
}

// listJumps returns the chain that each key of a verdict map jumps to, or "" for any other verdict.
func (t *Table) listJumps(verdicts *set) (map[string]string, error) {
	jumps := map[string]string{}
	err := t.eachElement(verdicts, func(key []byte, element attributes) {
		verdict := element.get(unix.NFTA_SET_ELEM_DATA, unix.NFTA_DATA_VERDICT)
		jumps[string(key)] = ""
		if int32(verdict.get(unix.NFTA_VERDICT_CODE).number()) == unix.NFT_JUMP {
			jumps[string(key)] = verdict.get(unix.NFTA_VERDICT_CHAIN).text()
		}
	})
	return jumps, err
}

// Installed is what an earlier process left in the kernel for one subject.
type Installed struct {
	Fingerprint string
	Generation  Generation // zero unless the subject was active
	Leases      []LeaseElement

	// HalfChanged says that the process died between the two transactions of a
	// change that judges flows again. Generation is then the old or the new one.
	HalfChanged bool
}

// Read returns the subjects that the table holds, by address.
func (t *Table) Read() (map[netip.Addr]*Installed, error) {
	found := map[netip.Addr]*Installed{}
	errs := []error{
		t.eachKey(t.revisions, func(key []byte, element attributes) {
			fingerprint, _ := userdata.GetString(element.get(unix.NFTA_SET_ELEM_USERDATA), userdata.NFTNL_UDATA_SET_ELEM_COMMENT)
			found[netip.AddrFrom4([4]byte(key))] = &Installed{Fingerprint: fingerprint}
		}),
		t.eachKey(t.admitted, func(key []byte, _ attributes) {
			if source, generation := t.cutSource(key); found[source] != nil {
				found[source].HalfChanged = found[source].Generation != 0
				found[source].Generation = Generation(binary.NativeEndian.Uint32(generation) >> generationShift)
			}
		}),
	}
	for in, s := range t.leases {
		now := time.Now()
		errs = append(errs, t.eachKey(s, func(key []byte, element attributes) {
			lease := t.parseLease(in, key)
			left := time.Duration(element.get(unix.NFTA_SET_ELEM_EXPIRATION).number()) * time.Millisecond
			if subject := found[lease.Source]; subject != nil && left > 0 {
				lease.Until = now.Add(left)
				subject.Leases = append(subject.Leases, lease)
			}
		}))
	}
	return found, errors.Join(errs...)
}

// rulesetGeneration counts the transactions of all programs in this namespace.
func (t *Table) rulesetGeneration() (generation uint32, err error) {
	err = t.socket.ask(request(unix.NFNL_SUBSYS_NFTABLES, unix.NFT_MSG_GETGEN, unix.NFPROTO_UNSPEC), func(m message) {
		generation = uint32(m.attributes().get(unix.NFTA_GEN_ID).number())
	})
	return generation, err
}
