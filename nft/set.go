package nft

import (
	"iter"
	"math"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"fastlet-egress/internal/policy"
)

// set is a kernel set and the fields that rules usually look it up by.
type set struct {
	*nftables.Set
	key []field
}

func newSet(table *nftables.Table, name string, key ...field) *set {
	datatypes := make([]nftables.SetDatatype, len(key))
	for i, f := range key {
		datatypes[i] = f.datatype
	}
	s := &nftables.Set{Table: table, Name: name, KeyType: datatypes[0]}
	if len(key) > 1 {
		s.KeyType = nftables.MustConcatSetType(datatypes...)
	} else if s.KeyType == nftables.TypeIFName || s.KeyType == nftables.TypeMark {
		s.KeyByteOrder = binaryutil.NativeEndian // or nft lists the elements garbled
	}
	return &set{s, key}
}

// newRangeSet returns an interval set. Never delete and add ranges that overlap or touch in the same
// batch while rules use it. Older kernels stop a lookup at the nearest element even if that is still
// pending, so for as long as the batch takes, addresses that are in the set both before and
// after it can miss. Create the set again instead, and write the rules that use it again.
func newRangeSet(table *nftables.Table, name string, key field) *set {
	s := newSet(table, name, key)
	s.Interval = true
	return s
}

// by is the same set, looked up by other fields.
func (s *set) by(key ...field) *set { return &set{s.Set, key} }

// loadKey loads the fields into consecutive 32-bit registers.
func (s *set) loadKey() (loads clause) {
	register := uint32(unix.NFT_REG32_00)
	for _, f := range s.key {
		loads = append(loads, f.load(register)...)
		register += uint32(align(int(f.datatype.Bytes)) / 4)
	}
	return loads
}

func (s *set) has() clause {
	return append(s.loadKey(), &expr.Lookup{SourceRegister: scratch, SetName: s.Name, SetID: s.ID})
}

func (s *set) lacks() clause {
	return append(s.loadKey(), &expr.Lookup{SourceRegister: scratch, SetName: s.Name, Invert: true})
}

// follow takes the verdict that a verdict map holds for the key.
func (s *set) follow() clause {
	return append(s.loadKey(), &expr.Lookup{SourceRegister: scratch, SetName: s.Name, IsDestRegSet: true})
}

// meter matches when the test does. The set keeps the state of the test for each key.
func (s *set) meter(test expr.Any) clause {
	operation := uint32(unix.NFT_DYNSET_OP_ADD)
	if s.HasTimeout {
		operation = unix.NFT_DYNSET_OP_UPDATE
	}
	return append(s.loadKey(), &expr.Dynset{SrcRegKey: scratch, SetName: s.Name, Operation: operation, Exprs: []expr.Any{test}})
}

// joinKey makes the key of a set with several fields.
func joinKey(parts ...[]byte) (key []byte) {
	if len(parts) == 1 {
		return parts[0]
	}
	for _, part := range parts {
		key = append(key, part...)
		key = append(key, make([]byte, align(len(part))-len(part))...)
	}
	return key
}

// appendRange adds the elements of one range: its start and the address after
// its end. A range that reaches the last address has no end element.
func appendRange(elements []nftables.SetElement, addrs netipx.IPRange) []nftables.SetElement {
	elements = append(elements, nftables.SetElement{Key: addrs.From().AsSlice()})
	if after := addrs.To().Next(); after.IsValid() {
		elements = append(elements, nftables.SetElement{Key: after.AsSlice(), IntervalEnd: true})
	}
	return elements
}

// only keeps the ranges of the family.
func (f *family) only(ranges iter.Seq[netipx.IPRange]) (kept []netipx.IPRange) {
	for addrs := range ranges {
		if f.holds(addrs.From()) {
			kept = append(kept, addrs)
		}
	}
	return kept
}

// rangeElements encodes those of the ranges that belong to the family. They must be disjoint.
func (f *family) rangeElements(ranges iter.Seq[netipx.IPRange]) (elements []nftables.SetElement) {
	for _, addrs := range f.only(ranges) {
		elements = appendRange(elements, addrs)
	}
	return elements
}

func portElements(ports policy.Ports) (elements []nftables.SetElement) {
	for _, r := range ports {
		elements = append(elements, nftables.SetElement{Key: be16(r.Low)})
		if r.High < math.MaxUint16 {
			elements = append(elements, nftables.SetElement{Key: be16(r.High + 1), IntervalEnd: true})
		}
	}
	return elements
}
