package policy

import (
	"iter"
	"net/netip"
)

// LeaseKey is the key of an element in one of a subject's lease sets in the kernel.
type LeaseKey struct {
	Addr netip.Addr
	Kind LeaseKind

	// For the kinds that have a port: the first port of a block, and the block's size.
	Block PortBlock
	Port  uint16
}

// LeaseKind says which set a LeaseKey belongs to.
type LeaseKind uint8

// The first four kinds are the parts of a Lease.
const (
	OpenAlways LeaseKind = iota
	OpenAll
	OpenPort
	DenyAddress

	// Where a policy has ExactLeases, these keep an address open to TCP after its TTL.
	OpenAlwaysTCP
	OpenTCP

	// A grace element stands in for a lease that has ended, for the moment that it
	// takes to judge open flows again. It matches the same traffic as that lease
	// would, but admits no new flow.
	GraceAlways       // for OpenAlways
	GraceOnPort       // for OpenPort
	GraceForOpenFlows // for OpenAll
)

// Grace returns the kind that stands in for OpenAlways, OpenAll or OpenPort.
func (k LeaseKind) Grace() LeaseKind {
	return [...]LeaseKind{OpenAlways: GraceAlways, OpenAll: GraceForOpenFlows, OpenPort: GraceOnPort}[k]
}

// IsGrace reports whether elements of this kind serve only flows that are already open.
func (k LeaseKind) IsGrace() bool { return k >= GraceAlways }

// HasPort reports whether keys of this kind name TCP ports.
func (k LeaseKind) HasPort() bool { return k == OpenPort || k == GraceOnPort }

// ForTCP returns the kind that opens the same to TCP alone. That is k itself, except for OpenAlways and OpenAll.
func (k LeaseKind) ForTCP() LeaseKind {
	switch k {
	case OpenAlways:
		return OpenAlwaysTCP
	case OpenAll:
		return OpenTCP
	}
	return k
}

// PortBlock is the size of an aligned run of ports, as a power of 16: 1, 16, 256 or 4,096 ports.
//
// A lease set is a hash table, so it cannot hold ranges. A range is cut into blocks
// instead, as an address range is cut into prefixes: 1024-65535 becomes 27 elements,
// and no range more than 104. Each size costs the subject one more rule.
type PortBlock uint8

// The smallest and the largest block.
const (
	OnePort          PortBlock = 0
	LargestPortBlock PortBlock = 3
)

// Size is the number of ports in the block.
func (b PortBlock) Size() int { return 1 << (4 * b) }

// blocks yields the first port and the size of the fewest blocks that make up the set.
func (p Ports) blocks() iter.Seq2[uint16, PortBlock] {
	return func(yield func(uint16, PortBlock) bool) {
		for _, r := range p {
			for first := int(r.Low); first <= int(r.High); {
				block := LargestPortBlock
				for first%block.Size() != 0 || first+block.Size()-1 > int(r.High) {
					block--
				}
				if !yield(uint16(first), block) {
					return
				}
				first += block.Size()
			}
		}
	}
}

// LeaseElements is how many elements it takes to lease these ports of one address.
func (p Ports) LeaseElements() (count int) {
	for range p.blocks() {
		count++
	}
	return count
}

// LeasePortBlocks is how many sizes of block, from OnePort up, a lease can need under
// this policy. It is zero if no name has ports.
func (p *Policy) LeasePortBlocks() (sizes PortBlock) {
	// The ports of several rules can join, so a lease may have any part of their union.
	var all []PortRange
	for _, r := range p.nameRules {
		all = append(all, r.ports...)
	}
	for _, block := range MergePorts(all...).blocks() {
		sizes = max(sizes, block+1)
	}
	return sizes
}

// LeaseKeys lists what the kernel must hold for addr to honour a lease.
func (e Evaluator) LeaseKeys(addr netip.Addr, lease Lease) (keys []LeaseKey) {
	if lease.Always {
		keys = append(keys, LeaseKey{Addr: addr, Kind: OpenAlways})
	}
	if lease.Blocked {
		keys = append(keys, LeaseKey{Addr: addr, Kind: DenyAddress})
	}
	if e.Policy.defaultAllow {
		return keys // the default already opens what the other kinds would
	}
	if lease.Open {
		keys = append(keys, LeaseKey{Addr: addr, Kind: OpenAll})
	}
	for port, block := range lease.Ports.blocks() {
		keys = append(keys, LeaseKey{Addr: addr, Kind: OpenPort, Block: block, Port: port})
	}
	return keys
}

// LeaseOf returns what the keys of one address give a TCP flow, or a flow of another protocol.
func LeaseOf(keys iter.Seq[LeaseKey], tcp bool) (lease Lease) {
	var ports []PortRange
	for key := range keys {
		switch {
		case key.Kind == OpenAlways, key.Kind == OpenAlwaysTCP && tcp:
			lease.Always = true
		case key.Kind == OpenAll, key.Kind == OpenTCP && tcp:
			lease.Open = true
		case key.Kind == DenyAddress:
			lease.Blocked = true
		case key.Kind == OpenPort:
			ports = append(ports, PortRange{key.Port, key.Port + uint16(key.Block.Size()-1)})
		}
	}
	if len(ports) > 0 {
		lease.Ports = MergePorts(ports...)
	}
	return lease
}
