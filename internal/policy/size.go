package policy

import (
	"reflect"

	"go4.org/netipx"
)

// HeapBytes estimates, from above, the memory that the compiled policy keeps.
func (p *Policy) HeapBytes() int {
	const (
		fixed        = 1024
		perNameRule  = 256 // with its place in the indexes
		perInertRule = 192
	)
	// Names and ports are counted as two more copies of the document.
	size := fixed + 3*len(p.document) + perNameRule*len(p.nameRules)
	size += cap(p.addrRules) * sizeOf[addrRule]()
	size += (cap(p.plan.Deny) + cap(p.plan.Allow)) * sizeOf[netipx.IPRange]()
	size += (cap(p.plan.PortDenies) + cap(p.plan.PortAllows) + cap(p.plan.Holes)) * sizeOf[PortRule]()
	for _, hole := range p.plan.Holes {
		size += cap(hole.Ports) * sizeOf[PortRange]()
	}
	for _, r := range p.nameRules {
		if len(r.joined) > 0 {
			size += cap(r.joined)*sizeOf[uint32]() + cap(r.allPorts)*sizeOf[PortRange]()
		}
	}
	for _, r := range p.inert {
		size += perInertRule + 2*len(r.err.Error())
	}
	for _, warning := range p.warnings {
		size += 2 * len(warning)
	}
	return size
}

func sizeOf[T any]() int { return int(reflect.TypeFor[T]().Size()) }
