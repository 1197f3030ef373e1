package policy

import "net/netip"

// Opening is one timed element that the kernel holds for a subject.
type Opening struct {
	Addr netip.Addr
	Kind OpeningKind
	Port uint16 // for OpenPort
}

// OpeningKind says what an Opening does. The first four are the parts of a Lease.
type OpeningKind uint8

// The kinds of opening.
const (
	OpenAlways OpeningKind = iota
	OpenAll
	OpenPort
	Block

	// Reprieve lets flows that are already open go on for the moment that it takes
	// to judge them again. It admits no new flow.
	Reprieve
)

// Openings lists what the kernel must hold for addr to honour a lease.
func (e Evaluator) Openings(addr netip.Addr, lease Lease) []Opening {
	var openings []Opening
	if lease.Always {
		openings = append(openings, Opening{Addr: addr, Kind: OpenAlways})
	}
	if lease.Blocked {
		openings = append(openings, Opening{Addr: addr, Kind: Block})
	}
	if e.Policy.defaultAllow {
		return openings // the default already opens what the rest would
	}
	if lease.Open {
		openings = append(openings, Opening{Addr: addr, Kind: OpenAll})
	}
	for port := range lease.Ports.Each {
		openings = append(openings, Opening{Addr: addr, Kind: OpenPort, Port: port})
	}
	return openings
}

// Lease is the part of a lease that the opening stands for.
func (o Opening) Lease() Lease {
	lease := Lease{Always: o.Kind == OpenAlways, Open: o.Kind == OpenAll, Blocked: o.Kind == Block}
	if o.Kind == OpenPort {
		lease.Ports = PortsOf(o.Port)
	}
	return lease
}
