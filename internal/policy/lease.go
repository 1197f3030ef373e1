package policy

import "net/netip"

// LeaseKey is the key of an element in one of a subject's lease sets in the kernel.
type LeaseKey struct {
	Addr netip.Addr
	Kind LeaseKind
	Port uint16 // for OpenPort and GraceOnPort
}

// LeaseKind says which set a LeaseKey belongs to.
type LeaseKind uint8

// The first four kinds are the parts of a Lease.
const (
	OpenAlways LeaseKind = iota
	OpenAll
	OpenPort
	DenyAddress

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

// HasPort reports whether keys of this kind name a TCP port.
func (k LeaseKind) HasPort() bool { return k == OpenPort || k == GraceOnPort }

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
	for port := range lease.Ports.Each {
		keys = append(keys, LeaseKey{Addr: addr, Kind: OpenPort, Port: port})
	}
	return keys
}

// Lease is the part of a lease that the key stands for.
func (k LeaseKey) Lease() Lease {
	lease := Lease{Always: k.Kind == OpenAlways, Open: k.Kind == OpenAll, Blocked: k.Kind == DenyAddress}
	if k.Kind == OpenPort {
		lease.Ports = PortsOf(k.Port)
	}
	return lease
}
