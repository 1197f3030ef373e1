package dns

import (
	"context"
	"time"
)

// What queries are charged with the CPU pacer. These are about half of what a small
// virtual machine takes, as the pacer wants low estimates.
const (
	fastPathCost    = 5 * time.Microsecond
	generalPathCost = 15 * time.Microsecond
	waitingCost     = 80 * time.Microsecond // an upstream query, a lease, or both
	tcpQueryCost    = 15 * time.Microsecond
	tcpAcceptCost   = 50 * time.Microsecond

	checkCostPerAddress = 300 * time.Nanosecond // to find that an address is leased already
	leaseCostPerAddress = time.Microsecond
)

const (
	// An answer with more than fewAddresses costs noticeably more than waitingCost to lease.
	fewAddresses = 32

	// The leases of a cached answer with more than manyAddresses are checked on the lookup's own
	// goroutine. A batch of such answers would keep a UDP worker from the other sandboxes for 100 ms.
	manyAddresses = 256
)

// cost estimates the CPU time of a lookup that begin has seen, apart from what paceLeases charges.
func (l *lookup) cost() time.Duration {
	cost := generalPathCost
	if l.fastPath {
		cost = fastPathCost
	}
	if l.waits() {
		cost += waitingCost
	} else if l.answer != nil {
		cost += checkCostPerAddress * time.Duration(len(l.answer.Addrs))
	}
	if l.overTCP {
		cost += tcpQueryCost
	}
	return cost
}

// paceLeases makes a noisy subject wait before the leases of a large answer are worked out.
func (s *Server) paceLeases(ctx context.Context, l *lookup) error {
	addresses := len(l.resolution().Addrs)
	if addresses <= fewAddresses {
		return nil
	}
	return s.cfg.Pacer.Wait(ctx, l.subject.UID, leaseCostPerAddress*time.Duration(addresses))
}
