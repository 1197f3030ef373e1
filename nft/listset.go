package nft

import (
	"encoding/binary"
	"fmt"
	"math"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"go4.org/netipx"
	"golang.org/x/sys/unix"
)

// ListSet calls visit for each address or range of an IPv4 set in the
// fast-sandbox profile's table, in ascending order. It needs four bytes of
// memory for each set element, where the nft program needs over 500.
func ListSet(name string, visit func(netipx.IPRange)) error {
	s, err := dial()
	if err != nil {
		return err
	}
	defer s.close()
	table := &nftables.Table{Family: nftables.TableFamilyINet, Name: TableName}

	var flags, keyLength uint64
	err = s.ask(listRequest(unix.NFT_MSG_GETSET, table, textAttribute(unix.NFTA_SET_NAME, name)), func(m message) {
		flags = m.attributes().get(unix.NFTA_SET_FLAGS).number()
		keyLength = m.attributes().get(unix.NFTA_SET_KEY_LEN).number()
	})
	if err != nil {
		return fmt.Errorf("set %q of table inet %s: %w", name, TableName, err)
	}
	if keyLength != uint64(nftables.TypeIPAddr.Bytes) {
		return fmt.Errorf("set %q does not hold IPv4 addresses", name)
	}

	// An interval is two set elements: its first address, and the address after
	// its last. Kernels list them in different orders.
	var starts, ends []uint32
	err = s.dump(listRequest(unix.NFT_MSG_GETSETELEM, table, textAttribute(unix.NFTA_SET_ELEM_LIST_SET, name)), func(m message) {
		for _, element := range m.attributes().get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).each {
			key := uint32(element.get(unix.NFTA_SET_ELEM_KEY, unix.NFTA_DATA_VALUE).number())
			if element.get(unix.NFTA_SET_ELEM_FLAGS).number()&unix.NFT_SET_ELEM_INTERVAL_END == 0 {
				starts = append(starts, key)
			} else {
				ends = append(ends, key)
			}
		}
	})
	if err != nil {
		return fmt.Errorf("listing set %q: %w", name, err)
	}
	slices.Sort(starts)
	slices.Sort(ends)

	for _, first := range starts {
		last := first
		if flags&unix.NFT_SET_INTERVAL != 0 {
			last = lastOfInterval(first, ends)
		}
		visit(netipx.IPRangeFrom(addressOfKey(first), addressOfKey(last)))
	}
	return nil
}

// lastOfInterval finds the nearest end above first. An interval that reaches the last address has none.
func lastOfInterval(first uint32, sortedEnds []uint32) uint32 {
	at, found := slices.BinarySearch(sortedEnds, first)
	if found {
		at++ // the end of an interval that touches this one from below
	}
	if at == len(sortedEnds) {
		return math.MaxUint32
	}
	return sortedEnds[at] - 1
}

func addressOfKey(key uint32) netip.Addr {
	var octets [4]byte
	binary.BigEndian.PutUint32(octets[:], key)
	return netip.AddrFrom4(octets)
}
