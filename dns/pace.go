package dns

import "time"

// What queries are charged with the CPU pacer. These are about half of what a small
// virtual machine takes, as the pacer wants low estimates.
const (
	fastPathCost    = 5 * time.Microsecond
	generalPathCost = 15 * time.Microsecond
	waitingCost     = 80 * time.Microsecond // an upstream query, a lease, or both
	tcpQueryCost    = 15 * time.Microsecond
	tcpAcceptCost   = 50 * time.Microsecond
)

// cost estimates the CPU time of a lookup that begin has seen, to its end.
func (l *lookup) cost() time.Duration {
	cost := generalPathCost
	if l.fastPath {
		cost = fastPathCost
	}
	if l.waits() {
		cost += waitingCost
	}
	if l.overTCP {
		cost += tcpQueryCost
	}
	return cost
}
