package nft

import (
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// bucket is a token bucket that counts packets.
type bucket struct {
	Rate
	burst uint32
}

func (b bucket) within() *expr.Limit {
	return &expr.Limit{Type: expr.LimitTypePkts, Rate: b.Count, Unit: expr.LimitTime(b.Period / time.Second), Burst: b.burst}
}

func (b bucket) exceeded() *expr.Limit {
	limit := b.within()
	limit.Over = true
	return limit
}

// declareDynamicSet declares a set that rules add to. An element goes once no
// rule has added or updated it for the timeout.
func (l *layout) declareDynamicSet(table *nftables.Table, name, comment string, timeout time.Duration, key ...field) *set {
	s := l.declare(newSet(table, name, key...), comment)
	s.Dynamic, s.HasTimeout, s.Timeout = true, true, timeout
	return s
}

// write is the statement "add", "update" or "delete" for the packet's key. Only "update" restarts an element's timeout.
func (s *set) write(operation uint32) clause {
	return append(s.loadKey(), &expr.Dynset{SrcRegKey: scratch, SetName: s.Name, Operation: operation})
}

const dynsetDelete = 2 // NFT_DYNSET_OP_DELETE

func (s *set) add() clause    { return s.write(unix.NFT_DYNSET_OP_ADD) }
func (s *set) remove() clause { return s.write(dynsetDelete) }
