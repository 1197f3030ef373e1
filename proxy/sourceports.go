package proxy

import (
	"errors"
	"fmt"
	"hash/maphash"
	"net/netip"
	"os"
	"time"

	"fastlet-egress/internal/budget"
)

const (
	// timeWait is the kernel's 60 seconds, and the slack of its timer.
	timeWait = 65 * time.Second

	portRangeFile    = "/proc/sys/net/ipv4/ip_local_port_range"
	defaultPortCount = 28232

	// destinationGroups bounds the bookkeeping. Destinations that hash to one group
	// share a quota, which errs on the safe side.
	destinationGroups = 256

	// minPortsPerSubject allows eight short connections a second while the neighbours hold all other memory.
	minPortsPerSubject = 512
	maxPortsPerSubject = 32768
)

// timeWaitCost is the kernel's TIME_WAIT socket with its bind buckets, and our timer.
var timeWaitCost = budget.Cost{Heap: 192, Kernel: 384}

// sourcePorts divides the pod's ephemeral ports between subjects. It is safe for concurrent use.
//
// The proxy dials for all subjects from the same address, and each connection to one
// destination needs a source port of its own. If the client closes first, that port stays
// in TIME_WAIT for a minute more, so short connections use up ports without holding any relay.
type sourcePorts struct {
	all           *budget.Quota // pays for the memory of TIME_WAIT sockets
	byDestination [destinationGroups]*budget.Quota
	seed          maphash.Seed
	timeWait      time.Duration
}

func newSourcePorts(cfg Config, count int) *sourcePorts {
	p := &sourcePorts{seed: maphash.MakeSeed(), timeWait: timeWait}
	all := budget.Limits{Minimum: minPortsPerSubject, Guaranteed: borrowedRelays, Max: maxPortsPerSubject, Account: cfg.Memory, UnitCost: timeWaitCost}
	each := budget.Limits{Total: count, Minimum: count / 512, Guaranteed: count / 32}
	if cfg.Sidecar {
		all.Max, each.Total = 0, 0 // the kernel's own limit harms no neighbour here
	}
	p.all = cfg.newQuota(all)
	for i := range p.byDestination {
		p.byDestination[i] = cfg.newQuota(each)
	}
	return p
}

// countEphemeralPorts reads the namespace's range, which holds for IPv6 too.
func countEphemeralPorts() int {
	var low, high int
	text, err := os.ReadFile(portRangeFile)
	if err == nil {
		_, err = fmt.Sscan(string(text), &low, &high)
	}
	if err != nil {
		return defaultPortCount
	}
	return high - low + 1
}

func (p *sourcePorts) quotaFor(to netip.AddrPort) *budget.Quota {
	return p.byDestination[maphash.Comparable(p.seed, to)%destinationGroups]
}

// errNoMemoryForPort tells a lack of memory from a lack of ports, as the remedies differ.
var errNoMemoryForPort = errors.New("no memory for another source port")

func (p *sourcePorts) take(uid string, to netip.AddrPort) error {
	switch err := p.all.Take(uid, 1); {
	case errors.Is(err, budget.ErrPodBusy):
		return errNoMemoryForPort
	case err != nil:
		return err
	}
	err := p.quotaFor(to).Take(uid, 1)
	if err != nil {
		p.all.Release(uid, 1)
	}
	return err
}

// release gives a port back, at once or when its TIME_WAIT is over.
func (p *sourcePorts) release(uid string, to netip.AddrPort, inTimeWait bool) {
	if inTimeWait {
		time.AfterFunc(p.timeWait, func() { p.release(uid, to, false) })
		return
	}
	p.quotaFor(to).Release(uid, 1)
	p.all.Release(uid, 1)
}
