package policy

import "net/netip"

// LeaseKey is one timed element that the kernel holds for a subject.
type LeaseKey struct {
	Addr netip.Addr
	Kind LeaseKind
	Port uint16 // for OpenPort
}

// LeaseKind says what an LeaseKey does. The first four are the parts of a Lease.
type LeaseKind uint8

// The kinds of opening.
const (
	OpenAlways LeaseKind = iota
	OpenAll
	OpenPort
	DenyAddress

	// GraceForOpenFlows lets flows that are already open go on for the moment that it takes
	// to judge them again. It admits no new flow.
	GraceForOpenFlows
)

// LeaseKeys lists what the kernel must hold for addr to honour a lease.
func (e Evaluator) LeaseKeys(addr netip.Addr, lease Lease) []LeaseKey {
	var openings []LeaseKey
	if lease.Always {
		openings = append(openings, LeaseKey{Addr: addr, Kind: OpenAlways})
	}
	if lease.Blocked {
		openings = append(openings, LeaseKey{Addr: addr, Kind: DenyAddress})
	}
	if e.Policy.defaultAllow {
		return openings // the default already opens what the rest would
	}
	if lease.Open {
		openings = append(openings, LeaseKey{Addr: addr, Kind: OpenAll})
	}
	for port := range lease.Ports.Each {
		openings = append(openings, LeaseKey{Addr: addr, Kind: OpenPort, Port: port})
	}
	return openings
}

// Lease is the part of a lease that the opening stands for.
func (o LeaseKey) Lease() Lease {
	lease := Lease{Always: o.Kind == OpenAlways, Open: o.Kind == OpenAll, Blocked: o.Kind == DenyAddress}
	if o.Kind == OpenPort {
		lease.Ports = PortsOf(o.Port)
	}
	return lease
}
